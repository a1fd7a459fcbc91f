"""Work folders: each belongs to one run, and no run writes over another's."""

from __future__ import annotations

import dataclasses
import glob
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ciou_plugin.engine.folders import numbered
from ciou_plugin.errors import UserError
from ciou_plugin.files import locked, read_stored, write_stored
from ciou_plugin.hosts.checkpoints import POINTER

LOCK_SECONDS = 10  # the data loaders of a killed run share its lock, and take up to five seconds to follow it
RECORD, HISTORY, METRICS, RESULTS = "run.json", "history.json", "metrics.json", "results.json"


@dataclass(frozen=True)
class Record:
    """What a training run was started with. It is stored as run.json, and a resumed run must match it."""

    config: str
    data: str  # fingerprints of the splits
    seed: int
    amp: bool
    processes: int
    versions: Mapping[str, str] = dataclasses.field(compare=False)

    def difference(self, other: Record) -> str:
        """How `other` differs from this one, in words."""
        if self.config != other.config:
            lines = set(self.config.splitlines()) ^ set(other.config.splitlines())
            return f"another config (it differs at: {min(lines, default='').strip()})"
        if self.data != other.data:
            return "other labels or images"
        names = [name for name in ("seed", "amp", "processes") if getattr(self, name) != getattr(other, name)]
        return ", ".join(f"{name}={getattr(other, name)}" for name in names)


def read_record(folder: Path) -> Record | None:
    return Record(**read_stored(folder / RECORD)) if (folder / RECORD).exists() else None


def holds_results(folder: Path) -> bool:
    return any((folder / name).exists() for name in (POINTER, METRICS, RESULTS)) or any(folder.glob("*.pth"))


def in_use(folder: Path) -> bool:
    return holds_results(folder) or (folder / RECORD).exists()


def find_resumable(base: Path, record: Record) -> Path:
    """The newest of BASE, BASE_2, ... that this run was started in.

    Or else the first that holds no mere test's results, which `claim` then judges.
    """
    siblings = [base, *base.parent.glob(f"{glob.escape(base.name)}_[0-9]*")]
    if matches := [folder for folder in siblings if read_record(folder) == record]:
        return max(matches, key=lambda folder: (holds_results(folder), (folder / RECORD).stat().st_mtime))
    return next(folder for folder in numbered(base) if (folder / RECORD).exists() or not (folder / RESULTS).exists())


@contextmanager
def claim(folder: Path, record: Record, resume: bool) -> Iterator[None]:
    """Hold `folder` for this run."""
    folder.mkdir(parents=True, exist_ok=True)
    busy = f"Another run is training in {folder}: wait for it, or choose another --work-dir."
    with locked(folder / ".lock", busy, LOCK_SECONDS):
        stored = read_record(folder)
        if holds_results(folder):
            _check_resumable(folder, stored, record, resume)
        else:
            write_stored(folder / HISTORY, {"validations": []})
            write_stored(folder / RECORD, dataclasses.asdict(record))
        yield


def _check_resumable(folder: Path, stored: Record | None, record: Record, resume: bool) -> None:
    if not resume:
        raise UserError(
            f"{folder} holds another run's results: choose another --work-dir, "
            "or add --resume, with no checkpoint after it, to go on."
        )
    if stored != record:
        started = "by another program" if stored is None else f"with {record.difference(stored)}"
        raise UserError(
            f"The run in {folder} was started {started}: repeat its command with --resume, "
            "or go on from one of its checkpoints with --resume CHECKPOINT and a new --work-dir."
        )
