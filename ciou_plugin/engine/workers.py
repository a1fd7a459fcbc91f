"""Processes of our own. Unlike those of `multiprocessing`, they never run the caller's script again."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Mapping
from typing import Any

from ciou_plugin import progress
from ciou_plugin.errors import UserError
from ciou_plugin.ops.registry import REGISTERED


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
    gc.set_threshold(100_000, 5, 1000)  # a host's import makes a million lasting objects, not worth visiting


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
