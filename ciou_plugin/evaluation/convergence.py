"""How soon training runs reach a given AP."""

import operator
import statistics
from collections.abc import Iterable, Mapping, Sequence

from ciou_plugin.evaluation.interval import squared_seed_margin

SHARES = (0.9, 0.95)  # of the baseline's final AP
Curve = Mapping[int, float]  # iteration -> AP, in order


class Arrival:
    """The iterations that one model needs. There is a mean only if every seed gets there."""

    def __init__(self, per_seed: Iterable[float | None], at_most: bool = False) -> None:
        self.per_seed = tuple(per_seed)
        reached = [each for each in self.per_seed if each is not None]
        self.mean = None if None in self.per_seed else statistics.mean(reached)
        self.interval = None
        if self.mean is not None and len(reached) > 1 and not at_most:
            margin = squared_seed_margin(statistics.variance(reached), len(reached), sequential=False) ** 0.5
            self.interval = self.mean - margin, self.mean + margin
        self.at_most = at_most  # a seed was there by its first validation, so that the figures are upper bounds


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


def arrival(curves: Sequence[Curve], target: float) -> Arrival:
    at_most = any(curve and curve[min(curve)] >= target for curve in curves)
    return Arrival([first_reached(curve, target) for curve in curves], at_most)


def delay(baseline: Arrival, candidate: Arrival) -> Arrival | None:
    """The candidate's iterations minus the baseline's, seed by seed. None where either is unknown or only a bound."""
    if any(each.at_most or each.mean is None for each in (baseline, candidate)):
        return None
    return Arrival(map(operator.sub, candidate.per_seed, baseline.per_seed))
