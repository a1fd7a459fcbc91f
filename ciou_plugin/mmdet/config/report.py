"""Reading an MMDetection config's losses, NMS, threshold and cap, without building its model."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from mmdet.models import losses as stock
from mmdet.models.dense_heads import SSDHead, YOLACTHead, YOLOV3Head
from mmengine import Config

from ciou_plugin.hosts.detector import DetectorSettings, HeadLoss, HeadNms, Limit, Loss, unread
from ciou_plugin.hosts.keys import sections, value_at
from ciou_plugin.hosts.swap import BASELINE_LOSS
from ciou_plugin.mmdet.config.parts import DetectorParts, Part, is_stock, lookup
from ciou_plugin.mmdet.config.reading import base_files
from ciou_plugin.mmdet.families import IGNORING_NMS, OTHER_DENSE
from ciou_plugin.mmdet.heads import CompleteIoUYOLACTHead
from ciou_plugin.mmdet.loss import CompleteIoULoss
from ciou_plugin.mmdet.nms import PLUMBING, is_ours, options_of

COORDINATE_LOSSES = (stock.L1Loss, stock.SmoothL1Loss, stock.BalancedL1Loss, stock.MSELoss, stock.GHMR)
IOU_LOSSES = (CompleteIoULoss, *(loss for name, loss in vars(stock).items() if name.endswith("IoULoss")))
WITHOUT_LOSS_BBOX = (SSDHead, YOLOV3Head)


def report(cfg: Config) -> DetectorSettings:
    parts = DetectorParts(cfg)
    no_loss = parts.obstacle("no_loss") or next(filter(None, map(_no_loss, parts.heads)), "")
    final = parts.test_cfg
    is_capped = parts.heads and parts.head.family.capped and (final.settings.get("max_per_img") or 0) > 0
    return DetectorSettings(
        losses=() if no_loss else tuple(_losses(parts)),
        nms=tuple(_nms(parts, holder) for holder in parts.nms_holders),
        no_loss=no_loss,
        no_nms=parts.no_nms,
        score_threshold=final.settings.get("score_thr"),
        score_threshold_key=None if parts.no_nms else f"{final.path}.score_thr",
        cap_key=f"{final.path}.max_per_img" if is_capped else None,
        limits=tuple(_limits(parts)),
        problems=tuple(_problems(parts)) if parts.heads else (),
    )


def names_ours(model: Any) -> bool:
    types = (str(part.get("type")) for _, part in sections(model))
    return any("ClusterNMS" in name or "CompleteIoULoss" in name for name in types)


def _no_loss(head: Part) -> str:
    if head.get("with_reg") is False:
        return f"{head.name} regresses no boxes"
    if issubclass(head.cls, WITHOUT_LOSS_BBOX):
        if not is_stock(head.cls.loss_by_feat):
            return f"{head.name} has a loss_by_feat of its own, with no place for a box loss"
    elif missing := [name for name in head.family.losses if not head.get(name)]:
        return f"{head.name} has no {missing[0]}"
    elif head.family is OTHER_DENSE and not head.losses[0].is_a(*IOU_LOSSES):
        return f"{head.name} is of no known family, and may give its loss offsets, or boxes in another form"
    return ""


def needs_decoding(head: Part) -> bool:
    """Whether its loss is given encoded deltas."""
    flag = head.get("reg_decoded_bbox")
    if flag is None and issubclass(head.cls, SSDHead):  # our SSD head decodes for any loss that it is given
        flag = head.get("loss_bbox")
    return head.family.needs_flag and not flag


def _losses(parts: DetectorParts) -> Iterator[HeadLoss]:
    rpn = [head for head in parts.rpn if not head.family.no_loss and head.get("loss_bbox")]
    for head in rpn + parts.heads:
        for part in head.losses:
            other_scale = needs_decoding(head) or not part.settings or part.is_a(*COORDINATE_LOSSES)
            weight, published = part.settings.get("loss_weight", 1.0), head.family.weight if other_scale else None
            yield HeadLoss(part.path, _loss(part), weight, published, head in rpn, head.losses[0].path)


def _loss(part: Part) -> Loss | None:
    if not part.settings:
        return None
    name = part.settings["type"]
    if (found := lookup(name, scope=part.scope)) is CompleteIoULoss:  # a subclass is another loss
        ours = CompleteIoULoss(**{key: value for key, value in part.settings.items() if key not in PLUMBING})
        return Loss(ours.kind, True, ours.changed)
    return Loss(BASELINE_LOSS if found is stock.GIoULoss else getattr(name, "__name__", name))


def _nms(parts: DetectorParts, holder: Part) -> HeadNms:
    present, own, head = holder.settings.get("nms") or {}, stock_nms(parts.cfg, holder), parts.head
    thresholds = own or holder.settings  # YOLACT has `iou_thr` in test_cfg itself
    # mmcv's plain NMS calls its cut `score_threshold`. There and in Soft-NMS, it acts only above the head's threshold.
    cut = present.get("min_score", present.get("score_threshold"))
    return HeadNms(
        key=f"{holder.path}.nms",
        ours=options_of(present) if is_ours(present) and not _runs_fast_nms(head) else None,
        stock=own.get("type", "nms") if own else "fast_nms",
        stock_threshold=thresholds.get("iou_threshold", thresholds.get("iou_thr")),
        max_num=None if present.get("max_num") == -1 else present.get("max_num"),
        min_score=cut if is_ours(present) or (cut or 0) > (holder.settings.get("score_thr") or 0) else None,
        no_decay=parts.obstacle("no_decay") if holder is parts.test_cfg else "each view's scores have decayed already",
        no_merge=f"{head.name} already moves its boxes by score voting" if head.get("score_voting") else "",
        class_agnostic=bool(present.get("class_agnostic")),
    )


def _runs_fast_nms(head: Part) -> bool:
    """Whether it is a stock YOLACT, which never looks at `nms`."""
    return issubclass(head.cls, YOLACTHead) and not issubclass(head.cls, CompleteIoUYOLACTHead)


def stock_nms(cfg: Config, holder: Part) -> dict[str, Any] | None:
    """The host's NMS: the holder's own, the one noted beside ours, a base config's, or plain NMS at our threshold."""
    settings = holder.settings
    if not is_ours(nms := settings.get("nms")):
        # mmcv looks a name up among its own functions, so a function must not be written out as a dotted path.
        return {**nms, "type": nms["type"].__name__} if nms and callable(nms.get("type")) else nms
    if "stock_nms" in settings:
        return settings["stock_nms"]
    for path in base_files(cfg.filename) if cfg.filename and Path(cfg.filename).is_file() else ():
        base = Config.fromfile(path, import_custom_modules=False)
        if inherited := value_at(base, holder.path):
            return stock_nms(base, Part(holder.path, inherited))
    return {"type": "nms", "iou_threshold": options_of(nms).iou_threshold}


def _limits(parts: DetectorParts) -> Iterator[Limit]:
    rpn = parts.detector.children("test_cfg.rpn") if parts.rpn else []
    for part in (parts.nms_holders or [parts.test_cfg]) + rpn:
        kept = "proposals" if part in rpn else "detections"
        for name, counts in {"max_per_img": kept, "top_k": kept, "nms_pre": "candidates"}.items():
            if (part.settings.get(name) or 0) > 0:
                yield Limit(f"{part.path}.{name}", part.settings[name], counts)


def _problems(parts: DetectorParts) -> Iterator[str]:
    """Each `nms` of ours that no head reads, and each loss of ours with another reduction than its head needs."""
    head, final = parts.head, parts.test_cfg.path
    # Building a detector copies its train_cfg and test_cfg into the head's dict, and a checkpoint's config keeps those.
    owners = [part for part in parts.owners + parts.heads if part is parts.detector or "train_cfg" not in part.settings]
    for owner, name in product(owners, ("test_cfg.nms", "test_cfg.rcnn.nms")):
        if not is_ours(value_at(owner.settings, name)):
            continue
        key = f"{owner.path}.{name}"
        if head.family.no_nms in IGNORING_NMS:
            yield unread(key, f"{head.name}, which {head.family.no_nms},", "remove it")
        elif final and key != f"{final}.nms":
            yield unread(key, parts.detector.name, f"move it to {final}.nms")
        elif _runs_fast_nms(head):
            fix = f"set {head.path}.type to 'CompleteIoUYOLACTHead', or let `ciou adapt` write the config"
            yield unread(key, head.name, fix)
    for loss in head.losses:
        if head.reduction and loss.is_a(CompleteIoULoss) and loss.get("reduction") != head.reduction:
            weight = "" if "loss_weight" in loss.settings else f", loss_weight={head.family.weight.value}"
            yield (
                f"{head.name} averages its box loss itself, so {loss.path} would be far too small: "
                f"add reduction={head.reduction!r}{weight} to it."
            )
