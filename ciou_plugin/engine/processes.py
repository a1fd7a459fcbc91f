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
from collections.abc import Callable
from concurrent.futures import as_completed
from ctypes import pythonapi
from typing import Any, NamedTuple, TypeVar

from ciou_plugin import progress
from ciou_plugin.engine.devices import check_device, why_no_gpu
from ciou_plugin.errors import UserError
from ciou_plugin.hosts import discovery, distributed
from ciou_plugin.ops.registry import REGISTERED

T = TypeVar("T")

# Where each launcher puts RANK, WORLD_SIZE and LOCAL_RANK. Slurm's step variables exist only under srun, so
# the script of a batch job with many tasks counts as one process.
LAUNCHERS = {
    "pytorch": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    "mpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
}


class Launch(NamedTuple):
    """Who started this process, and its place among the others."""

    launcher: str = "none"
    rank: int = 0
    size: int = 1
    local_rank: int = 0


def find_launch() -> Launch:
    for launcher, names in LAUNCHERS.items():
        if all(name in os.environ for name in names):
            return Launch(launcher, *(int(os.environ[name]) for name in names))
    return Launch()


def in_each(work: Callable[[], T], gpus: int = 1, expected: str | None = None, device: str | None = None) -> T:
    """Run `work` in each process of the run: this one, those of its launcher, or else `gpus` new ones."""
    launch, device = find_launch(), check_device(device)
    if expected not in (None, launch.launcher) and distributed.count() == 1:  # `_join` sets torchrun's variables
        started = "alone" if launch.launcher == "none" else f"by {launch.launcher}"
        raise UserError(f"`launcher` is {expected}, but this process was started {started}: drop it.")
    if gpus > 1 and launch.size not in (1, gpus):
        raise UserError(
            f"`gpus` is {gpus}, but {launch.launcher} has already started {launch.size} processes: drop `gpus`."
        )
    if max(gpus, launch.size) > 1 and device not in (None, "cpu", "cuda"):
        raise UserError(f"Each process takes a GPU of its own, so `device` cannot be {device}: drop it.")
    if gpus > launch.size:
        if device != "cpu" and (reason := why_no_gpu(gpus)):
            raise UserError(f"`gpus` is {gpus}, and {reason}: ask for fewer, or set `device` to cpu for CPU processes.")
        return _in_new_processes(lambda: in_each(work, device=device), gpus)
    if launch.size == 1 or distributed.count() > 1:
        return work()
    _join(launch, device)
    result = work()
    distributed.gather(None)  # nobody leaves while another still needs the group
    return result


def _in_new_processes(work: Callable[[], T], count: int) -> T:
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


def _join(launch: Launch, device: str | None) -> None:
    """Start the process group, which both hosts then use.

    It stays for good: freeing one of gloo can deadlock, as that waits for a thread that needs the GIL.
    """
    if launch.launcher == "slurm":  # they meet on the step's first node
        os.environ.setdefault("MASTER_PORT", str(15000 + int(os.environ["SLURM_JOB_ID"]) % 15000))
        if "MASTER_ADDR" not in os.environ:
            command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
            os.environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise UserError("The processes do not know where to meet: set MASTER_ADDR and MASTER_PORT for all of them.")
    import torch

    local_rank, on_gpus = launch.local_rank, device != "cpu" and torch.cuda.is_available()
    if on_gpus:
        local_rank %= torch.cuda.device_count()  # a scheduler may show each process only its own GPU
        torch.cuda.set_device(local_rank)
    os.environ.update(RANK=str(launch.rank), WORLD_SIZE=str(launch.size), LOCAL_RANK=str(local_rank))
    torch.distributed.init_process_group("nccl" if on_gpus else "gloo", timeout=distributed.TIMEOUT)
    progress.console.quiet = launch.rank > 0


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
    discovery.may_freeze = True
    gc.set_threshold(100_000, 5, 1000)  # later imports and annotations, too, are mostly lasting objects
    if hasattr(pythonapi, "mallopt"):  # glibc would give back each batch's memory, only to fault it in again
        pythonapi.mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD, as high as it goes
        pythonapi.mallopt(-1, 512 << 20)  # M_TRIM_THRESHOLD


def _settle_in(parent: int, flags: dict[str, str], losses: dict[str, Any]) -> None:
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
