"""The options of the NMS, and their checks. Imports no torch."""

from __future__ import annotations

import math
import warnings
from collections import namedtuple
from collections.abc import Callable, Iterable, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from functools import cached_property, lru_cache, partial
from numbers import Integral
from types import MappingProxyType
from typing import Any, cast

from ciou_plugin.errors import UserError
from ciou_plugin.ops.checks import check_choice, check_fraction, number_check

# The kernels take each choice as its position.
CRITERIA = "iou", "diou", "ciou"
BY_IOU, BY_DIOU, BY_CIOU = range(3)
DECAYS = None, "overlap", "distance", "excess"
NO_DECAY, OVERLAP_DECAY, DISTANCE_DECAY, EXCESS_DECAY = range(4)
NO_MERGE = 2.0  # a merge_threshold that no pair passes
MIN_SCORE = 0.001  # with decay, where neither the options nor a detector give one
MAX_BOXES = 16_000_000  # the CPU kernel counts ranks in float32

_check_positive = number_check("a positive number, from 1e-6 to 1e6", lambda value: 1e-6 <= value <= 1e6)
_check_not_negative = number_check("a number of 0 or more", lambda value: 0 <= value < math.inf)
_check_below_one = number_check("a number from 0 to below 1", lambda value: 0 <= value < 1)
_check_count = number_check(
    "a count of boxes, or None for no limit", lambda value: isinstance(value, Integral) and int(value) >= 0, int
)


def _check_scores(name: str, value: Any) -> tuple[float, ...]:
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable) or not (scores := tuple(value)):
        raise UserError(f"{name} is {value!r}, but must be a list with a score for each class, in label order.")
    return tuple(_check_not_negative(f"{name}[{label}]", score) for label, score in enumerate(scores))


def _check_flag(name: str, value: Any) -> bool:
    if value not in (None, True, False):
        raise UserError(f"{name} is {value!r}, but must be True or False.")
    return bool(value)


def _option(default: Any, check: Callable[[str, Any], Any], part_of: str = "", *choices: str) -> Any:
    """It has an effect only while the option that it is `part_of` is set, to one of `choices` if there are any."""
    return field(default=default, metadata={"check": check, "part_of": part_of, "choices": choices})


@dataclass(frozen=True, kw_only=True)
class NMSOptions:
    """The keywords of `cluster_nms`, checked. Numbers of any type are stored as Python's own."""

    iou_threshold: float = _option(0.5, check_fraction)
    criterion: str = _option("ciou", partial(check_choice, choices=CRITERIA))
    beta: float = _option(1.0, _check_positive, "criterion", "diou", "ciou")
    decay: str | None = _option(None, partial(check_choice, choices=DECAYS))
    sigma: float = _option(0.2, _check_positive, "decay")
    decay_beta: float = _option(0.6, _check_positive, "decay", "distance")
    decay_threshold: float = _option(0.35, _check_below_one, "decay", "excess")
    min_score: float | None = _option(None, _check_not_negative)
    merge_threshold: float | None = _option(None, check_fraction)
    merge_power: float = _option(1.0, _check_positive, "merge_threshold")
    max_num: int | None = _option(None, _check_count)
    class_agnostic: bool = _option(False, _check_flag)
    class_min_scores: tuple[float, ...] | None = _option(None, _check_scores)

    def __post_init__(self) -> None:
        given = [option for option in fields(NMSOptions) if getattr(self, option.name) is not option.default]
        for option in given:
            checked = option.metadata["check"](option.name, getattr(self, option.name))
            object.__setattr__(self, option.name, checked)
        for option in given:  # no error, so that the decay or the merge alone can be switched off
            if (needed := self._lacking(option)) and getattr(self, name := option.name) != option.default:
                warnings.warn(f"{name} has no effect without {needed}: set that, or drop {name}.", stacklevel=3)

    def _lacking(self, option: Field[Any]) -> str:
        """The setting that `option` needs in order to have an effect, or "" if it has one."""
        whole, choices = option.metadata["part_of"], option.metadata["choices"]
        if choices and getattr(self, whole) not in choices:
            return f"{whole}={' or '.join(map(repr, choices))}"
        return whole if whole and getattr(self, whole) is None else ""

    @property
    def weighs_scores(self) -> bool:
        """Whether scores are multiplied or used as weights, so that a negative one has no meaning."""
        return self.decay is not None or self.merge_threshold is not None

    def keywords(self) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in fields(NMSOptions)}

    def in_effect(self) -> dict[str, Any]:
        """Every keyword that bears on the result, also at its default, so that no later default changes the rule."""
        used = {option.name: getattr(self, option.name) for option in fields(NMSOptions) if not self._lacking(option)}
        return {name: value for name, value in used.items() if value is not None and value is not False}

    def without_cuts(self) -> NMSOptions:
        return replace(self, min_score=None, class_min_scores=None)

    def without(self, whole: str) -> NMSOptions:
        """With one option, and every option that is part of it, at its default."""
        reset = [option.name for option in fields(NMSOptions) if whole in (option.name, option.metadata["part_of"])]
        return replace(self, **{name: getattr(NMSOptions, name) for name in reset})

    @lru_cache(maxsize=1024)  # noqa: B019  # options are small values, so keeping some alive is harmless
    def for_detector(self, score_threshold: float | None, max_num: int | None = None) -> NMSOptions:
        """The options as a detector with this threshold and cap runs them. Remembered, so call it for every image.

        Unless `min_score` is set, a box that the decay has lowered must stay above `score_threshold`, and any other box
        stays whatever its score. The cap is the lower of the two, where None or a negative number is no cap.
        """
        cap = min((each for each in (self.max_num, max_num) if each is not None and each >= 0), default=None)
        threshold = MIN_SCORE if score_threshold is None else max(float(score_threshold), 0.0)
        return _DetectorOptions(**self.keywords() | {"max_num": cap}, score_threshold=threshold)

    @cached_property
    def rule(self) -> Any:
        """The options as a `Rule`, which is how the back ends read them."""
        numbers = self.keywords()
        numbers["criterion"], numbers["decay"] = CRITERIA.index(self.criterion), DECAYS.index(self.decay)
        numbers["merge_threshold"] = NO_MERGE if self.merge_threshold is None else self.merge_threshold
        numbers["decay_threshold"] = self.decay_threshold if self.decay == "excess" else 0.0
        cap = None if self.class_min_scores else self.max_num  # it comes after the classes' cuts
        numbers["max_num"] = MAX_BOXES if cap is None else min(cap, MAX_BOXES)
        if self.min_score is not None:
            floors = self.min_score, self.min_score
        elif isinstance(self, _DetectorOptions):  # FCOS and ATSS multiply by centerness after their threshold
            floors = self.score_threshold, -math.inf
        else:
            floors = (MIN_SCORE, MIN_SCORE) if self.decay else (-math.inf, -math.inf)
        numbers["min_score"], numbers["min_undecayed_score"] = floors
        reach = min(self.iou_threshold, numbers["merge_threshold"], numbers["decay_threshold"] if self.decay else 1.0)
        return Rule(*(numbers[name] for name in Rule._fields[:-1]), reach)


@dataclass(frozen=True, kw_only=True)
class _DetectorOptions(NMSOptions):
    score_threshold: float


# The back ends never see the options about classes, which `suppress` applies around them.
_FOR_BACKENDS = [option.name for option in fields(NMSOptions) if not option.name.startswith("class_")]
Rule = cast(Any, namedtuple)("Rule", [*_FOR_BACKENDS, "min_undecayed_score", "reach"])
"""The options as plain numbers, which Numba and Triton can read by name. Choices are integers, and None is resolved.

`min_undecayed_score` is the `min_score` of a box that nothing decayed. Up to an IoU of `reach`, a pair does not act.
"""


def plain_nms(iou_threshold: float, min_score: float | None = None) -> NMSOptions:
    """The options under which our NMS is the hosts' plain one."""
    return NMSOptions(criterion="iou", iou_threshold=iou_threshold, min_score=min_score)


def merge_only(iou_threshold: float) -> NMSOptions:
    """The options that return the boxes and scores of plain NMS at this threshold, with each box better placed."""
    return NMSOptions(iou_threshold=iou_threshold, **MERGE_ONLY_OPTIONS)


MERGE_ONLY_OPTIONS = MappingProxyType[str, Any](dict(criterion="iou", merge_threshold=0.6, merge_power=2.5))
"""`merge_only` as keywords, beside your own threshold: `cluster_nms(..., iou_threshold=0.65, **MERGE_ONLY_OPTIONS)`."""

RECIPE_OPTIONS = MappingProxyType(dict(MERGE_ONLY_OPTIONS, criterion="ciou", iou_threshold=0.6, decay="excess"))
"""The recipes' rule, which `ciou adapt` also writes: `cluster_nms(boxes, scores, labels, **RECIPE_OPTIONS)`."""

RECIPE_NMS = NMSOptions(**RECIPE_OPTIONS)
