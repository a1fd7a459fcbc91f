"""Timing contenders in turns, and measuring their peak memory."""

from __future__ import annotations

import ctypes
import gc
import re
import resource
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

TURN = 0.02  # seconds: a quick call is repeated to fill a turn
BUDGET = 1.0  # seconds for one contender, once it has had FEWEST_TURNS
FEWEST_TURNS, MOST_TURNS = 3, 15
SLOW = 1.5  # seconds: a first call that takes longer is the measurement


@dataclass(frozen=True)
class Context:
    data: Path | None  # the folder of real test data
    scratch: Path  # a folder that is removed at the end
    device: str = "cpu"


@dataclass(frozen=True)
class Case:
    """One job, done by us and by peers. Whatever compiles on its first call must have been called before."""

    name: str
    ours: Callable[[], object]
    peers: Mapping[str, Callable[[], object]] = field(default_factory=dict)
    targets: Mapping[str, float] = field(default_factory=dict)  # the least speed-up over a peer
    limit: float | None = None  # the most seconds for ours
    items: int = 1  # how many images, say, one call handles. Times are for one.
    turns: int = FEWEST_TURNS  # more for a close race; above FEWEST_TURNS, slow calls are repeated too
    pause: float = 0.0  # seconds before each turn, in which the last contender's threads stop spinning


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_bytes: int | None
    turns: Sequence[float] = ()


def _status_bytes(process: int | str, name: str) -> int | None:
    with suppress(OSError):
        if found := re.search(rf"{name}:\s+(\d+) kB", Path(f"/proc/{process}/status").read_text()):
            return 1024 * int(found[1])
    return None


class Command:
    """A contender that is a whole process. It must succeed. `output` is what it last printed."""

    def __init__(self, *arguments: object, cwd: Path | None = None) -> None:
        self.arguments, self.cwd, self.output = list(map(str, arguments)), cwd, ""
        self.peak_bytes: int | None = None

    def __call__(self) -> None:
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
            with subprocess.Popen(self.arguments, cwd=self.cwd, stdout=output, stderr=errors) as process:
                while process.poll() is None:  # getrusage would count this process's memory as the child's
                    self.peak_bytes = _status_bytes(process.pid, "VmHWM") or self.peak_bytes
                    time.sleep(0.005)
            output.seek(0)
            errors.seek(0)
            if process.returncode:
                raise RuntimeError(f"{' '.join(self.arguments)} failed:\n{errors.read()[-3000:]}")
            self.output = output.read()


class Phase(Command):
    """A process of which only a part counts. It prints that part's wall and CPU seconds."""


def wall_clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def cpu_clock() -> float:
    """Of this process and its finished children. Other work on the machine disturbs it less."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def _turn(call: Callable[[], object], repeats: int, clock: Callable[[], float]) -> float:
    start = clock()
    for _ in range(repeats):
        call()
    if isinstance(call, Phase):
        return float(call.output.split()[clock is cpu_clock])
    return (clock() - start) / repeats


def _first_call(call: Callable[[], object], clock: Callable[[], float], device: str) -> Timing:
    """With the memory that it takes beyond what was in use before, on Linux or a GPU."""
    if isinstance(call, Command):
        return Timing(_turn(call, 1, clock), call.peak_bytes)
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        allocated = torch.cuda.memory_allocated()
        return Timing(_turn(call, 1, clock), torch.cuda.max_memory_allocated() - allocated)
    before = None
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be used again unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _status_bytes("self", "VmRSS")
    seconds, peak = _turn(call, 1, clock), _status_bytes("self", "VmHWM")
    return Timing(seconds, None if before is None or peak is None else max(peak - before, 0))


def measure(case: Case, clock: Callable[[], float], device: str) -> list[Timing]:
    """The median turn of ours and of each peer. They take turns, so that a busy spell slows all alike."""
    calls = [case.ours, *case.peers.values()]
    gc.collect()
    first = [_first_call(call, clock, device) for call in calls]
    turns: list[list[float]] = [[] for _ in calls]
    for _ in range(max(MOST_TURNS, case.turns)):
        for call, cold, times in zip(calls, first, turns, strict=True):
            if cold.seconds > SLOW and case.turns == FEWEST_TURNS:
                continue
            if len(times) < case.turns or sum(times) < BUDGET:
                time.sleep(case.pause)
                times.append(_turn(call, max(int(TURN / max(min([cold.seconds, *times]), 1e-6)), 1), clock))
    return [
        Timing(statistics.median(times or [cold.seconds]) / case.items, cold.peak_bytes, times)
        for cold, times in zip(first, turns, strict=True)
    ]
