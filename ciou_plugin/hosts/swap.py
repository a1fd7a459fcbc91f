"""The one policy of what changes in a config. A host reports its detector, `decide` chooses, and the host applies."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ciou_plugin.errors import UserError
from ciou_plugin.hosts.detector import DetectorSettings, HeadLoss, HeadNms, Loss
from ciou_plugin.ops.loss_table import KINDS, LOSSES, check_settings, in_brackets, parse_loss
from ciou_plugin.ops.options import RECIPE_NMS, NMSOptions, merge_only
from ciou_plugin.ops.registry import REGISTERED, find_kind

DEFAULT_LOSS, BASELINE_LOSS = "ciou", "giou"
# What a limit must allow for each detection. The hosts' own configs have ten candidates a detection.
PER_DETECTION = {"detections": 1, "proposals": 3, "candidates": 10}


@dataclass(frozen=True)
class Swap:
    """What to change in a config. Each field changes only what it names, and None leaves that as it is."""

    loss: str | None = None  # as `parse_loss` reads it: ours, one that the user registered, or a class of the host
    loss_weight: float | None = None  # None keeps an IoU loss's weight, and takes a published one in place of L1's
    nms: NMSOptions | Literal["ours", "stock"] | None = None  # "ours" keeps the config's settings of it, if it has any
    score_threshold: float | None = None
    max_dets: int | None = None  # raises the detector's limits, where they would not let this many through

    def __post_init__(self) -> None:
        if self.loss_weight is not None and not 0 < self.loss_weight < math.inf:
            raise UserError(f"`loss_weight` is {self.loss_weight}: give a number above 0.")
        if self.loss is not None:  # with its source, so that another process finds a registered loss
            named = parse_loss(self.loss)
            if kind := find_kind(named.kind):
                object.__setattr__(self, "loss", in_brackets(kind, named.settings))


@dataclass
class Changes:
    """What a host is to set, by the keys that it reported."""

    losses: dict[str, HeadLoss] = field(default_factory=dict)  # a `loss` of None changes only the weight
    nms: dict[str, HeadNms] = field(default_factory=dict)
    values: dict[str, float] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)  # what was chosen, and what could not be done; may repeat


def decide(detector: DetectorSettings, swap: Swap, fixed: Collection[str] = ()) -> Changes:
    """Raises UserError where the detector takes no part of what is asked. The limits at the `fixed` keys stay."""
    changes, obstacles = Changes(), {}
    if swap.loss is not None or swap.loss_weight is not None:
        unnamed = [head.key for head in detector.losses if head.loss is None and not head.rpn]
        no_weight = f"it has no {unnamed[0]} to weigh" if unnamed and swap.loss is None else ""
        obstacles["loss"] = detector.no_loss or no_weight
    if swap.nms not in (None, "stock"):
        obstacles["NMS"] = detector.no_nms
    if obstacles and all(obstacles.values()):
        reasons = ", and ".join(dict.fromkeys(obstacles.values()))
        raise UserError(f"This detector cannot take the {' or the '.join(obstacles)}, as {reasons}: choose another.")
    changes.remarks += [f"The {part} stays as it is: {reason}." for part, reason in obstacles.items() if reason]

    if obstacles.get("loss") == "":
        _decide_losses(detector, swap, changes)
    if swap.max_dets is not None:
        _raise_limits(detector, swap.max_dets, fixed, changes)
    if swap.score_threshold not in (None, detector.score_threshold) and detector.score_threshold_key:
        changes.values[detector.score_threshold_key] = swap.score_threshold or 0.0
    if swap.nms == "stock":
        _decide_stock_nms(detector, swap, changes)
    elif swap.nms == "ours" and detector.final and detector.final.ours:
        changes.remarks.append("The config's own settings of our NMS stay.")
    elif swap.nms is not None:
        _decide_our_nms(detector, named_nms(detector, "recipe") if swap.nms == "ours" else swap.nms, changes)
    return changes


def named_nms(detector: DetectorSettings, rule: str | None, /, **options: Any) -> Any:
    """What `Swap.nms` is for a named rule, or else for the config's own, with these keywords of `cluster_nms`."""
    final = detector.final or HeadNms("", None, "", None)
    rules: dict[str | None, Any] = {None: "ours", "stock": "stock"}
    for name, each in (("recipe", RECIPE_NMS), ("merge-only", merge_only(final.plain_threshold))):
        rules[name] = replace(each, class_agnostic=final.class_agnostic)
    if rule not in rules:
        raise UserError(f"No NMS rule is called {rule!r}: choose from {', '.join(filter(None, rules))}.")
    if not options:
        return rules[rule]
    if rule == "stock":
        raise UserError(f"The stock NMS takes no {next(iter(options))}: set its keys with `with_options`.")
    start = rules[rule] if rule else final.ours or rules["recipe"]
    if unknown := options.keys() - start.keywords().keys():
        raise UserError(f"Our NMS has no option {min(unknown)!r}: choose from {', '.join(start.keywords())}.")
    return replace(start, **options)


def _named(name: str) -> Loss:
    """The baseline is the host's own GIoU, which is what a user has without us."""
    named = parse_loss(name)
    if named.kind not in KINDS:
        return Loss(named.kind, named.kind in REGISTERED, named.settings)
    check_settings(named.kind, **named.settings)
    return Loss(named.kind, named.kind != BASELINE_LOSS or bool(named.settings), named.settings)


def _loss_for(head: HeadLoss, name: str) -> Loss:
    """A loss of the same kind keeps settings of the user's own, such as another aspect gate."""
    wanted, present = _named(name), head.loss
    if present is None or (present.name, present.ours) != (wanted.name, wanted.ours) or present in map(_named, LOSSES):
        return wanted
    return replace(wanted, settings={**present.settings, **wanted.settings})


def _decide_losses(detector: DetectorSettings, swap: Swap, changes: Changes) -> None:
    by_key = {head.key: head for head in detector.losses}
    last = [head for head in detector.losses if not head.rpn][-1]
    for head in detector.losses:
        if head.rpn and (swap.loss is None or head.published or head.loss != last.loss):
            changes.remarks.append("The RPN keeps its own loss and NMS.")
            continue  # it follows the head only where the config gives both one IoU loss
        loss, weight = None if swap.loss is None else _loss_for(head, swap.loss), head.weight
        if swap.loss_weight is not None and not head.rpn:
            first = by_key[head.scaled_with or head.key]
            keeps_ratio = first.weight and not (loss and head.published)
            weight = swap.loss_weight * (head.weight / first.weight if keeps_ratio else 1)
        elif head.published:
            weight, source, caveat = head.published
            changes.remarks.append(f"The weight {weight:g} follows {source}: the old loss had another scale.")
            if caveat:
                changes.remarks.append(caveat)
        if loss == head.loss and not head.published:
            loss = None
        if loss or weight != head.weight:
            changes.losses[head.key] = replace(head, loss=loss, weight=float(weight))


def _decide_our_nms(detector: DetectorSettings, options: NMSOptions, changes: Changes) -> None:
    for head in detector.nms:
        own = options if options.max_num is not None else replace(options, max_num=head.max_num)
        if options.class_agnostic == detector.nms[0].class_agnostic:  # unchanged, so each NMS keeps its own
            own = replace(own, class_agnostic=head.class_agnostic)
        if head.ours is None and own.min_score is None:
            own = replace(own, min_score=head.min_score)
        if own.merge_threshold is not None and head.no_merge:
            own = own.without("merge_threshold")
            changes.remarks.append(f"No merging in {head.key}: {head.no_merge}.")
        if own.decay is not None and head.no_decay:  # under a decay, `iou_threshold` does not say what is dropped
            own = replace(own.without("decay"), iou_threshold=head.plain_threshold)
            changes.remarks.append(f"No score decay in {head.key}: {head.no_decay}.")
        if own != head.ours:
            changes.nms[head.key] = replace(head, ours=own)


def _decide_stock_nms(detector: DetectorSettings, swap: Swap, changes: Changes) -> None:
    """It takes over the cap and the threshold of ours, so that both are held to the same."""
    for head in detector.nms:
        max_num, min_score = head.max_num, swap.score_threshold if head.stock == "soft_nms" else None
        if head is detector.final and head.ours and max_num is not None and detector.cap_key:
            cap = changes.values.get(detector.cap_key, detector.cap)
            changes.values[detector.cap_key], max_num = min(max_num, cap or max_num), None
        if head.ours or min_score is not None:
            changes.nms[head.key] = replace(head, ours=None, max_num=max_num, min_score=min_score)


def _raise_limits(detector: DetectorSettings, count: int, fixed: Collection[str], changes: Changes) -> None:
    for key, value, counts in detector.limits:
        if value < (needed := count * PER_DETECTION[counts]) and key not in fixed and detector.final:
            changes.values[key] = needed
    raised = tuple(limit._replace(value=int(changes.values.get(limit.key, limit.value))) for limit in detector.limits)
    if (cap := replace(detector, limits=raised).cap) is not None and cap < count:
        changes.remarks.append(
            f"The detector returns at most {cap} detections for an image, and the data call for {count}."
        )
