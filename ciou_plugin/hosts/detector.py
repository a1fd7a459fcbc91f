"""What a host reports of a config's detector: its box losses, its NMS, its score threshold and its cap."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ciou_plugin.errors import UserError
from ciou_plugin.ops.options import NMSOptions


@dataclass(frozen=True)
class Loss:
    """One of our kinds, or else a loss of the host's under its name there. Either host's GIoU is "giou"."""

    name: str
    ours: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)  # of ours: those that differ from the defaults


class Weight(NamedTuple):
    """A published weight for an IoU loss, for where it replaces a loss on another scale."""

    value: float
    source: str
    caveat: str = ""


RCNN_CAVEAT = (
    "CIoU has no published gain over an R-CNN's L1 loss in either host, and GIoU has 0.2 AP in MMDetection's zoo: "
    "compare them on your data, or keep L1 with `nms_only`."
)


@dataclass(frozen=True)
class HeadLoss:
    """One box loss of the model. Keys are those that options name."""

    key: str
    loss: Loss | None  # None where the head has a loss that no config names
    weight: float
    published: Weight | None = None  # set where the present loss is no IoU loss, and so has another scale
    rpn: bool = False  # it belongs to the first stage of a two-stage detector
    scaled_with: str | None = None  # the key of the same head's first loss, to which this one keeps its ratio


@dataclass(frozen=True)
class HeadNms:
    """One NMS that the model really runs on its detections."""

    key: str
    ours: NMSOptions | None  # None where the host's runs
    stock: str  # the host's method: "nms", "soft_nms", "fast_nms", ... also where ours has taken its place
    stock_threshold: float | None  # its IoU threshold, which a Gaussian Soft-NMS lacks
    max_num: int | None = None  # a cap among the settings of the NMS that runs
    min_score: float | None = None  # its cut on the final score
    class_agnostic: bool = False
    no_decay: str = ""  # why scores must not decay here
    no_merge: str = ""

    @property
    def plain_threshold(self) -> float:
        """The IoU threshold for a plain NMS in its place."""
        return self.stock_threshold or NMSOptions.iou_threshold


class Limit(NamedTuple):
    """A setting that bounds the number of boxes."""

    key: str
    value: int
    counts: str  # "detections", an RPN's "proposals", or the "candidates" that enter an NMS


def unread(key: str, reader: str, fix: str) -> str:
    """The problem of a setting of ours that the model would not read."""
    return f"{key} is set, but {reader} would ignore it: {fix}."


def cuts_of(nms: Mapping[str, Any], score_threshold: float | None) -> list[float]:
    """The scores at which these keywords of our NMS cut on purpose: one for each class, one for all, or none."""
    shared = nms.get("min_score") or 0
    of_classes = [max(cut, shared) for cut in nms.get("class_min_scores") or ()]
    return of_classes or [shared] * (shared > (score_threshold or 0))


@dataclass(frozen=True)
class DetectorSettings:
    losses: tuple[HeadLoss, ...] = ()
    nms: tuple[HeadNms, ...] = ()  # the final NMS first, then that of test-time augmentation
    no_loss: str = ""  # why it takes no other loss, worded to follow "as"
    no_nms: str = ""
    score_threshold: float | None = None  # that a box needs to enter the final NMS
    score_threshold_key: str | None = None
    cap_key: str | None = None  # the limit that cuts the final list, if the model has one
    limits: tuple[Limit, ...] = ()
    problems: tuple[str, ...] = ()  # a sentence for each setting of ours that would go wrong in silence

    @property
    def final(self) -> HeadNms | None:
        return self.nms[0] if self.nms else None

    @property
    def cap(self) -> int | None:
        """The most detections for one image."""
        caps = [limit.value for limit in self.limits if limit.key == self.cap_key]
        caps += [head.max_num for head in self.nms[:1] if head.max_num is not None]
        return min(caps, default=None)

    @property
    def min_score(self) -> float | None:
        """The final NMS's own cut on the final score, where the config sets one."""
        return self.final.min_score if self.final else None

    @property
    def cuts(self) -> list[float]:
        """Where the config cuts its detections on purpose, as one from `tune-nms --metric f1` does."""
        ours = self.final and self.final.ours
        return cuts_of(ours.keywords() if ours else {"min_score": self.min_score}, self.score_threshold)

    def check(self) -> None:
        if self.problems:
            raise UserError(self.problems[0])
