"""The 95% interval of a difference between paired runs.

Seed s on a sample of images gives the difference  truth + seed's effect + images' effect + their interaction.
The spread between seeds measures the first and the last of these errors. The images' effect is common to all seeds, so
that spread cannot see it: it is the covariance of two seeds' differences over the same resamples of the images.

The two variances add. The multiplier is the mean of their Student quantiles, weighted by variance (Cochran and Cox).
Welch's degrees of freedom would declare a false difference up to 12% of the time with two seeds, and 8% with three.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import stdtrit

QUANTILE = 0.975
Verdict = Literal["better", "worse", "no clear difference"]


@dataclass(frozen=True)
class Difference:
    """Candidate minus baseline, in the metric's own fractions."""

    mean: float
    low: float
    high: float
    verdict: Verdict
    per_seed: tuple[float, ...]


def difference(baseline: np.ndarray, candidate: np.ndarray, images: int) -> Difference | None:
    """Both are seeds x resamples, and column 0 is the data set itself.

    `images` counts those that hold an object of the kind scored. With fewer than two, nothing can be said: None.
    """
    if images < 2:
        return None
    gaps = candidate - baseline
    observed, resampled = gaps[:, 0], gaps[:, 1:]
    resampled = resampled[:, np.isfinite(resampled).all(axis=0)]
    seeds = len(observed)

    of_images = resampled.mean(axis=0).var(ddof=1)
    of_seeds = 0.0
    if seeds > 1:
        of_seeds = observed.var(ddof=1) / seeds
        interaction = (resampled - resampled.mean(axis=0)).var(axis=1, ddof=1).sum() / (seeds - 1)
        of_images = max(of_images - interaction / seeds, 0.0)
    of_images *= images / (images - 1)  # a bootstrap's variance is short by this factor

    variance = of_seeds + of_images
    weighted = of_seeds * stdtrit(max(seeds - 1, 1), QUANTILE) + of_images * stdtrit(images - 1, QUANTILE)
    margin = float(weighted / np.sqrt(variance)) if variance > 0 else 0.0
    mean = float(observed.mean())
    verdict: Verdict = "better" if mean > margin else "worse" if mean < -margin else "no clear difference"
    return Difference(mean, max(mean - margin, -1.0), min(mean + margin, 1.0), verdict, tuple(observed.tolist()))
