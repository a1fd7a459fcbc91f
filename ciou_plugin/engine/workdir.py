"""Work folders: each belongs to one run, and no run writes over another's."""

import glob
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.fingerprints import fingerprint, fingerprint_matches
from ciou_plugin.engine.folders import WORK_DIRS, create_new, numbered
from ciou_plugin.errors import UserError
from ciou_plugin.files import locked, read_stored, write_stored
from ciou_plugin.hosts import distributed
from ciou_plugin.hosts.checkpoints import POINTER
from ciou_plugin.hosts.config import Config
from ciou_plugin.hosts.training import HISTORY
from ciou_plugin.progress import note

LOCK_SECONDS = 10  # the data loaders of a killed run share its lock, and take up to five seconds to follow it
RECORD, METRICS, RESULTS = "run.json", "metrics.json", "results.json"


class RunRecord(NamedTuple):
    """What a training run was started with. It is stored as run.json."""

    config: str
    data: str  # fingerprints of the splits
    seed: int
    amp: bool
    processes: int
    versions: Mapping[str, str]


def read_record(folder: Path) -> RunRecord | None:
    return RunRecord(**read_stored(folder / RECORD)) if (folder / RECORD).exists() else None


def holds_results(folder: Path) -> bool:
    return any((folder / name).exists() for name in (POINTER, METRICS, RESULTS)) or any(folder.glob("*.pth"))


def free_for_test(folder: Path) -> Path:
    """The folder itself or, if another run has it, a new one inside it."""
    return create_new(folder / "test") if holds_results(folder) or (folder / RECORD).exists() else folder


class Claim:
    """A run that is about to start, or to go on in a folder whose record must then agree with it."""

    def __init__(self, config: Config, splits: tuple[Dataset, Dataset], seed: int, amp: bool) -> None:
        self.config, self.splits, data = config, splits, " ".join(map(fingerprint, splits))
        self.record = RunRecord(config.text, data, seed, amp, distributed.count(), config.summary.versions)

    def default_folder(self, resume: bool) -> Path:
        """A new one, or to resume, the newest of NAME, NAME_2, ... that this run was started in."""
        base = WORK_DIRS / self.config.path.stem
        if not resume:
            return create_new(base)
        own = [
            (holds_results(folder), stored.config == self.record.config, (folder / RECORD).stat().st_mtime, folder)
            for folder in (base, *WORK_DIRS.glob(f"{glob.escape(base.name)}_[0-9]*"))
            if (stored := read_record(folder)) and not self._difference(stored)
        ]
        if own:
            return max(own)[-1]
        # The first that holds more than a test's results, or nothing. `hold` then says how its run differs.
        return next(each for each in numbered(base) if (each / RECORD).exists() or not (each / RESULTS).exists())

    @contextmanager
    def hold(self, folder: Path, resume: bool) -> Iterator[None]:
        """Keep other runs out of `folder`, unless it is theirs."""
        folder.mkdir(parents=True, exist_ok=True)
        busy = f"Another run is training in {folder}: wait for it, or choose another `work_dir`."
        with locked(folder / ".lock", busy, LOCK_SECONDS):
            stored = read_record(folder)
            if not holds_results(folder):
                write_stored(folder / HISTORY, {"validations": []})
                write_stored(folder / RECORD, self.record._asdict())
            elif not resume:
                raise UserError(
                    f"{folder} holds another run's results: choose another `work_dir`, "
                    "or add `resume`, with no checkpoint, to go on."
                )
            elif stored is None or (difference := self._difference(stored)):
                started = "by another program" if stored is None else f"with {difference}"
                raise UserError(
                    f"The run in {folder} was started {started}: repeat it with `resume`, "
                    "or go on from one of its checkpoints by naming it in `resume`, with a new `work_dir`."
                )
            elif stored.config != self.record.config:
                note("The run was started with other test settings or defaults, so it is scored with the present ones.")
            yield

    def _difference(self, stored: RunRecord) -> str:
        """In words, and empty if there is none."""
        theirs, ours = map(self.config.training_lines, (stored.config, self.record.config))
        if theirs != ours:
            return f"another config (it {'had' if theirs - ours else 'lacked'} {min(theirs - ours or ours - theirs)})"
        names = [name for name in ("seed", "amp", "processes") if getattr(stored, name) != getattr(self.record, name)]
        if names or stored.data == self.record.data or fingerprint_matches(stored.data, *self.splits):
            return ", ".join(f"{name}={getattr(stored, name)}" for name in names)
        return "other labels or images"
