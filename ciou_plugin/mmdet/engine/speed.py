"""Quicker testing on a CPU. The model computes the same function, up to rounding."""

from __future__ import annotations

from typing import Any

import torch
from mmcv.cnn import Swish
from mmdet.models import backbones, dense_heads, necks
from torch import nn

# Exactly these classes are known to work on channels-last tensors. Others may `view` them, or pass them to mmcv's
# operators, which assume the usual order.
_ANY_LAYOUT = {
    *(backbones.CSPDarknet, backbones.CSPNeXt, backbones.Darknet, backbones.MobileNetV2, backbones.ResNet),
    *(necks.CSPNeXtPAFPN, necks.FPN, necks.YOLOXPAFPN),
    dense_heads.YOLOXHead,
}


def _takes_any_layout(part: nn.Module | None) -> bool:
    return (
        part is not None
        and type(part) in _ANY_LAYOUT
        and not getattr(part, "plugins", None)
        and not any(type(layer).__module__.startswith("mmcv.ops") for layer in part.modules())
    )


def _usual_layout(_part: nn.Module, _inputs: Any, features: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    return tuple(level.contiguous() for level in features)


def optimize_for_cpu(model: nn.Module) -> None:
    """Run the leading parts in channels-last order, where convolutions are fastest, and Swish as one operation."""
    last = None
    for name in ("backbone", "neck", "bbox_head"):
        part: Any = getattr(model, name, None)
        if not _takes_any_layout(part):
            if last is not None:
                last.register_forward_hook(_usual_layout)
            return
        last = part.to(memory_format=torch.channels_last)
        for parent in list(last.modules()):
            for key, layer in parent.named_children():
                if type(layer) is Swish:
                    setattr(parent, key, nn.SiLU(inplace=True))
