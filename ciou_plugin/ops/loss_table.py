"""The one table of losses, from which hosts, commands and experiments take their names. Imports no torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class NamedLoss:
    """A loss as `--loss` and `--also` name it."""

    title: str
    kind: str
    settings: Mapping[str, Any] = field(default_factory=dict)  # the keywords that differ from that kind's defaults


LOSSES = {
    "iou": NamedLoss("IoU", "iou"),
    "giou": NamedLoss("GIoU", "giou"),
    "diou": NamedLoss("DIoU", "diou"),
    "ciou": NamedLoss("CIoU", "ciou"),
    "ciou-ungated": NamedLoss("Ungated CIoU", "ciou", {"aspect_gate": 0.0}),
}
