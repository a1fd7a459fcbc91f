"""Reading an MMDetection config's losses, NMS, threshold and cap, without building its model."""

from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from mmdet.models import losses as stock
from mmdet.models.dense_heads import SSDHead, YOLACTHead, YOLOV3Head
from mmengine import Config

from ciou_plugin.hosts.detector import (
    CANDIDATES,
    DETECTIONS,
    PROPOSALS,
    DetectorSettings,
    HeadLoss,
    HeadNms,
    Limit,
    Loss,
    unread,
)
from ciou_plugin.hosts.keys import sections, value_at
from ciou_plugin.hosts.swap import BASELINE_LOSS
from ciou_plugin.mmdet.config.parts import DetectorParts, Part, lookup, parts_of
from ciou_plugin.mmdet.families import OTHER_DENSE
from ciou_plugin.mmdet.heads import CompleteIoUYOLACTHead, CompleteIoUYOLOV3Head
from ciou_plugin.mmdet.loss import CompleteIoULoss
from ciou_plugin.mmdet.nms import PLUMBING, from_config, is_ours

COORDINATE_LOSSES = (stock.L1Loss, stock.SmoothL1Loss, stock.BalancedL1Loss, stock.MSELoss, stock.GHMR)
IOU_LOSSES = (CompleteIoULoss, *(loss for name, loss in vars(stock).items() if name.endswith("IoULoss")))
WITHOUT_LOSS_BBOX = (SSDHead, YOLOV3Head)


def report(cfg: Config) -> DetectorSettings:
    parts = parts_of(cfg)
    no_loss = parts.obstacle("no_loss") or next(filter(None, map(_no_loss, parts.heads)), "")
    rpn = [head for head in parts.rpn if not head.family.no_loss and head.get("loss_bbox")]
    losses = [loss for head in (*rpn, *parts.heads) for loss in _losses(head, rpn=head in rpn)] if not no_loss else []
    final, holders = parts.test_cfg, nms_holders(cfg, parts)
    is_capped = final and parts.heads and parts.heads[-1].family.capped and (final.settings.get("max_per_img") or 0) > 0
    return DetectorSettings(
        losses=tuple(losses),
        nms=tuple(_nms(cfg, parts, holder) for holder in holders),
        no_loss=no_loss,
        no_nms=_no_nms(parts),
        score_threshold=final.settings.get("score_thr") if final else None,
        score_threshold_key=f"{final.path}.score_thr" if final and holders else None,
        cap_key=f"{final.path}.max_per_img" if final and is_capped else None,
        limits=tuple(_limits(parts, holders)),
        problems=(*_unread(parts), *_reduced_twice(parts)),
    )


def names_ours(model: Any) -> bool:
    types = (str(part.get("type")) for _, part in sections(model))
    return any("ClusterNMS" in name or "CompleteIoULoss" in name for name in types)


def _reduced_twice(parts: DetectorParts) -> Iterator[str]:
    """Each loss of ours with another reduction than its head needs."""
    for head in parts.heads:
        for loss in (loss for name in head.family.losses for loss in head.children(name)):
            if loss.is_a((CompleteIoULoss,)) and head.reduction not in (None, loss.get("reduction")):
                weight = "" if "loss_weight" in loss.settings else f", loss_weight={head.family.weight.value}"
                yield (
                    f"{head.name} averages its box loss itself, so {loss.path} would be far too small: "
                    f"add reduction={head.reduction!r}{weight} to it."
                )


def _no_loss(head: Part) -> str:
    if head.get("with_reg") is False:
        return f"{head.name} regresses no boxes"
    if issubclass(head.cls, WITHOUT_LOSS_BBOX):
        known = (*WITHOUT_LOSS_BBOX, CompleteIoUYOLOV3Head)
        if not any(getattr(head.cls, "loss_by_feat", None) is base.loss_by_feat for base in known):
            return f"{head.name} has a loss_by_feat of its own, with no place for a box loss"
    elif missing := [name for name in head.family.losses if not head.get(name)]:
        return f"{head.name} has no {missing[0]}"
    elif head.family is OTHER_DENSE and not _loss_part(head, "loss_bbox").is_a(IOU_LOSSES):
        return f"{head.name} is of no known family, and may give its loss offsets, or boxes in another form"
    return ""


def _loss_part(head: Part, name: str) -> Part:
    return Part(f"{head.path}.{name}", head.get(name) or {}, head.scope)


def needs_decoding(head: Part) -> bool:
    """Whether its loss is given encoded deltas."""
    flag = head.get("reg_decoded_bbox")
    if flag is None and issubclass(head.cls, SSDHead):  # our SSD head decodes for any loss that it is given
        flag = bool(head.get("loss_bbox"))
    return head.family.needs_flag and not flag


def _losses(head: Part, rpn: bool) -> Iterator[HeadLoss]:
    first, *_ = parts = [_loss_part(head, name) for name in head.family.losses]
    for part in parts:
        other_scale = needs_decoding(head) or not part.settings or part.is_a(COORDINATE_LOSSES)
        weight, published = part.settings.get("loss_weight", 1.0), head.family.weight if other_scale else None
        yield HeadLoss(part.path, _loss(part), weight, published, rpn, None if part is first else first.path)


def _loss(part: Part) -> Loss | None:
    if not part.settings:
        return None
    if (found := lookup(part.settings["type"], scope=part.scope)) is CompleteIoULoss:  # a subclass is another loss
        ours = CompleteIoULoss(**{key: value for key, value in part.settings.items() if key not in PLUMBING})
        return Loss(ours.kind, True, ours.changed)
    name = part.settings["type"]
    return Loss(BASELINE_LOSS if found is stock.GIoULoss else getattr(name, "__name__", name))


def _is_yolact(parts: DetectorParts) -> bool:
    return issubclass(parts.heads[-1].cls, YOLACTHead)


def _no_nms(parts: DetectorParts) -> str:
    if reason := parts.obstacle("no_nms"):
        return reason
    if parts.test_cfg is None or not (parts.test_cfg.settings.get("nms") or _is_yolact(parts)):
        return f"the config gives {parts.heads[-1].name} no test_cfg with an nms"
    return ""


def nms_holders(cfg: Config, parts: DetectorParts) -> list[Part]:
    """The dicts whose `nms` the model runs on its detections: the final one's first."""
    if parts.test_cfg is None or _no_nms(parts):
        return []
    augmented = Part("tta_model", cfg.get("tta_model")).children("tta_cfg")
    return [parts.test_cfg, *(holder for holder in augmented if holder.settings.get("nms"))]


def _nms(cfg: Config, parts: DetectorParts, holder: Part) -> HeadNms:
    present, own, head = holder.settings.get("nms") or {}, stock_nms(cfg, holder), parts.heads[-1]
    is_final, thresholds = holder is parts.test_cfg, own or holder.settings  # YOLACT has `iou_thr` in test_cfg itself
    return HeadNms(
        key=f"{holder.path}.nms",
        ours=from_config(present).options if is_ours(present) and not _runs_fast_nms(parts) else None,
        stock=own.get("type", "nms") if own else "fast_nms",
        stock_threshold=thresholds.get("iou_threshold", thresholds.get("iou_thr")),
        max_num=None if present.get("max_num") == -1 else present.get("max_num"),
        min_score=_min_score(present, holder),
        no_decay=parts.obstacle("no_decay") if is_final else "each view's scores have decayed already",
        no_merge=f"{head.name} already moves its boxes by score voting" if head.get("score_voting") else "",
        class_agnostic=bool(present.get("class_agnostic")),
    )


def _min_score(nms: Mapping[str, Any], holder: Part) -> float | None:
    """mmcv's plain NMS calls it `score_threshold`. There and in Soft-NMS, it cuts only above the head's threshold."""
    cut = nms.get("min_score", nms.get("score_threshold"))
    return cut if is_ours(nms) or (cut or 0) > (holder.settings.get("score_thr") or 0) else None


def _runs_fast_nms(parts: DetectorParts) -> bool:
    """Whether it is a stock YOLACT, which never looks at `nms`."""
    return _is_yolact(parts) and not issubclass(parts.heads[-1].cls, CompleteIoUYOLACTHead)


def stock_nms(cfg: Config, holder: Part) -> dict[str, Any] | None:
    """The host's NMS: the holder's own, the one noted beside ours, a base config's, or plain NMS at our threshold."""
    settings = holder.settings
    if not is_ours(nms := settings.get("nms")):
        # mmcv looks a name up among its own functions, so a function must not be written out as a dotted path.
        return {**nms, "type": nms["type"].__name__} if nms and callable(nms.get("type")) else nms
    if "stock_nms" in settings:
        return settings["stock_nms"]
    for name in Config._get_base_files(cfg.filename) if cfg.filename and Path(cfg.filename).is_file() else ():
        base = Config.fromfile(Config._get_cfg_path(name, cfg.filename)[0], import_custom_modules=False)
        if inherited := value_at(base, holder.path):
            return stock_nms(base, Part(holder.path, inherited))
    return {"type": "nms", "iou_threshold": from_config(nms).options.iou_threshold}


def _limits(parts: DetectorParts, holders: list[Part]) -> Iterator[Limit]:
    final = {"max_per_img": DETECTIONS, "top_k": DETECTIONS, "nms_pre": CANDIDATES}
    places = [(holder, final) for holder in holders or filter(None, [parts.test_cfg])]
    for rpn in parts.detector.children("test_cfg.rpn") if parts.rpn else ():
        places.append((rpn, {"max_per_img": PROPOSALS, "nms_pre": CANDIDATES}))
    for part, needs in places:
        for name, per_detection in needs.items():
            if (part.settings.get(name) or 0) > 0:
                yield Limit(f"{part.path}.{name}", part.settings[name], per_detection)


def _unread(parts: DetectorParts) -> Iterator[str]:
    """Each `nms` of ours under a `test_cfg` that no head takes it from."""
    if not parts.heads:
        return
    head, final = parts.heads[-1], parts.test_cfg and parts.test_cfg.path
    # Building a detector copies its train_cfg and test_cfg into the head's dict, and a checkpoint's config keeps those.
    inner = [part for part in (*parts.owners, *parts.heads) if part is not parts.detector]
    owners = [parts.detector, *(part for part in inner if "train_cfg" not in part.settings)]
    for owner, name in product(owners, ("test_cfg.nms", "test_cfg.rcnn.nms")):
        if not is_ours(value_at(owner.settings, name)):
            continue
        key = f"{owner.path}.{name}"
        if head.family.ignores_nms:
            yield unread(key, f"{head.name}, which {head.family.no_nms},", "remove it")
        elif final and key != f"{final}.nms":
            yield unread(key, parts.detector.name, f"move it to {final}.nms")
        elif _runs_fast_nms(parts):
            fix = f"set {head.path}.type to 'CompleteIoUYOLACTHead', or let `ciou adapt` write the config"
            yield unread(key, head.name, fix)
