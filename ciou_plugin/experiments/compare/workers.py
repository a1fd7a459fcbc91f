"""Running a comparison's tasks side by side, in processes that each import the host once.

Every task runs in a worker, with a fixed number of threads, so its result does not depend on how many run beside it.
A worker serves one config, as the code that a config imports may change the host.
"""

from __future__ import annotations

import gc
import io
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TYPE_CHECKING

from ciou_plugin import progress
from ciou_plugin.engine.devices import VISIBLE, visible_gpus
from ciou_plugin.errors import Diverged, UserError

if TYPE_CHECKING:
    from ciou_plugin.experiments.compare.plan import Design
    from ciou_plugin.experiments.compare.tasks import Task
    from ciou_plugin.experiments.compare.user_code import Sources


class _Prefixed(io.StringIO):
    """Standard error, with the task's name before each line."""

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self._prefix = prefix

    def write(self, text: str) -> int:
        print("".join(f"[{self._prefix}] {line}\n" for line in text.splitlines()), end="", file=sys.stderr, flush=True)
        return len(text)


def _serve(parent: Connection, lifeline: Connection, gpu: str | None, root: Path, amp: bool, threads: int) -> None:
    """Answer each task with None, or with the error that stopped it."""

    def leave_with_parent() -> None:
        lifeline.poll(None)  # returns when the parent closes its end, or dies
        os._exit(1)

    progress.outlive_readers()
    threading.Thread(target=leave_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    multiprocessing.set_start_method(None, force=True)  # data loaders start as they would under `ciou train`
    os.environ.update(OMP_NUM_THREADS=str(threads), MKL_NUM_THREADS=str(threads))  # torch is not imported yet
    if gpu is not None:
        os.environ[VISIBLE] = gpu
    from ciou_plugin.experiments.compare.user_code import Sources

    sources = Sources()
    while task := parent.recv():
        try:
            _run(task, root, amp, sources)
        except UserError as error:
            parent.send(UserError(f"{task.title}: {error}"))
        except Exception as error:  # it is raised again in the parent, where a host's own class may not unpickle
            is_plain = type(error).__module__ == "builtins" and isinstance(error, OSError | MemoryError)
            parent.send(error if is_plain else RuntimeError(f"{task.title} failed:\n{traceback.format_exc()}"))
        else:
            parent.send(None)
        gc.collect()  # a host's trainer is in a cycle, and would keep its model and data loaders through the next run


def _run(task: Task, root: Path, amp: bool, sources: Sources) -> None:
    from ciou_plugin.engine.jobs import describe
    from ciou_plugin.engine.test import score_checkpoint
    from ciou_plugin.engine.train import train_job
    from ciou_plugin.engine.workdir import METRICS, RESULTS
    from ciou_plugin.experiments.compare.tasks import DIVERGED, inputs_of, is_scored
    from ciou_plugin.files import write_stored

    progress.console.file = _Prefixed(task.title)
    abouts = [describe(job) for job in task.model.jobs]
    if [about.text for about in abouts] != task.texts or inputs_of(task.model.job, abouts[0], sources) != task.inputs:
        raise UserError("Its config, code or initial weights changed after the comparison began: repeat the command.")
    folder, *others = (root / each for each in task.folders)
    try:
        trained = train_job(task.model.job, task.splits, folder, seed=task.seed, resume=True, amp=amp)
        for job, other in zip(task.model.jobs[1:], others, strict=True):
            if not is_scored(other):
                for name in (RESULTS, METRICS):  # left by a kill, either would pass for another run's
                    (other / name).unlink(missing_ok=True)
                score_checkpoint(job, trained.checkpoint, task.splits[1], other)
    except Diverged as error:
        progress.note(str(error))
        write_stored(folder / DIVERGED, {"reason": str(error)})


class _Worker:
    """A place for one task at a time."""

    def __init__(self, lifeline: Connection, gpu: str | None, root: Path, design: Design) -> None:
        self._arguments = lifeline, gpu, root, design.amp, design.threads
        self.task: Task | None = None

    def begin(self, task: Task) -> None:
        if self.task and self.task.model.job.config != task.model.job.config:
            self.stop()
        if self.task is None:
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, *self._arguments))
            self._process.start()
            theirs.close()
        self.task = task
        self.connection.send(task)

    def stop(self) -> None:
        self.connection.send(None)
        self.join()

    def join(self) -> None:
        if self.task:
            self._process.join()
            self.connection.close()
            self.task = None


def run_tasks(tasks: Sequence[Task], root: Path, design: Design, at_once: int | None) -> None:
    """Run those that have not finished: one on each GPU or as many as the cores allow, unless `at_once` says."""
    waiting = deque(task for task in tasks if not task.is_finished(root))
    total = len(waiting)
    if total < len(tasks):
        progress.note(f"{len(tasks) - total} of {len(tasks)} runs are already finished, and are kept.")
    if not waiting:
        return
    gpus = visible_gpus()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = min(at_once or len(gpus) or max(cores // design.threads, 1), total)
    progress.note(f"Runs to do: {total}, {count} at a time, in {root}")

    lifeline, held = multiprocessing.Pipe(duplex=False)
    workers = [_Worker(lifeline, gpus[at % len(gpus)] if gpus else None, root, design) for at in range(count)]
    try:
        for worker in workers:
            worker.begin(waiting.popleft())
        for done in range(1, total + 1):
            busy = {worker.connection: worker for worker in workers if worker.task}
            ready = wait(list(busy))
            worker = next(worker for connection, worker in busy.items() if connection in ready)
            if error := _answer(worker):
                raise error
            assert worker.task is not None
            ending = "Diverged" if worker.task.divergence(root) else "Finished"
            progress.note(f"{ending}, {done} of {total}: {worker.task.title}")
            worker.begin(waiting.popleft()) if waiting else worker.stop()
    finally:
        held.close()
        for worker in workers:
            worker.join()


def _answer(worker: _Worker) -> Exception | None:
    try:
        return worker.connection.recv()
    except (EOFError, ConnectionError):
        return UserError(
            "A training process was killed, most often for want of memory: repeat the command with a lower --jobs, "
            "and it goes on from where it stopped."
        )
