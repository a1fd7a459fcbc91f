"""The settings of the losses and the NMS, and their checks. Imports no torch."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, replace
from numbers import Integral

from ciou_plugin.errors import UserError
from ciou_plugin.ops.checks import check_choice, check_fraction, check_positive, is_number

# The kernels take each choice as a number.
IOU, GIOU, DIOU, CIOU = range(4)
NO_DECAY, OVERLAP_DECAY, DISTANCE_DECAY = range(3)
NO_MERGE = 2.0  # a merge_threshold that no pair passes
KINDS = {"iou": IOU, "giou": GIOU, "diou": DIOU, "ciou": CIOU}
CRITERIA = {"iou": IOU, "diou": DIOU, "ciou": CIOU}
DECAYS = {None: NO_DECAY, "overlap": OVERLAP_DECAY, "distance": DISTANCE_DECAY}


@dataclass(frozen=True, kw_only=True)
class NMSOptions:
    """The keywords of `cluster_nms`, checked. Numbers of any type are stored as Python's own."""

    iou_threshold: float = 0.5
    criterion: str = "ciou"
    beta: float = 1.0
    decay: str | None = None
    sigma: float = 0.2
    decay_beta: float = 0.6
    min_score: float = 0.001
    merge_threshold: float | None = None
    max_num: int | None = None

    def __post_init__(self) -> None:
        check_choice("criterion", self.criterion, CRITERIA)
        check_choice("decay", self.decay, DECAYS)
        numbers = {name: check_positive(name, getattr(self, name)) for name in ("beta", "sigma", "decay_beta")}
        numbers["iou_threshold"] = check_fraction("iou_threshold", self.iou_threshold)
        if not (is_number(self.min_score) and 0 <= self.min_score < math.inf):
            raise UserError(f"min_score is {self.min_score!r}, but must be a number of 0 or more.")
        numbers["min_score"] = float(self.min_score)
        if self.merge_threshold is not None:
            numbers["merge_threshold"] = check_fraction("merge_threshold", self.merge_threshold)
        if self.max_num is not None:
            if not (is_number(self.max_num) and isinstance(self.max_num, Integral) and self.max_num >= 0):
                raise UserError(f"max_num is {self.max_num!r}, but must be a count of boxes, or None for no limit.")
            numbers["max_num"] = int(self.max_num)
        vars(self).update(numbers)
        for name in ("sigma", "decay_beta", "min_score") if self.decay is None else ():
            if numbers[name] != getattr(NMSOptions, name):  # no error, so that decay alone can be switched off
                warnings.warn(f"{name} has no effect without decay: set decay, or drop {name}.", stacklevel=3)

    @property
    def weighs_scores(self) -> bool:
        """Whether scores are multiplied or used as weights, so that a negative one has no meaning."""
        return self.decay is not None or self.merge_threshold is not None

    def reaching(self, score_threshold: float | None) -> NMSOptions:
        """For a detector that reports scores below the default `min_score`, whose boxes a decay would drop."""
        if self.decay and score_threshold and score_threshold < self.min_score == NMSOptions.min_score:
            return replace(self, min_score=score_threshold)
        return self

    def numbers(self) -> tuple[float, int, float, int, float, float, float]:
        """For the kernels: iou_threshold, criterion, beta, decay, sigma, decay_beta and merge_threshold."""
        merge = NO_MERGE if self.merge_threshold is None else self.merge_threshold
        criterion, decay = CRITERIA[self.criterion], DECAYS[self.decay]
        return self.iou_threshold, criterion, self.beta, decay, self.sigma, self.decay_beta, merge


RECIPE_NMS = NMSOptions(decay="distance", merge_threshold=0.8)
"""What the recipes and `ciou adapt` use."""
