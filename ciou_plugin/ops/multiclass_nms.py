"""From a detector's raw outputs for a batch of images to each image's detections."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ciou_plugin.errors import UserError
from ciou_plugin.ops.checks import check_choice, check_fraction
from ciou_plugin.ops.inputs import as_tensor, check_tensor, working_dtype
from ciou_plugin.ops.nms import check_options, checks_only, is_recorded, suppress, takes_options


class MulticlassResult(NamedTuple):
    """One image's detections, best first. `boxes` are x1, y1, x2, y2, and `keep` indexes the image's N rows."""

    boxes: Any
    scores: Any
    labels: Any
    keep: Any


@takes_options
def multiclass_cluster_nms(
    boxes: Tensor | np.ndarray,
    scores: Tensor | np.ndarray,
    *,
    score_threshold: float = 0.05,
    max_num: int | None = 100,
    box_format: str = "xyxy",
    multi_label: bool = True,
    **options: Any,
) -> list[MulticlassResult]:
    """Threshold the class scores, run `cluster_nms` and cap the result, for each image of a batch.

    Args:
        boxes: (B, N, 4). With a NumPy array here, the results are arrays too.
        scores: (B, N, C) probabilities, with no column for the background.
        score_threshold: Only scores above this enter the NMS. Unless `min_score` is set, only they come out.
        max_num: The most detections for an image, or None for no limit.
        box_format: "xyxy" for corners, or "cxcywh" for centre and size.
        multi_label: Whether a box may stand for each class that passes the threshold, or only for its best one.
        **options: Those of `cluster_nms`, with the same defaults.

    Example:
        >>> [found] = multiclass_cluster_nms(boxes[None], class_scores[None], **RECIPE_OPTIONS)
    """
    score_threshold = check_fraction("score_threshold", score_threshold)
    check_choice("box_format", box_format, ("xyxy", "cxcywh"))
    checked = check_options({**options, "max_num": max_num}).for_detector(score_threshold)
    batch_boxes, batch_scores = as_tensor(boxes), as_tensor(scores)
    with checks_only():
        _check_batch(batch_boxes, batch_scores)

    results = []
    for image_boxes, image_scores in zip(batch_boxes.detach().unbind(), batch_scores.detach().unbind(), strict=True):
        rows, labels, passing = _above(image_scores, score_threshold, multi_label)
        candidates = image_boxes[rows]
        if box_format == "cxcywh":
            centre, size = candidates.to(working_dtype(candidates, candidates)).split(2, 1)
            candidates = torch.cat([centre - 0.5 * size, centre + 0.5 * size], 1)
        kept, final, keep = suppress(candidates, passing, labels, checked)
        if not is_recorded() and any(best > 1.01 for best in final[:1].tolist()):
            raise UserError(
                f"scores has values up to {final[0]:g}, but must be probabilities: apply the sigmoid first."
            )
        found = kept, final, labels[keep], rows[keep]
        results.append(MulticlassResult(*(map(Tensor.numpy, found) if isinstance(boxes, np.ndarray) else found)))
    return results


def _above(scores: Tensor, threshold: float, multi_label: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, classes and values of the (N, C) scores that pass. Few rows have any, so those are found first."""
    if scores.dtype is torch.float32 and not is_recorded():
        best = scores.view(torch.int32).amax(1).view(torch.float32)  # twice as fast, and positive floats sort as bits
    else:
        best = scores.amax(1)
    rows = (~(best <= threshold)).nonzero()[:, 0]  # a NaN must not hide its row's other classes
    scores = scores.index_select(0, rows)
    if not multi_label:
        best, labels = scores.max(1)
        return rows, labels, best
    among, labels = (scores > threshold).nonzero().unbind(1)
    return rows[among], labels, scores.flatten()[among * scores.shape[1] + labels]


def _check_batch(boxes: Tensor, scores: Tensor) -> None:
    check_tensor("boxes", boxes)
    check_tensor("scores", scores, boxes)
    if boxes.ndim != 3 or boxes.shape[2] != 4:
        raise UserError(
            f"boxes has shape {tuple(boxes.shape)}, but must be (B, N, 4): for one image, pass boxes[None]."
        )
    if scores.ndim != 3 or scores.shape[:2] != boxes.shape[:2] or scores.shape[2] == 0:
        raise UserError(
            f"scores has shape {tuple(scores.shape)}, but must be ({boxes.shape[0]}, {boxes.shape[1]}, C): "
            "a score for each box and class."
        )
