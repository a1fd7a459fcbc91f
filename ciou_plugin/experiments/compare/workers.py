"""Running a comparison's tasks side by side, in processes that each import the host once.

Every task runs in a worker, with a fixed number of threads, so its result does not depend on how many run beside it.
"""

import gc
import io
import sys
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any

from loky import cpu_count

from ciou_plugin import progress
from ciou_plugin.engine.detector import Detector
from ciou_plugin.engine.devices import VISIBLE, visible_gpus
from ciou_plugin.engine.processes import result_of, start_worker
from ciou_plugin.engine.scoring import score_detector
from ciou_plugin.engine.train import train_on
from ciou_plugin.engine.workdir import METRICS, RESULTS
from ciou_plugin.errors import Diverged, UserError
from ciou_plugin.experiments.compare.plan import Design
from ciou_plugin.experiments.compare.tasks import DIVERGED, Task, inputs_of, is_scored
from ciou_plugin.files import write_stored


class _Prefixed(io.StringIO):
    """Standard error, with the task's name before each line."""

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self._prefix = prefix

    def write(self, text: str) -> int:
        print("".join(f"[{self._prefix}] {line}\n" for line in text.splitlines()), end="", file=sys.stderr, flush=True)
        return len(text)


def _run(task: Task, root: Path, design: Design) -> None:
    """In a worker, which sees only its own GPU."""
    gc.collect()  # the last run's trainer is in a cycle, and would keep its model and data loaders
    progress.console.file = _Prefixed(task.title)
    (trained, *others), (folder, *inner) = task.model.configs, (root / each for each in task.folders)
    if [config.text for config in task.model.configs] != task.texts or inputs_of(trained) != task.inputs:
        raise UserError("Its config, code or initial weights changed after the comparison began: start it again.")
    device, cap = trained.summary.device, design.max_dets
    try:
        run = train_on(
            trained,
            task.splits,
            folder,
            seed=task.seed,
            resume=True,
            amp=design.amp,
            max_dets=cap,
            copies=root / "clean_images",
        )
        for config, other in zip(others, inner, strict=True):
            if not is_scored(other):
                for name in (RESULTS, METRICS):  # left by a kill, either would pass for another run's
                    (other / name).unlink(missing_ok=True)
                score_detector(Detector(config, run.checkpoint, device), task.splits[1], cap).saved(other)
    except Diverged as error:
        progress.note(str(error))
        write_stored(folder / DIVERGED, {"reason": str(error)})


def duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} h" if seconds > 5400 else f"{max(seconds / 60, 1):.0f} min"


def run_tasks(tasks: Sequence[Task], root: Path, design: Design, jobs: int | None) -> float:
    """Run those that have not finished, by default one on each GPU or core. Returns the seconds that each added."""
    waiting = deque(task for task in tasks if not task.is_finished(root))
    total = len(waiting)
    if total < len(tasks):
        progress.note(f"{len(tasks) - total} of {len(tasks)} runs are already finished, and are kept.")
    if not waiting:
        return 0.0
    gpus, started = visible_gpus(design.device), time.monotonic()
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(design.threads))
    count = min(jobs or len(gpus) or max(cpu_count() // design.threads, 1), total)
    progress.note(f"Runs to do: {total}, {count} at a time, in {root}")
    workers: dict[int, Any] = {}
    running: dict[Future, tuple[int, Task]] = {}

    def begin(place: int, last: Task | None = None) -> None:
        if last and (not waiting or waiting[0].code != last.code):
            workers.pop(place).shutdown(kill_workers=True)
        if waiting:
            if place not in workers:
                workers[place] = start_worker(**threads, **{VISIBLE: gpus[place % len(gpus)] if gpus else ""})
            task = waiting.popleft()
            running[workers[place].submit(_run, task, root, design)] = place, task

    try:
        for place in range(count):
            begin(place)
        for done in range(1, total + 1):
            place, task = running.pop(future := wait(running, return_when=FIRST_COMPLETED).done.pop())
            try:
                result_of(future, "repeat this with a lower `jobs`, and it goes on from where it stopped")
            except UserError as error:
                raise UserError(f"{task.title}: {error}") from None
            pace = (time.monotonic() - started) / max(done, count)
            left = f". About {duration(pace * (total - done))} left" * (done < total)
            outcome = "Diverged" if task.divergence(root) else "Finished"
            progress.note(f"{outcome}, {done} of {total}: {task.title}{left}")
            begin(place, task)
    finally:
        for worker in workers.values():
            worker.shutdown(kill_workers=True)
    return pace
