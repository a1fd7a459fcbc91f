"""Our NMS, on Detectron2's `Instances`."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from ciou_plugin.ops.nms import suppress
from ciou_plugin.ops.options import NMSOptions

_replaced = lru_cache(replace)  # remembered, as checking options takes as long as a small NMS


class ClusterNMS(nn.Module):
    """The NMS of `cluster_nms`, with the same keywords. It has no parameters, so checkpoints are unchanged.

    Without an `iou_threshold` it takes the detector's own NMS threshold.
    """

    def __init__(self, *, iou_threshold: float | None = None, **keywords: Any) -> None:
        super().__init__()
        self.has_threshold = iou_threshold is not None
        if self.has_threshold:
            keywords["iou_threshold"] = iou_threshold
        self.options = NMSOptions(**keywords)

    def options_at(self, threshold: float) -> NMSOptions:
        """Its options in a detector whose own NMS has that IoU threshold."""
        return self.options if self.has_threshold else _replaced(self.options, iou_threshold=threshold)

    def forward(
        self, candidates: Instances, threshold: float, limit: int, score_threshold: float | None = None
    ) -> tuple[Instances, Tensor]:
        """One image's detections, best first, and their indices among `candidates`.

        The other arguments are the detector's: its NMS threshold, its most detections (negative for any), and
        its score threshold, below which a decay takes no box that is returned.
        """
        options = self.options_at(threshold).for_detector(score_threshold, limit)
        labels = candidates.pred_classes
        boxes, scores, keep = suppress(candidates.pred_boxes.tensor, candidates.scores, labels, options)
        return Instances(candidates.image_size, pred_boxes=Boxes(boxes), scores=scores, pred_classes=labels[keep]), keep

    def extra_repr(self) -> str:
        return repr(self.options)


def nms_from_config(cfg: CfgNode) -> ClusterNMS | None:
    """What `MODEL.CIOU.NMS` describes. None stands for Detectron2's own NMS."""
    keywords = {key.lower(): value for key, value in cfg.MODEL.CIOU.NMS.items()}
    return ClusterNMS(**keywords) if keywords.pop("enabled") else None
