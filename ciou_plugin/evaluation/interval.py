"""The 95% interval of a difference between paired runs, and its verdict.

Seed s on a sample of images gives the difference  truth + seed's effect + images' effect + their interaction.
The spread between seeds measures the first and the last of these errors. The images' effect is common to all seeds, so
that spread cannot see it: it is the covariance of two seeds' differences over the same resamples of the images.

Each of the two gives a margin with its own Student quantile, and the margins add in squares (Banerjee).
Welch's degrees of freedom would declare a false difference up to 12% of the time with two seeds, and 8% with
three. Cochran and Cox's mean of the quantiles is too short in the tail that Holm's correction needs. A few
seeds may agree by luck, so the interval is never narrower than the resamples of their mean make it.

Adding seeds until an interval is narrow tends to stop where they agree by luck, which would double the rate of false
verdicts. So such a comparison has at least `LEAST_SEEDS`, and its seeds' variance is raised by 1 + LEAST_SEEDS / seeds.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import stdtrit

LEVEL = 0.05
SMALLEST_P = 1e-6
LEAST_SEEDS = 5
NEAR_LIMIT = 1.1  # where the images forbid a width, seeds are added until it is this near their own margin
Verdict = Literal["better", "worse", "no clear difference"]


@dataclass(frozen=True)
class Difference:
    """Candidate minus baseline, in the metric's own units. The verdict takes more to be better."""

    mean: float
    low: float
    high: float
    verdict: Verdict
    per_seed: tuple[float, ...]
    p: float  # two-sided, from which the verdict follows
    seed_variance: float | None  # of one seed's difference; None with a single seed
    image_margin: float  # the half-width that no number of seeds removes

    @property
    def margin(self) -> float:
        return (self.high - self.low) / 2


def _verdict(mean: float, p: float) -> Verdict:
    return "no clear difference" if p >= LEVEL else "better" if mean > 0 else "worse"


def squared_seed_margin(variance: float, seeds: int, sequential: bool, level: float = LEVEL) -> float:
    """The square of the half-width of Student's interval, for the mean of that many seeds."""
    return variance / seeds * (1 + sequential * LEAST_SEEDS / seeds) * stdtrit(max(seeds - 1, 1), level / 2) ** 2


def difference(baseline: np.ndarray, candidate: np.ndarray, images: int, sequential: bool = False) -> Difference | None:
    """Both are seeds x resamples, and column 0 is the data set itself.

    `images` counts the images, or groups, that hold a scored object. With fewer than two, nothing can be
    said: None. `sequential` says that the number of seeds was chosen by `next_seed_count`.
    """
    if images < 2:
        return None
    gaps = candidate - baseline
    observed, resampled = gaps[:, 0], gaps[:, 1:]
    resampled = resampled[:, np.isfinite(resampled).all(axis=0)]
    seeds = len(observed)

    unbiased = images / (images - 1)  # a bootstrap's variance is short by this factor
    of_mean = of_images = resampled.mean(axis=0).var(ddof=1) * unbiased
    of_seeds = interaction = 0.0
    if seeds > 1:
        of_seeds = observed.var(ddof=1)
        interaction = (resampled - resampled.mean(axis=0)).var(axis=1, ddof=1).sum() / (seeds - 1)
        of_images = max(of_mean - unbiased * interaction / seeds, 0.0)

    def margin(level: float) -> float:
        by_seeds = squared_seed_margin(of_seeds, seeds, sequential, level)
        by_images = stdtrit(images - 1, level / 2) ** 2
        return float(max(by_seeds + of_images * by_images, of_mean * by_images) ** 0.5)

    mean, width = float(observed.mean()), margin(LEVEL)
    too_low, p = SMALLEST_P, 1.0
    for _ in range(30):  # bisect for the least level whose interval leaves out zero
        middle = (too_low * p) ** 0.5
        too_low, p = (too_low, middle) if margin(middle) < abs(mean) else (middle, p)
    seed_variance = float(max(of_seeds, interaction)) if seeds > 1 else None
    image_margin = float(-stdtrit(images - 1, LEVEL / 2) * of_images**0.5)
    verdict, per_seed = _verdict(mean, p), tuple(observed.tolist())
    return Difference(mean, mean - width, mean + width, verdict, per_seed, p, seed_variance, image_margin)


def seeds_for(found: Difference, margin: float, sequential: bool) -> int:
    """About how many seeds would give that half-width, which must be above the images' own."""
    room, variance = margin**2 - found.image_margin**2, found.seed_variance or 0.0
    return bisect_left(
        range(10**6), True, 2, key=lambda seeds: squared_seed_margin(variance, seeds, sequential) <= room
    )


def seeds_needed(differences: Iterable[Difference], seeds: int, precision: float) -> int:
    """The stopping rule: `seeds` if each interval is within ±`precision` or as near as it can be, else a forecast."""
    needed = max(seeds, LEAST_SEEDS)
    for each in differences:
        goal = precision if each.image_margin < precision else NEAR_LIMIT * each.image_margin
        if each.margin > goal:
            needed = max(needed, seeds + 1, seeds_for(each, goal, sequential=True))
    return needed


def next_seed_count(seeds: int, needed: int, most: int) -> int:
    """A forecast from few seeds is rough, so their number at most doubles before the next look."""
    return min(needed, max(2 * seeds, LEAST_SEEDS), most)


def holm(family: Sequence[Difference | None]) -> list[Difference | None]:
    """The same with corrected p-values and verdicts, so that the chance of any false verdict among them is 5%."""
    corrected, floor = list(family), 0.0
    ranked = sorted((each.p, at, each) for at, each in enumerate(family) if each)
    for rank, (p, at, each) in enumerate(ranked):
        floor = min(max(floor, p * (len(ranked) - rank)), 1.0)
        corrected[at] = replace(each, p=floor, verdict=_verdict(each.mean, floor))
    return corrected
