"""The 95% interval of a difference between paired runs, and its verdict.

Seed s on a sample of images gives the difference  truth + seed's effect + images' effect + their interaction.
The spread between seeds measures the first and the last of these errors. The images' effect is common to all seeds, so
that spread cannot see it: it is the covariance of two seeds' differences over the same resamples of the images.

Each of the two gives a margin with its own Student quantile, and the margins add in squares (Banerjee). Welch's degrees
of freedom would declare a false difference up to 12% of the time with two seeds, and 8% with three. Cochran and Cox's
mean of the quantiles is too short in the tail that Holm's correction needs.
A few seeds may agree by luck, so the interval is never narrower than the resamples of their mean make it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import stdtrit

LEVEL = 0.05
SMALLEST_P = 1e-6
Verdict = Literal["better", "worse", "no clear difference"]


@dataclass(frozen=True)
class Difference:
    """Candidate minus baseline, in the metric's own units. The verdict takes more to be better."""

    mean: float
    low: float
    high: float
    verdict: Verdict
    per_seed: tuple[float, ...]
    p: float = 1.0  # two-sided, from which the verdict follows


def _verdict(mean: float, p: float) -> Verdict:
    return "no clear difference" if p >= LEVEL else "better" if mean > 0 else "worse"


def difference(baseline: np.ndarray, candidate: np.ndarray, images: int) -> Difference | None:
    """Both are seeds x resamples, and column 0 is the data set itself.

    `images` counts the images, or groups, that hold a scored object. With fewer than two, nothing can be said: None.
    """
    if images < 2:
        return None
    gaps = candidate - baseline
    observed, resampled = gaps[:, 0], gaps[:, 1:]
    resampled = resampled[:, np.isfinite(resampled).all(axis=0)]
    seeds = len(observed)

    unbiased = images / (images - 1)  # a bootstrap's variance is short by this factor
    of_mean = of_images = resampled.mean(axis=0).var(ddof=1) * unbiased
    of_seeds = 0.0
    if seeds > 1:
        of_seeds = observed.var(ddof=1) / seeds
        interaction = (resampled - resampled.mean(axis=0)).var(axis=1, ddof=1).sum() / (seeds - 1)
        of_images = max(of_mean - unbiased * interaction / seeds, 0.0)

    def margin(level: float) -> float:
        by_seeds, by_images = -stdtrit([max(seeds - 1, 1), images - 1], level / 2)
        return float(max(of_seeds * by_seeds**2 + of_images * by_images**2, of_mean * by_images**2) ** 0.5)

    mean, width = float(observed.mean()), margin(LEVEL)
    p = _level_at(margin, abs(mean))
    return Difference(mean, mean - width, mean + width, _verdict(mean, p), tuple(observed.tolist()), p)


def _level_at(margin: Callable[[float], float], distance: float) -> float:
    """The least level whose margin is under `distance`, by bisection."""
    low, high = SMALLEST_P, 1.0
    for _ in range(30):
        middle = (low * high) ** 0.5
        low, high = (low, middle) if margin(middle) < distance else (middle, high)
    return high


def holm(family: Sequence[Difference | None]) -> list[Difference | None]:
    """The same with corrected p-values and verdicts, so that the chance of any false verdict among them is 5%."""
    corrected, floor = list(family), 0.0
    ranked = sorted((each.p, at, each) for at, each in enumerate(family) if each)
    for rank, (p, at, each) in enumerate(ranked):
        floor = min(max(floor, p * (len(ranked) - rank)), 1.0)
        corrected[at] = replace(each, p=floor, verdict=_verdict(each.mean, floor))
    return corrected


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's 95% interval for the mean. None for a single value."""
    if len(values) < 2:
        return None
    width = -stdtrit(len(values) - 1, LEVEL / 2) * np.std(values, ddof=1) / np.sqrt(len(values))
    return float(np.mean(values) - width), float(np.mean(values) + width)
