"""Work folders: each belongs to one run, and no run writes over another's."""

import dataclasses
import glob
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ciou_plugin.engine.folders import numbered
from ciou_plugin.errors import UserError
from ciou_plugin.files import locked, read_stored, write_stored
from ciou_plugin.hosts.checkpoints import POINTER
from ciou_plugin.progress import note

LOCK_SECONDS = 10  # the data loaders of a killed run share its lock, and take up to five seconds to follow it
RECORD, HISTORY, METRICS, RESULTS = "run.json", "history.json", "metrics.json", "results.json"


@dataclass(frozen=True)
class RunRecord:
    """What a training run was started with. It is stored as run.json."""

    config: str
    data: str  # fingerprints of the splits
    seed: int
    amp: bool
    processes: int
    versions: Mapping[str, str] = dataclasses.field(compare=False)


@dataclass(frozen=True)
class Claim:
    """A run that is about to start, or to go on in a folder whose record must then agree with it."""

    record: RunRecord
    training_lines: Callable[[str], set[str]]  # those of a config's text that bear on training
    has_data: Callable[[str], bool]  # by a stored fingerprint, which may be an earlier release's

    def difference(self, stored: RunRecord) -> str:
        """In words, and empty if there is none."""
        theirs, ours = self.training_lines(stored.config), self.training_lines(self.record.config)
        if theirs != ours:
            had = min(theirs - ours, default=None)
            return f"another config ({f'it had {had}' if had else f'it did not have {min(ours - theirs)}'})"
        names = [name for name in ("seed", "amp", "processes") if getattr(stored, name) != getattr(self.record, name)]
        if names or self.has_data(stored.data):
            return ", ".join(f"{name}={getattr(stored, name)}" for name in names)
        return "other labels or images"


def read_record(folder: Path) -> RunRecord | None:
    return RunRecord(**read_stored(folder / RECORD)) if (folder / RECORD).exists() else None


def holds_results(folder: Path) -> bool:
    return any((folder / name).exists() for name in (POINTER, METRICS, RESULTS)) or any(folder.glob("*.pth"))


def in_use(folder: Path) -> bool:
    return holds_results(folder) or (folder / RECORD).exists()


def find_resumable(base: Path, run: Claim) -> Path:
    """The newest of BASE, BASE_2, ... that this run was started in.

    Or else the first that holds no mere test's results, which `claim` then judges.
    """
    siblings = [base, *base.parent.glob(f"{glob.escape(base.name)}_[0-9]*")]
    records = {folder: record for folder in siblings if (record := read_record(folder)) and not run.difference(record)}

    def preference(folder: Path) -> tuple[bool, bool, float]:
        return holds_results(folder), records[folder].config == run.record.config, (folder / RECORD).stat().st_mtime

    if records:
        return max(records, key=preference)
    return next(folder for folder in numbered(base) if (folder / RECORD).exists() or not (folder / RESULTS).exists())


@contextmanager
def claim(folder: Path, run: Claim, resume: bool) -> Iterator[None]:
    """Hold `folder` for this run."""
    folder.mkdir(parents=True, exist_ok=True)
    busy = f"Another run is training in {folder}: wait for it, or choose another `work_dir`."
    with locked(folder / ".lock", busy, LOCK_SECONDS):
        stored = read_record(folder)
        if holds_results(folder):
            _check_resumable(folder, stored, run, resume)
        else:
            write_stored(folder / HISTORY, {"validations": []})
            write_stored(folder / RECORD, dataclasses.asdict(run.record))
        yield


def _check_resumable(folder: Path, stored: RunRecord | None, run: Claim, resume: bool) -> None:
    if not resume:
        raise UserError(
            f"{folder} holds another run's results: choose another `work_dir`, "
            "or add `resume`, with no checkpoint, to go on."
        )
    if stored is None or (difference := run.difference(stored)):
        started = "by another program" if stored is None else f"with {difference}"
        raise UserError(
            f"The run in {folder} was started {started}: repeat it with `resume`, "
            "or go on from one of its checkpoints by naming it in `resume`, with a new `work_dir`."
        )
    if stored.config != run.record.config:
        note("The run was started with other test settings or defaults, so it is scored with the present ones.")
