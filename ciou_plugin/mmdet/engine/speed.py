"""Quicker testing on a CPU. The model computes the same function, up to rounding."""

from typing import Any

import torch
from mmcv.cnn import ConvModule, Swish
from mmdet.models import backbones, dense_heads, necks
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

# Exactly these classes are known to work on channels-last tensors. Others may `view` them, or pass them to
# mmcv's operators, which assume the usual order.
_ANY_LAYOUT = {
    *(backbones.CSPDarknet, backbones.CSPNeXt, backbones.Darknet, backbones.MobileNetV2, backbones.ResNet),
    *(necks.CSPNeXtPAFPN, necks.FPN, necks.YOLOXPAFPN),
    dense_heads.YOLOXHead,
}
_FUSED_ACTIVATIONS = {Swish: "swish", nn.SiLU: "swish", nn.ReLU: "relu"}


def _takes_any_layout(part: Any) -> bool:
    return (
        type(part) in _ANY_LAYOUT
        and not getattr(part, "plugins", None)
        and not any(type(layer).__module__.startswith("mmcv.ops") for layer in part.modules())
    )


def _usual_layout(_part: nn.Module, _inputs: Any, features: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(level.contiguous() for level in features)


class _FusedConv(nn.Module):
    """A convolution with its batch norm and activation, as one call of oneDNN. A trace gets the plain layers."""

    def __init__(self, block: ConvModule) -> None:
        super().__init__()
        self.conv = fuse_conv_bn_eval(block.conv, block.norm)
        self.activate = nn.SiLU() if type(block.activate) is Swish else block.activate
        self._shape = self.conv.padding, self.conv.stride, self.conv.dilation, self.conv.groups

    def forward(self, features: Tensor) -> Tensor:
        if torch.jit.is_tracing() or torch.is_grad_enabled() or features.dtype != torch.float32:
            return self.activate(self.conv(features))
        fused, weights = torch.ops.mkldnn._convolution_pointwise, (self.conv.weight, self.conv.bias)
        return fused(features, *weights, *self._shape, _FUSED_ACTIVATIONS[type(self.activate)], [], "")


def _can_fuse(block: nn.Module) -> bool:
    return (
        type(block) is ConvModule
        and block.order == ("conv", "norm", "act")
        and (type(block.conv), type(block.norm)) == (nn.Conv2d, nn.BatchNorm2d)
        and type(getattr(block, "activate", None)) in _FUSED_ACTIVATIONS
        and not block.with_explicit_padding
    )


def optimize_for_cpu(model: nn.Module) -> None:
    """Run the leading parts of a model in evaluation mode in channels-last order, and fuse their layers."""
    last = None
    for name in ("backbone", "neck", "bbox_head"):
        part: Any = getattr(model, name, None)
        if not _takes_any_layout(part):
            if last is not None:
                last.register_forward_hook(_usual_layout)
            return
        for parent in list(part.modules()) if hasattr(torch.ops.mkldnn, "_convolution_pointwise") else ():
            for key, block in parent.named_children():
                if _can_fuse(block):
                    setattr(parent, key, _FusedConv(block))
        last = part.to(memory_format=torch.channels_last)
