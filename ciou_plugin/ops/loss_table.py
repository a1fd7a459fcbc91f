"""The one table of losses, from which functions, hosts, commands and experiments take their names. Imports no torch.

A kind is a formula: a line of `KINDS` here, and two functions in geometry/penalties.py.
"""

import ast
import re
from collections import namedtuple
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from ciou_plugin.errors import UserError
from ciou_plugin.ops.checks import check_choice, check_fraction, number_check

# Below 0.5 the distance's gradient has no bound at the target. 1 becomes None, which the kernels compile away.
_check_power = number_check(
    "a number from 0.5 to 10", lambda value: 0.5 <= value <= 10, lambda value: None if value == 1 else float(value)
)
# Each setting's default, and the check that gives its value as the geometry reads it.
_SETTINGS = {
    "aspect_gate": (0.5, check_fraction),
    "power": (1.0, _check_power),
    "version": (3, number_check("1 or 3", lambda value: value in (1, 3))),
    "momentum": (0.0001, check_fraction),  # with δ and α, as in the code of the WIoU paper
}
SETTINGS: dict[str, Any] = {name: default for name, (default, _) in _SETTINGS.items()}
"""Every keyword of any loss, with its default."""

# Each kind, with the settings that it takes.
KINDS = {
    "iou": ("power",),
    "giou": ("power",),
    "diou": ("power",),
    "ciou": ("aspect_gate", "power"),
    "eiou": ("power",),
    "siou": ("power",),
    "wiou": ("version", "momentum"),
}


class NamedLoss(NamedTuple):
    """A loss as users name it."""

    title: str
    kind: str
    settings: Mapping[str, Any] = {}  # the keywords that differ from that kind's defaults


LOSSES = {
    "iou": NamedLoss("IoU", "iou"),
    "giou": NamedLoss("GIoU", "giou"),
    "diou": NamedLoss("DIoU", "diou"),
    "ciou": NamedLoss("CIoU", "ciou"),
    "ciou-ungated": NamedLoss("Ungated CIoU", "ciou", {"aspect_gate": 0.0}),
    "alpha-ciou": NamedLoss("α-CIoU", "ciou", {"aspect_gate": 0.0, "power": 3.0}),
    "eiou": NamedLoss("EIoU", "eiou"),
    "siou": NamedLoss("SIoU", "siou"),
    "wiou-v1": NamedLoss("WIoU v1", "wiou", {"version": 1}),
    "wiou": NamedLoss("WIoU v3", "wiou"),
}


def parse_loss(text: str) -> NamedLoss:
    """[FILE.py:]NAME[(setting=value, ...)]. A name that is not in the table becomes the kind, as it is."""
    source, name, brackets = re.findall(r"(?s)(.*?\.py:|)([^(]*)(.*)", str(text).strip())[0]
    try:
        call: Any = ast.parse(f"loss{brackets or '()'}", mode="eval").body
        settings = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
        if call.args or None in settings or not isinstance(call.func, ast.Name) or not re.match(r"\w", name):
            raise ValueError
    except (SyntaxError, ValueError, AttributeError):
        raise UserError(f"The loss {text!r} cannot be read: write it like 'ciou(aspect_gate=0)'.") from None
    name = source + name.strip()
    named = LOSSES.get(name.lower(), NamedLoss(name.rpartition(":")[2], name))
    return named._replace(settings={**named.settings, **settings})


def in_brackets(name: str, settings: Mapping[str, Any]) -> str:
    """What `parse_loss` reads."""
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in settings.items())})" if settings else name


RUNNING_MEAN = "wiou_mean"
"""The last part of the key under which a checkpoint holds WIoU's running mean. No prediction depends on it."""

Settings: Any = cast(Any, namedtuple)("Settings", SETTINGS)
"""Every setting, checked, in a form that Numba and Triton can read by name."""


def check_settings(kind: str, **given: Any) -> Settings:
    """Refuses a setting that the loss would not read."""
    check_choice("kind", kind, KINDS)
    for name in given:
        if name not in KINDS[kind]:
            raise UserError(f"kind={kind!r} has no setting {name!r}, only {' and '.join(KINDS[kind])}: remove {name}.")
    values = [check(name, given.get(name, default)) for name, (default, check) in _SETTINGS.items()]
    settings = Settings(*values)
    if settings.version == 1 and settings.momentum != SETTINGS["momentum"]:
        raise UserError("WIoU's version 1 has no running mean: remove momentum, or set version=3.")
    return settings


def has_running_mean(kind: str, settings: Settings) -> bool:
    """Whether the loss weighs each box by its S over the running mean of S, as WIoU's version 3 does."""
    return kind == "wiou" and settings.version == 3
