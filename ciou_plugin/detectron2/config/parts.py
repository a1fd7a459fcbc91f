"""The parts of a config's model that have a box loss: reading and changing them, without building them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ciou_plugin.detectron2.loss import take_loss
from ciou_plugin.hosts.detector import RCNN_CAVEAT, DetectorSettings, HeadLoss, HeadNms, Limit, Loss, Weight
from ciou_plugin.hosts.swap import BASELINE_LOSS
from ciou_plugin.ops.loss_table import KINDS, LOSSES, SETTINGS, in_brackets
from ciou_plugin.ops.options import NMSOptions
from ciou_plugin.ops.registry import unknown_loss

Role = Literal["rpn", "roi", "dense"]
PUBLISHED_WEIGHTS = {
    "rpn": Weight(2.0, "Detectron2's mask_rcnn_R_50_FPN_1x_giou", RCNN_CAVEAT),
    "roi": Weight(10.0, "Detectron2's mask_rcnn_R_50_FPN_1x_giou", RCNN_CAVEAT),
    "dense": Weight(1.0, "torchvision's retinanet_resnet50_fpn_v2"),
}
# Those that choose a head's class, loss and NMS.
OWN_ARGUMENTS = ("_target_", "box_reg_loss_type", "box_reg_loss_weight", "loss_weight", *SETTINGS, "nms")
LIMITS = {  # the cap comes first. The RPN's are pairs, for training and for testing
    "rpn": {"pre_nms_topk.1": "candidates", "post_nms_topk.1": "proposals"},
    "roi": {"test_topk_per_image": "detections"},
    "dense": {"max_detections_per_image": "detections", "test_topk_candidates": "candidates"},
}


class Head(ABC):
    """The RPN, the ROI heads, or a one-stage detector. Its settings go by the names of its class's arguments."""

    config: Any
    role: Role
    component: Any  # its class
    ours: Any  # the class of ours that it is, derives from or can give way to; None if there is none
    defaults: Mapping[str, Any] = {}  # of the arguments that the config may leave out
    loss_key: str
    loss_settings: Mapping[str, Any]  # those of our losses that differ from the defaults
    nms: NMSOptions | None  # ours, as it runs

    @abstractmethod
    def key(self, name: str) -> str:
        """Where the config holds that argument."""

    @abstractmethod
    def set_nms(self, options: NMSOptions | None) -> None: ...

    def get(self, name: str) -> Any:
        return self.config.get(self.key(name), self.defaults.get(name))

    def set(self, name: str, value: Any) -> None:
        if value != self.get(name):
            self.config.set(self.key(name), value)

    @property
    def is_ours(self) -> bool:
        return self.ours is not None and issubclass(self.component, self.ours)

    @property
    def loss(self) -> str:
        return self.get("box_reg_loss_type")

    def swap(self, change: HeadLoss | None, nms: HeadNms | None) -> None:
        loss = change and change.loss
        if loss and not loss.ours and loss.name != BASELINE_LOSS:
            raise unknown_loss(loss.name, LOSSES)
        if (change or nms) and not self.is_ours:  # ours comes in, and computes what the stock class did
            self.set("_target_", self.ours)
            if self.loss == "ciou":
                self._set_loss("ciou", LOSSES["ciou-ungated"].settings)  # which is Detectron2's own CIoU
            if self.role != "rpn":
                self.set_nms(None)
        if loss and loss.name in KINDS:
            self._set_loss(loss.name, loss.settings)
        elif loss:  # the keys that all losses share are for ours alone
            self._set_loss(in_brackets(loss.name, loss.settings), {})
        if change:
            self.set("box_reg_loss_weight", change.weight)
        if nms:
            self.set_nms(nms.ours)

    def _set_loss(self, name: str, settings: Mapping[str, Any]) -> None:
        """Settings that are not given go back to their defaults."""
        self.set("box_reg_loss_type", name)
        for setting, default in SETTINGS.items():
            if setting in (*settings, *self.loss_settings, *KINDS.get(name, ())):
                self.set(setting, type(default)(settings.get(setting, default)))


def derives(component: Any, *bases: type) -> bool:
    return isinstance(component, type) and issubclass(component, bases)


def find_ours(component: Any, pairs: Mapping[type, type]) -> type | None:
    """Of stock classes and ours, the one of ours that `component` derives from, or whose stock class it is."""
    return next((ours for stock, ours in pairs.items() if component is stock or derives(component, ours)), None)


def report(heads: Sequence[Head]) -> DetectorSettings:
    if not heads or heads[-1].ours is None:
        reason = "its model has no box head of a known class"
        if heads:
            name = heads[-1].component.__name__
            reason = f"{name} is neither a stock class for axis-aligned boxes nor derived from ours"
        return DetectorSettings(no_loss=reason, no_nms=reason)
    last = heads[-1]
    losses = tuple(_loss(head, rpn=head.role == "rpn" and last.role != "rpn") for head in heads if head.ours)
    if last.role == "rpn":
        return DetectorSettings(losses, no_nms="this model has only the RPN's, whose scores are logits")
    ours, threshold = last.nms or NMSOptions(), last.get("test_nms_thresh")
    nms = HeadNms(last.key("nms"), last.nms, "nms", threshold, ours.max_num, ours.min_score, ours.class_agnostic)
    limits = [
        Limit(head.key(name), head.get(name), counts)
        for head in heads
        if head is last or head.role == "rpn"
        for name, counts in LIMITS[head.role].items()
        if (head.get(name) or 0) > 0
    ]
    return DetectorSettings(
        losses=losses,
        nms=(nms,),
        score_threshold=last.get("test_score_thresh"),
        score_threshold_key=last.key("test_score_thresh"),
        cap_key=last.key(next(iter(LIMITS[last.role]))),
        limits=tuple(limits),
    )


def _loss(head: Head, rpn: bool) -> HeadLoss:
    ours = take_loss(head.loss, dict(head.loss_settings)) if head.is_ours else None  # refuses a wrong name or setting
    loss = Loss(ours.kind, True, ours.changed) if ours else Loss(head.loss)
    published = PUBLISHED_WEIGHTS[head.role] if head.loss == "smooth_l1" else None
    return HeadLoss(head.loss_key, loss, head.get("box_reg_loss_weight"), published, rpn)
