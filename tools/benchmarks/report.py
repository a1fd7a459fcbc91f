"""The table and the plot."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path

from .harness import Case, Timing

HEADER = (
    "| Case | Ours | Memory | Peer | Its time | Its memory | Speed-up | Target |\n|---|--:|--:|---|--:|--:|--:|---|"
)


def _three_digits(number: float) -> str:
    return f"{number:,.0f}" if number >= 99.95 else f"{number:#.3g}"


def _cells(timing: Timing) -> str:
    unit, scale = next(
        each for each in (("s", 1), ("ms", 1e3), ("µs", 1e6)) if timing.seconds * each[1] >= 1 or each[1] == 1e6
    )
    megabytes = None if timing.peak_bytes is None else timing.peak_bytes / 1e6
    memory = "" if megabytes is None else "<1 MB" if megabytes < 1 else f"{megabytes:,.0f} MB"
    return f"{_three_digits(timing.seconds * scale)} {unit} | {memory}"


def _verdict(goal: str, met: bool) -> str:
    return f"{goal}: {'met' if met else '**missed**'}"


def _is_level(ours: Timing, peer: Timing, target: float) -> bool:
    """Whether the turns fall on both sides of the target about as often as a coin would: a sign test, at about 5%."""
    met = [theirs >= target * mine for mine, theirs in zip(ours.turns, peer.turns, strict=False)]
    return len(met) >= 10 and abs(2 * sum(met) - len(met)) <= 2 * math.sqrt(len(met))


def rows(case: Case, timings: list[Timing]) -> Iterator[str]:
    """One for each peer. The case's own cells stand in the first."""
    ours, *others = timings
    start = f"| {case.name} | {_cells(ours)}"
    if case.limit is not None or not others:
        verdict = _verdict(f"under {case.limit:g} s", ours.seconds < case.limit) if case.limit else ""
        yield f"{start} | | | | | {verdict} |"
        start = "| | |"
    for name, peer in zip(case.peers, others, strict=True):
        ratio, target = peer.seconds / ours.seconds, case.targets.get(name)
        verdict = _verdict(f"{target:.3g}×", ratio >= target) if target else ""
        if target and _is_level(ours, peer, target):
            verdict = f"{target:.3g}×: within noise"
        yield f"{start} | {name} | {_cells(peer)} | {_three_digits(ratio)}× | {verdict} |"
        start = "| | |"


def plot(speed_ups: list[tuple[str, str, float]], title: str, path: Path) -> None:
    """A bar for each case, with the name of its fastest peer and our speed-up over that."""
    from matplotlib.figure import Figure  # only here, as the table needs no Matplotlib

    names, peers, ratios = zip(*speed_ups, strict=True)
    figure = Figure(figsize=(11, 1.3 + 0.23 * len(names)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a6f97" if ratio >= 1 else "#c1440e" for ratio in ratios]
    axes.barh(range(len(names)), [ratio - 1 for ratio in ratios], left=1, color=colours, height=0.7)
    for row, (peer, ratio) in enumerate(zip(peers, ratios, strict=True)):
        axes.text(
            max(ratio, 1) * 1.05, row, f"{_three_digits(ratio)}× {peer}".replace("`", ""), va="center", fontsize=8
        )
    axes.set(xscale="log", xlim=(min(*ratios, 1) * 0.8, max(*ratios, 1) * 5), ylim=(len(names) - 0.4, -0.6))
    axes.set_yticks(range(len(names)), [name.replace("`", "") for name in names], fontsize=8)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Speed-up over the fastest peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=9, wrap=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
