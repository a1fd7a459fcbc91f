"""How soon training runs reach a given AP."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ciou_plugin.evaluation.interval import mean_interval

SHARES = (0.9, 0.95)  # of the baseline's final AP
Curve = Mapping[int, float]  # iteration -> AP, in order


@dataclass(frozen=True)
class Arrival:
    """The iterations that one model needs. There is a mean only if every seed gets there."""

    per_seed: tuple[float | None, ...]
    mean: float | None
    interval: tuple[float, float] | None
    at_most: bool  # a seed was there by its first validation, so that the figures are upper bounds


def first_reached(curve: Curve, target: float) -> float | None:
    """On the straight line between two validations. Nothing is known of the time before the first."""
    before = None
    for iteration, value in curve.items():
        if value >= target:
            if before is None:
                return float(iteration)
            return before + (iteration - before) * (target - curve[before]) / (value - curve[before])
        before = iteration
    return None


def _summary(per_seed: Sequence[float | None], at_most: bool) -> Arrival:
    reached = [each for each in per_seed if each is not None]
    if len(reached) < len(per_seed):
        return Arrival(tuple(per_seed), None, None, at_most)
    return Arrival(tuple(per_seed), statistics.mean(reached), None if at_most else mean_interval(reached), at_most)


def arrival(curves: Sequence[Curve], target: float) -> Arrival:
    at_most = any(curve and curve[min(curve)] >= target for curve in curves)
    return _summary([first_reached(curve, target) for curve in curves], at_most)


def delay(baseline: Arrival, candidate: Arrival) -> Arrival | None:
    """The candidate's iterations minus the baseline's, seed by seed. None where either is only a bound."""
    if baseline.at_most or candidate.at_most:
        return None
    pairs = zip(baseline.per_seed, candidate.per_seed, strict=True)
    return _summary([None if before is None or after is None else after - before for before, after in pairs], False)
