"""The one policy of what changes in a config. A host reports its detector, `decide` chooses, and the host applies."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from ciou_plugin.errors import UserError
from ciou_plugin.hosts.detector import DetectorSettings, Loss, LossSite, NmsSite
from ciou_plugin.ops.loss_table import LOSSES
from ciou_plugin.ops.options import RECIPE_NMS, NMSOptions

DEFAULT_LOSS, BASELINE_LOSS = "ciou", "giou"


@dataclass(frozen=True)
class Swap:
    """What to change in a config. Each field changes only what it names, and None leaves that as it is."""

    loss: str | None = None  # a name in the table of losses, or of a loss that is registered in the host
    loss_weight: float | None = None  # None keeps an IoU loss's weight, and takes a published one in place of L1's
    nms: NMSOptions | Literal["ours", "stock"] | None = None  # "ours" keeps the config's settings of it, if it has any
    score_threshold: float | None = None
    max_detections: int | None = None  # raises the detector's limits, where they would not let this many through
    adapt: bool = False  # also put in our loss and NMS where no field names them, as `ciou adapt` does

    def __post_init__(self) -> None:
        if self.loss_weight is not None and not 0 < self.loss_weight < math.inf:
            raise UserError(f"--loss-weight is {self.loss_weight}: give a number above 0.")


class LossChange(NamedTuple):
    loss: Loss | None  # None keeps the loss, and sets its weight
    weight: float


class StockNms(NamedTuple):
    """The host's own NMS, with what it takes over so that it is held to the same cap and threshold as ours."""

    max_num: int | None = None
    min_score: float | None = None


@dataclass
class Changes:
    """What a host is to set, by the keys that it reported."""

    losses: dict[str, LossChange] = field(default_factory=dict)
    nms: dict[str, NMSOptions | StockNms] = field(default_factory=dict)
    values: dict[str, float] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)  # what was chosen, and what could not be done

    def remark(self, text: str) -> None:
        if text not in self.remarks:
            self.remarks.append(text)


def decide(detector: DetectorSettings, swap: Swap, fixed: Collection[str] = ()) -> Changes:
    """Raises UserError where the detector takes no part of what is asked. The limits at the `fixed` keys stay."""
    swap, changes = _completed(detector, swap), Changes()
    obstacles = {}
    if swap.loss is not None or swap.loss_weight is not None:
        obstacles["loss"] = detector.no_loss or _no_weight(detector, swap)
    if swap.nms not in (None, "stock"):
        obstacles["NMS"] = detector.no_nms
    if obstacles and all(obstacles.values()):
        reasons = ", and ".join(dict.fromkeys(obstacles.values()))
        raise UserError(f"This detector cannot take the {' or the '.join(obstacles)}, as {reasons}: choose another.")
    changes.remarks += [f"The {part} stays as it is: {reason}." for part, reason in obstacles.items() if reason]

    if obstacles.get("loss") == "":
        _decide_losses(detector, swap, changes)
    if swap.max_detections is not None:
        _raise_limits(detector, swap.max_detections, fixed, changes)
    if swap.score_threshold not in (None, detector.score_threshold) and detector.score_threshold_key:
        changes.values[detector.score_threshold_key] = swap.score_threshold or 0.0
    if swap.nms == "stock":
        _decide_stock_nms(detector, swap, changes)
    elif swap.nms is not None and detector.final:
        if swap.nms == "ours" and detector.final.ours:
            changes.remark("The config's own settings of our NMS stay.")
        else:
            _decide_our_nms(detector, RECIPE_NMS if swap.nms == "ours" else swap.nms, changes)
    return changes


def paired(detector: DetectorSettings, swap: Swap) -> tuple[Swap, Swap]:
    """`swap` with the host's NMS and with ours, under one score threshold and one cap."""
    final = detector.final
    if final is None:
        raise UserError(f"There is no NMS to compare, as {detector.no_nms}: choose a detector that ends in one.")
    if final.ours and detector.min_score is not None:  # only ours has that cut, so it becomes the threshold of both
        swap = replace(swap, score_threshold=detector.min_score)
        return replace(swap, nms="stock"), replace(swap, nms=replace(final.ours, min_score=None))
    swap = replace(swap, score_threshold=detector.min_score or detector.score_threshold)
    return replace(swap, nms="stock"), replace(swap, nms=None if final.ours else "ours")


def down_to_score(detector: DetectorSettings, swap: Swap, score: float | None) -> Swap:
    """`swap`, with the score threshold and our NMS's `min_score` lowered where they would cut above `score`."""
    if score is None:
        return swap
    if score < (detector.score_threshold or 0):
        swap = replace(swap, score_threshold=score)
    if detector.final and detector.final.ours and score < (detector.min_score or 0):
        swap = replace(swap, nms=replace(detector.final.ours, min_score=score))
    return swap


def _completed(detector: DetectorSettings, swap: Swap) -> Swap:
    """Adapting fills in what is not named, unless the config is adapted already and the user names one change."""
    if not swap.adapt or (detector.has_ours and (swap.loss or swap.loss_weight or swap.nms)):
        return swap
    has_our_loss = any(site.loss and site.loss.ours and not site.rpn for site in detector.losses)
    return replace(swap, loss=swap.loss or (None if has_our_loss else DEFAULT_LOSS), nms=swap.nms or "ours")


def _no_weight(detector: DetectorSettings, swap: Swap) -> str:
    unnamed = [site.key for site in detector.losses if site.loss is None and not site.rpn]
    return f"it has no {unnamed[0]} to weigh" if unnamed and swap.loss is None else ""


def _named(name: str) -> Loss:
    """The baseline is the host's own GIoU, which is what a user has without us."""
    name = name.lower() if name.lower() in LOSSES else name
    if name == BASELINE_LOSS or name not in LOSSES:
        return Loss(name)
    return Loss(LOSSES[name].kind, True, LOSSES[name].settings)


def _loss_for(site: LossSite, name: str) -> Loss:
    """A loss of the same kind keeps settings of the user's own, such as another aspect gate."""
    wanted, present = _named(name), site.loss
    if present is None or (present.name, present.ours) != (wanted.name, wanted.ours) or present in map(_named, LOSSES):
        return wanted
    return replace(wanted, settings={**present.settings, **wanted.settings})


def _decide_losses(detector: DetectorSettings, swap: Swap, changes: Changes) -> None:
    by_key = {site.key: site for site in detector.losses}
    last = [site for site in detector.losses if not site.rpn][-1]
    for site in detector.losses:
        if site.rpn and (swap.loss is None or site.published or site.loss != last.loss):
            changes.remark("The RPN keeps its own loss and NMS.")
            continue  # it follows the head only where the config gives both one IoU loss
        loss, weight = None if swap.loss is None else _loss_for(site, swap.loss), site.weight
        if swap.loss_weight is not None and not site.rpn:
            first = by_key[site.scaled_with or site.key]
            keeps_ratio = first.weight and not (loss and site.published)
            weight = swap.loss_weight * (site.weight / first.weight if keeps_ratio else 1)
        elif site.published:
            weight = site.published.value
            changes.remark(f"The weight {weight:g} follows {site.published.source}: the old loss had another scale.")
        if loss == site.loss and not site.published:
            loss = None
        if loss or weight != site.weight:
            changes.losses[site.key] = LossChange(loss, float(weight))


def _decide_our_nms(detector: DetectorSettings, options: NMSOptions, changes: Changes) -> None:
    for site in detector.nms:
        own = options if options.max_num is not None else replace(options, max_num=site.max_num)
        if site.ours is None and own.min_score is None:
            own = replace(own, min_score=site.min_score)
        if own.merge_threshold is not None and site.no_merge:
            own = own.without_merging()
            changes.remark(f"No merging in {site.key}: {site.no_merge}.")
        if own.decay is not None and site.no_decay:
            own = _without_decay(own, site)
            changes.remark(f"No score decay in {site.key}: {site.no_decay}.")
        if own != site.ours:
            changes.nms[site.key] = own


def _without_decay(options: NMSOptions, site: NmsSite) -> NMSOptions:
    """Under a decay, `iou_threshold` does not say what is dropped, so the host's own threshold takes its place."""
    return replace(options.without_decay(), iou_threshold=site.stock_threshold or NMSOptions().iou_threshold)


def _decide_stock_nms(detector: DetectorSettings, swap: Swap, changes: Changes) -> None:
    for site in detector.nms:
        max_num, min_score = site.max_num, swap.score_threshold if site.stock == "soft_nms" else None
        if site is detector.final and site.ours and max_num is not None and detector.cap_key:
            cap = changes.values.get(detector.cap_key, detector.cap)
            changes.values[detector.cap_key], max_num = min(max_num, cap or max_num), None
        if site.ours or min_score is not None:
            changes.nms[site.key] = StockNms(max_num, min_score)


def _raise_limits(detector: DetectorSettings, count: int, fixed: Collection[str], changes: Changes) -> None:
    for key, value, per_detection in detector.limits:
        if value < count * per_detection and key not in fixed and detector.final:
            changes.values[key] = count * per_detection
    raised = tuple(limit._replace(value=int(changes.values.get(limit.key, limit.value))) for limit in detector.limits)
    if (cap := replace(detector, limits=raised).cap) is not None and cap < count:
        changes.remark(f"The detector returns at most {cap} detections for an image, and the data call for {count}.")
