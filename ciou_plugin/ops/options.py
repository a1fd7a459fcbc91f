"""The settings of the NMS."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class NMSOptions:
    """The keywords of `cluster_nms`."""

    iou_threshold: float = 0.5
    criterion: str = "ciou"
    beta: float = 1.0
    decay: str | None = None
    sigma: float = 0.2
    decay_beta: float = 0.6
    min_score: float = 0.001
    merge_threshold: float | None = None
    max_num: int | None = None


RECIPE_NMS = NMSOptions(decay="distance", merge_threshold=0.8)
"""What the recipes and `ciou adapt` use."""
