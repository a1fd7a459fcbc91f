"""The three heads of the CIoU papers that a config cannot change: SSD and YOLOv3 take no loss, and YOLACT no NMS.

They add no parameters, so the stock heads' checkpoints load unchanged.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from mmdet.models import SSDHead, YOLACTHead, YOLOV3Head, multiclass_nms
from mmdet.registry import MODELS
from mmdet.structures.bbox import get_box_tensor
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor

from ciou_plugin.errors import UserError

MAX_LOG_SIZE = 10.0  # YOLO's coder has no limit of its own, and exp() of a wild prediction overflows


@MODELS.register_module()
class CompleteIoUSSDHead(SSDHead):
    """`SSDHead` with any registered `loss_bbox` in place of its smooth L1, on decoded boxes unless the flag is off."""

    def __init__(
        self, *args: Any, loss_bbox: dict | None = None, reg_decoded_bbox: bool | None = None, **kwargs: Any
    ) -> None:
        decoded = loss_bbox is not None if reg_decoded_bbox is None else reg_decoded_bbox
        super().__init__(*args, reg_decoded_bbox=decoded, **kwargs)
        self.loss_bbox = None if loss_bbox is None else MODELS.build(loss_bbox)
        if not hasattr(self, "loss_cls"):  # MMDetection 3.3.0 reads this to predict, and its SSDHead lacks it
            self.loss_cls = None

    def loss_by_feat_single(
        self,
        cls_score: Tensor,
        bbox_pred: Tensor,
        anchor: Tensor,
        labels: Tensor,
        label_weights: Tensor,
        bbox_targets: Tensor,
        bbox_weights: Tensor,
        avg_factor: int,
    ) -> tuple[Tensor, Tensor]:
        positive = bbox_weights.any(-1).nonzero().squeeze(1)
        pred, anchor, targets, weights = (rows[positive] for rows in (bbox_pred, anchor, bbox_targets, bbox_weights))
        loss_cls, smooth_l1 = super().loss_by_feat_single(
            cls_score, pred, anchor, labels, label_weights, targets, weights, avg_factor
        )
        if self.loss_bbox is None:
            return loss_cls, smooth_l1
        if self.reg_decoded_bbox:
            pred = get_box_tensor(self.bbox_coder.decode(anchor, pred))
        return loss_cls, self.loss_bbox(pred, targets, weights, avg_factor=avg_factor)


@MODELS.register_module()
class CompleteIoUYOLOV3Head(YOLOV3Head):
    """`YOLOV3Head` with any registered `loss_bbox` on decoded boxes. `loss_xy` and `loss_wh` count only if given."""

    def __init__(
        self, *args: Any, loss_bbox: dict, loss_xy: dict | None = None, loss_wh: dict | None = None, **kwargs: Any
    ) -> None:
        encoded = {name: loss for name, loss in (("loss_xy", loss_xy), ("loss_wh", loss_wh)) if loss is not None}
        super().__init__(*args, **encoded, **kwargs)
        self.loss_bbox = MODELS.build(loss_bbox)
        self._unwanted = {"loss_xy", "loss_wh"} - encoded.keys()

    def get_targets(self, anchor_list: list[list[Tensor]], *args: Any, **kwargs: Any) -> tuple[list, list]:
        """The stock `loss_by_feat` calls this. The box loss needs the same anchors and targets, so they are kept."""
        target_maps, negative_maps = super().get_targets(anchor_list, *args, **kwargs)
        self._assigned = target_maps, anchor_list[0]
        return target_maps, negative_maps

    def loss_by_feat(self, pred_maps: Sequence[Tensor], *args: Any, **kwargs: Any) -> dict[str, list[Tensor]]:
        losses = super().loss_by_feat(pred_maps, *args, **kwargs)
        losses["loss_bbox"] = list(map(self._box_loss, pred_maps, *self._assigned, self.featmap_strides))
        del self._assigned
        return {name: levels for name, levels in losses.items() if name not in self._unwanted}

    def _box_loss(self, pred_map: Tensor, target_map: Tensor, anchors: Tensor, stride: int) -> Tensor:
        image, anchor = target_map[..., 4].nonzero(as_tuple=True)
        raw = pred_map.permute(0, 2, 3, 1).reshape(target_map.shape)[image, anchor, :4].float()
        encoded = torch.cat((raw[:, :2].sigmoid(), raw[:, 2:].clamp(max=MAX_LOG_SIZE)), 1)
        pred, target = (
            get_box_tensor(self.bbox_coder.decode(anchors[anchor], rows, stride))
            for rows in (encoded, target_map[image, anchor, :4])
        )
        # This head's other losses take their mean over all anchors, not over the positive ones.
        is_mean = getattr(self.loss_bbox, "reduction", None) == "mean"
        return self.loss_bbox(pred, target, avg_factor=target_map[..., 4].numel() if is_mean else None)


@MODELS.register_module()
class CompleteIoUYOLACTHead(YOLACTHead):
    """`YOLACTHead` that runs `test_cfg.nms`, where there is one, in place of Fast NMS and its `iou_thr`."""

    def _bbox_post_process(self, *, cfg: ConfigDict, **image: Any) -> InstanceData:
        if cfg.get("nms") is None:
            return super()._bbox_post_process(cfg=cfg, **image)
        boxes, class_scores = image["multi_bboxes"], image["multi_scores"]
        if image.get("rescale"):
            boxes = boxes / boxes.new_tensor(image["img_meta"]["scale_factor"]).repeat(2)
        best, rows = class_scores[:, : self.num_classes].topk(min(cfg.top_k, len(class_scores)), dim=0)
        scores = best.new_zeros(len(class_scores), self.num_classes + 1).scatter_(0, rows, best)  # last: background
        found, labels, pairs = multiclass_nms(boxes, scores, cfg.score_thr, cfg.nms, cfg.max_per_img, return_inds=True)
        coeffs = image["multi_coeffs"][pairs // self.num_classes]
        return InstanceData(bboxes=found[:, :4], scores=found[:, 4], labels=labels, coeffs=coeffs)


EXTENSIONS = {SSDHead: CompleteIoUSSDHead, YOLOV3Head: CompleteIoUYOLOV3Head, YOLACTHead: CompleteIoUYOLACTHead}


@cache
def extended(head: type) -> type:
    """The class that has both `head`'s behaviour and that of our subclass of the same stock head."""
    for stock, ours in EXTENSIONS.items():
        if issubclass(head, ours):
            return head
        if issubclass(head, stock):
            return ours if head is stock else type(f"CompleteIoU{head.__name__}", (ours, head), {})
    raise UserError(f"{head.__name__} is no subclass of SSDHead, YOLOV3Head or YOLACTHead: name it as `type` itself.")


@MODELS.register_module()
def CompleteIoUHead(head: str, **settings: Any) -> torch.nn.Module:
    """Builds `head`, a registered subclass of one of the three stock heads, with the same addition."""
    if (found := MODELS.get(head)) is None:
        raise UserError(f"No head is registered as {head!r}: add its module to custom_imports.")
    return extended(found)(**settings)
