"""Non-maximum suppression that knows centre distance and aspect ratio, with score decay and box merging."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ciou_plugin.errors import UserError
from ciou_plugin.ops.inputs import check_box_list, check_tensor, working_dtype
from ciou_plugin.ops.options import NMSOptions
from ciou_plugin.ops.plain import nms as plain


class NMSResult(NamedTuple):
    """Rows in order of falling final score. `keep` indexes the input."""

    boxes: Tensor
    scores: Tensor
    keep: Tensor


def cluster_nms(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None = None,
    *,
    iou_threshold: float = 0.5,
    criterion: str = "ciou",
    beta: float = 1.0,
    decay: str | None = None,
    sigma: float = 0.2,
    decay_beta: float = 0.6,
    min_score: float = 0.001,
    merge_threshold: float | None = None,
    max_num: int | None = None,
) -> NMSResult:
    """Cluster-NMS and its variants (arXiv 2005.03572)."""
    options = NMSOptions(
        iou_threshold=iou_threshold,
        criterion=criterion,
        beta=beta,
        decay=decay,
        sigma=sigma,
        decay_beta=decay_beta,
        min_score=min_score,
        merge_threshold=merge_threshold,
        max_num=max_num,
    )
    return suppress(boxes, scores, labels, options)


def suppress(boxes: Tensor, scores: Tensor, labels: Tensor | None, options: NMSOptions) -> NMSResult:
    """`cluster_nms` with options that are already checked."""
    check_box_list("boxes", boxes)
    check_tensor("scores", scores, boxes)
    dtype = working_dtype(boxes, scores)
    found = plain.nms(boxes.detach().to(dtype), scores.detach().to(dtype), labels, options)
    if found is None:
        raise UserError("scores has negative values, which decay and merging cannot weigh: pass probabilities.")
    return NMSResult(found[0].to(boxes.dtype), found[1].to(scores.dtype), found[2].to(torch.int64))
