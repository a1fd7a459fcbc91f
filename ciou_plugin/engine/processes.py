"""Several processes in one run: starting them, joining them under torchrun, Slurm or MPI, and passing values round."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from ciou_plugin.engine.devices import why_no_gpu
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.distributed import TIMEOUT, object_group, rank
from ciou_plugin.progress import console

# Where each launcher puts RANK, WORLD_SIZE and LOCAL_RANK. Slurm's step variables exist only under srun, so the
# script of a batch job with many tasks counts as one process.
LAUNCHERS = {
    "pytorch": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    "mpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
}


def start(gpus: int, expected: str | None, device: str | None, arguments: Sequence[str]) -> None:
    """Where more processes are asked for than a launcher has started, become that many runs of `ciou ARGUMENTS`."""
    found, together = find_launcher(), launched_count()
    if expected not in (None, found or "none"):
        started = f"by {found}" if found else "alone"
        raise UserError(f"--launcher is {expected}, but this process was started {started}: drop the flag.")
    if gpus > 1 and together not in (1, gpus):
        raise UserError(f"--gpus is {gpus}, but {found} has already started {together} processes: drop --gpus.")
    if gpus > 1 and device != "cpu" and (reason := why_no_gpu()):
        raise UserError(
            f"--gpus {gpus} needs GPUs, and {reason}: drop it, or add --device cpu for {gpus} CPU processes."
        )
    if gpus > 1 and together == 1:
        _launch(gpus, arguments)


def _launch(processes: int, arguments: Sequence[str]) -> NoReturn:
    """Become torchrun, which runs `ciou ARGUMENTS` once for each local GPU, or that many times on the CPU."""
    import torch

    if 0 < torch.cuda.device_count() < processes:
        raise UserError(f"--gpus {processes} is more than the {torch.cuda.device_count()} visible: ask for fewer.")
    torchrun = ["-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={processes}", "--rdzv-backend=c10d"]
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]  # port 0: any free one
    os.execv(sys.executable, [sys.executable, *torchrun, *local, "-m", "ciou_plugin", *arguments])


def find_launcher() -> str | None:
    return next((name for name, keys in LAUNCHERS.items() if all(key in os.environ for key in keys)), None)


def launched_count() -> int:
    """How many processes a launcher started, this one included."""
    launcher = find_launcher()
    return int(os.environ[LAUNCHERS[launcher][1]]) if launcher else 1


@contextmanager
def joined() -> Iterator[None]:
    """Join the other processes, if a launcher started several. Both hosts then use this process group."""
    launcher = find_launcher()
    if launcher is None or launched_count() == 1:
        yield
        return
    for ours, theirs in zip(LAUNCHERS["pytorch"], LAUNCHERS[launcher], strict=True):
        os.environ[ours] = os.environ[theirs]
    if launcher == "slurm":
        _meet_on_first_slurm_node()
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise UserError("The processes do not know where to meet: set MASTER_ADDR and MASTER_PORT for all of them.")
    import torch

    if torch.cuda.is_available():  # a scheduler may show each process only its own GPU
        os.environ["LOCAL_RANK"] = str(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo", timeout=TIMEOUT)
    object_group()
    console.quiet = rank() != 0
    yield
    # Nobody leaves while another still needs the group. `object_group` stays alive: freeing a gloo group right after
    # use can deadlock, as it waits for a thread that waits for the GIL.
    torch.distributed.barrier(object_group())
    torch.distributed.destroy_process_group()


def _meet_on_first_slurm_node() -> None:
    os.environ.setdefault("MASTER_PORT", str(15000 + int(os.environ["SLURM_JOB_ID"]) % 15000))
    if "MASTER_ADDR" not in os.environ:
        command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
        os.environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
