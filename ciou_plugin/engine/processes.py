"""Several processes: starting them, or joining those of torchrun, Slurm or MPI.

Unlike those of `multiprocessing`, the processes that we start never run the caller's script again.
"""

import gc
import multiprocessing
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import as_completed
from contextlib import contextmanager
from typing import Any, TypeVar

from ciou_plugin import progress
from ciou_plugin.engine.devices import check_device, why_no_gpu
from ciou_plugin.errors import UserError
from ciou_plugin.hosts import distributed, importing
from ciou_plugin.ops.registry import REGISTERED

T = TypeVar("T")

# Where each launcher puts RANK, WORLD_SIZE and LOCAL_RANK. Slurm's step variables exist only under srun, so
# the script of a batch job with many tasks counts as one process.
LAUNCHERS = {
    "pytorch": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    "mpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
}


def in_each(work: Callable[[], T], gpus: int = 1, expected: str | None = None, device: str | None = None) -> T:
    """Run `work` in each process of the run: this one, those of its launcher, or else `gpus` new ones."""
    found, together, device = find_launcher(), launched_count(), check_device(device)
    if expected not in (None, found or "none"):
        started = f"by {found}" if found else "alone"
        raise UserError(f"`launcher` is {expected}, but this process was started {started}: drop it.")
    if gpus > 1 and together not in (1, gpus):
        raise UserError(f"`gpus` is {gpus}, but {found} has already started {together} processes: drop `gpus`.")
    if max(gpus, together) > 1 and device not in (None, "cpu", "cuda"):
        raise UserError(f"Each process takes a GPU of its own, so `device` cannot be {device}: drop it.")
    if gpus <= together:
        with _joined(device):
            return work()
    if device != "cpu" and (reason := why_no_gpu(gpus)):
        raise UserError(f"`gpus` is {gpus}, and {reason}: ask for fewer, or set `device` to cpu for CPU processes.")
    return _launch(lambda: in_each(work, device=device), gpus)


def _launch(work: Callable[[], T], count: int) -> T:
    """As torchrun would on one machine. The first failure ends all."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(count)}
    shared["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
    workers = [start_worker(RANK=str(rank), LOCAL_RANK=str(rank), **shared) for rank in range(count)]
    try:
        futures = [worker.submit(work) for worker in workers]
        for future in as_completed(futures):
            result_of(future, "lower `batch_size`")
        return futures[0].result()
    finally:
        for worker in workers:
            worker.shutdown(kill_workers=True)


def find_launcher() -> str | None:
    return next((name for name, keys in LAUNCHERS.items() if all(key in os.environ for key in keys)), None)


def launched_count() -> int:
    """How many processes a launcher started, this one included."""
    launcher = find_launcher()
    return int(os.environ[LAUNCHERS[launcher][1]]) if launcher else 1


def is_first() -> bool:
    """Of the processes that a launcher started, the first alone reports."""
    return launched_count() == 1 or int(os.environ[LAUNCHERS[find_launcher() or ""][0]]) == 0


@contextmanager
def _joined(device: str | None) -> Iterator[None]:
    """Join the other processes, if a launcher started several. Both hosts then use this process group."""
    launcher = find_launcher()
    if launcher is None or launched_count() == 1 or distributed.count() > 1:
        yield
        return
    for ours, theirs in zip(LAUNCHERS["pytorch"], LAUNCHERS[launcher], strict=True):
        os.environ[ours] = os.environ[theirs]
    if launcher == "slurm":
        _meet_on_first_slurm_node()
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise UserError("The processes do not know where to meet: set MASTER_ADDR and MASTER_PORT for all of them.")
    import torch

    if on_gpus := device != "cpu" and torch.cuda.is_available():  # a scheduler may show each process only its own GPU
        os.environ["LOCAL_RANK"] = str(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl" if on_gpus else "gloo", timeout=distributed.TIMEOUT)
    progress.console.quiet = not is_first()
    yield  # the group then stays: freeing one of gloo can deadlock, as it waits for a thread that needs the GIL
    distributed.gather(None)  # nobody leaves while another still needs the group


def _meet_on_first_slurm_node() -> None:
    os.environ.setdefault("MASTER_PORT", str(15000 + int(os.environ["SLURM_JOB_ID"]) % 15000))
    if "MASTER_ADDR" not in os.environ:
        command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
        os.environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]


def start_worker(**variables: str) -> Any:
    """An executor with one process, which has these environment variables and ends when this process does."""
    from loky import ProcessPoolExecutor

    losses = {kind: function for kind, function in REGISTERED.items() if ":" not in kind}  # those of the script
    return ProcessPoolExecutor(1, env=variables, initializer=_settle_in, initargs=(os.getpid(), progress.flags, losses))


def result_of(future: Any, advice: str) -> Any:
    from loky.process_executor import TerminatedWorkerError

    try:
        return future.result()
    except TerminatedWorkerError:
        raise UserError(f"A process was killed, most often for want of memory: {advice}.") from None


def own_process() -> None:
    """For a process that runs nothing but our code. A library call leaves all this alone."""
    progress.outlive_readers()
    importing.may_freeze = True
    gc.set_threshold(100_000, 5, 1000)  # later imports and annotations, too, are mostly lasting objects


def _settle_in(parent: int, flags: Mapping[str, str], losses: Mapping[str, Any]) -> None:
    def leave_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    own_process()
    progress.flags.update(flags)
    REGISTERED.update(losses)
    threading.Thread(target=leave_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    multiprocessing.set_start_method(None, force=True)  # data loaders start as they would in the parent
