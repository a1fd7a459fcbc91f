"""Layers for the recipes: a ResNet that is both shallow and narrow, which YAML configs lack, and a group norm."""

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, ResNet
from detectron2.modeling.backbone.resnet import BasicBlock, BasicStem
from torch import nn


@BACKBONE_REGISTRY.register()
def build_small_resnet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """A ResNet of one basic block a stage, cut after the last of `OUT_FEATURES`, under an FPN with no extra level."""
    resnet, fpn = cfg.MODEL.RESNETS, cfg.MODEL.FPN
    widths = [resnet.STEM_OUT_CHANNELS, *(resnet.RES2_OUT_CHANNELS * 2**stage for stage in range(4))]
    stages = [
        [BasicBlock(widths[stage], widths[stage + 1], stride=2 if stage else 1, norm=resnet.NORM)] for stage in range(4)
    ]
    stem = BasicStem(input_shape.channels, widths[0], resnet.NORM)
    body = ResNet(stem, stages, out_features=resnet.OUT_FEATURES, freeze_at=cfg.MODEL.BACKBONE.FREEZE_AT)
    return FPN(body, fpn.IN_FEATURES, fpn.OUT_CHANNELS, norm=fpn.NORM, fuse_type=fpn.FUSE_TYPE)


def group_norm(channels: int) -> nn.Module:
    """Detectron2's "GN". Its release 0.6 tries that on one channel in a dense head, which torch now refuses."""
    return nn.GroupNorm(32 if channels > 1 else 1, channels)
