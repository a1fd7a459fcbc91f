"""Our losses, under the names that Detectron2's `box_reg_loss_type` takes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from torch import Tensor

from ciou_plugin.errors import UserError
from ciou_plugin.ops import ciou_loss, diou_loss, iou_loss

BoxLoss = Callable[[Tensor, Tensor], Tensor]

ASPECT_GATE = 0.5


def choose_loss(name: str, aspect_gate: float, host_losses: tuple[str, ...] = ("giou", "smooth_l1")) -> BoxLoss | None:
    """Our loss of that name, summed over pairs of boxes, or None for a loss that is left to Detectron2."""
    ours: dict[str, Callable[..., Tensor]] = {
        "ciou": partial(ciou_loss, aspect_gate=aspect_gate),
        "diou": diou_loss,
        "iou": iou_loss,
    }
    if name in host_losses:
        return None
    if name not in ours:
        raise UserError(f"The box loss type {name!r} is unknown: choose one of {', '.join([*ours, *host_losses])}.")
    return partial(ours[name], reduction="sum")
