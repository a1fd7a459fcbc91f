"""Running a comparison's tasks side by side, in processes that each import the host once.

Every task runs in a worker, with a fixed number of threads, so its result does not depend on how many run beside it.
"""

from __future__ import annotations

import io
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import TYPE_CHECKING

from ciou_plugin import progress
from ciou_plugin.engine.workdir import METRICS, RESULTS
from ciou_plugin.errors import UserError

if TYPE_CHECKING:
    from ciou_plugin.data.dataset import Dataset
    from ciou_plugin.experiments.compare.plan import Design, Task


def visible_gpus() -> list[str]:
    import torch

    count = torch.cuda.device_count()
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


def _is_scored(folder: Path) -> bool:
    return (folder / METRICS).exists()


def _is_finished(task: Task, root: Path) -> bool:
    return all(_is_scored(root / folder) for folder in (task.folder, task.ours_folder) if folder)


class _Prefixed(io.StringIO):
    """Standard error, with the task's name before each line."""

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self._prefix = prefix

    def write(self, text: str) -> int:
        print("".join(f"[{self._prefix}] {line}\n" for line in text.splitlines()), end="", file=sys.stderr, flush=True)
        return len(text)


_calls: list[Callable[[], None]] = []  # in a worker: every task that it may be asked for


def _start_worker(lifeline: Connection, gpus: SimpleQueue[str | None], threads: int, calls: bytes) -> None:
    def leave_with_parent() -> None:
        lifeline.poll(None)  # returns when the parent closes its end, or dies
        os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    multiprocessing.set_start_method(None, force=True)  # data loaders start as they would under `ciou train`
    os.environ.update(OMP_NUM_THREADS=str(threads), MKL_NUM_THREADS=str(threads))  # torch is not imported yet
    if (gpu := gpus.get()) is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    _calls.extend(pickle.loads(calls))  # last, as this imports libraries that read those variables


def _call(position: int) -> None:
    _calls[position]()


def _run(task: Task, splits: tuple[Dataset, Dataset], root: Path, amp: bool) -> None:
    from ciou_plugin.engine.test import score_checkpoint
    from ciou_plugin.engine.train import train_job

    progress.console.file = _Prefixed(task.title)
    trained = train_job(task.model.stock, splits, root / task.folder, seed=task.seed, resume=True, amp=amp)
    if task.model.ours and task.ours_folder and not _is_scored(root / task.ours_folder):
        (root / task.ours_folder / RESULTS).unlink(missing_ok=True)  # left by a kill, it would pass for another run's
        score_checkpoint(task.model.ours, trained.checkpoint, splits[1], root / task.ours_folder)


def run_tasks(
    tasks: Sequence[Task], splits: tuple[Dataset, Dataset], root: Path, design: Design, at_once: int | None
) -> None:
    """Run those that have not finished: one on each GPU or as many as the cores allow, unless `at_once` says."""
    waiting = [task for task in tasks if not _is_finished(task, root)]
    if len(waiting) < len(tasks):
        progress.note(f"{len(tasks) - len(waiting)} of {len(tasks)} runs are already finished, and are kept.")
    if not waiting:
        return
    gpus = visible_gpus()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = min(at_once or len(gpus) or max(cores // design.threads, 1), len(waiting))
    progress.note(f"Runs to do: {len(waiting)}, {count} at a time, in {root}")

    context = multiprocessing.get_context("spawn")
    places: SimpleQueue[str | None] = context.SimpleQueue()
    for worker in range(count):
        places.put(gpus[worker % len(gpus)] if gpus else None)
    lifeline, held = context.Pipe(duplex=False)
    # Workers get the tasks as they start, and later only a position. A data set that waited in the pool's pipe would
    # block it for good once the workers have left.
    calls = pickle.dumps([partial(_run, task, splits, root, design.amp) for task in waiting])
    with ProcessPoolExecutor(count, context, _start_worker, (lifeline, places, design.threads, calls)) as pool:
        futures = {pool.submit(_call, position): task for position, task in enumerate(waiting)}
        try:
            for done, future in enumerate(as_completed(futures), start=1):
                task = futures[future]
                try:
                    future.result()
                except UserError as error:
                    raise UserError(f"{task.title}: {error}") from None
                except BrokenProcessPool:
                    raise UserError(
                        "A training process was killed, most often for want of memory: repeat the command with a "
                        "lower --jobs, and it goes on from where it stopped."
                    ) from None
                progress.note(f"Finished {done} of {len(waiting)}: {task.title}")
        except BaseException:
            held.close()  # or the pool would wait for the other runs to end
            raise
