# FCOS R50-FPN 1x on COCO, as a LazyConfig, with GIoU
from .fcos_ciou import dataloader, lr_multiplier, model, optimizer, train

__all__ = ["dataloader", "lr_multiplier", "model", "optimizer", "train"]

model.box_reg_loss_type = "giou"
