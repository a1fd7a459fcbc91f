# FCOS R50-FPN 1x on COCO, as a LazyConfig, with CIoU
from detectron2.config import LazyCall as L

from ciou_plugin.detectron2 import CIoUFCOS, ClusterNMS, load_lazy_config

_base = load_lazy_config("detectron2::COCO-Detection/fcos_R_50_FPN_1x.py")
model, dataloader, train = _base.model, _base.dataloader, _base.train
optimizer, lr_multiplier = _base.optimizer, _base.lr_multiplier

model._target_ = CIoUFCOS
model.box_reg_loss_type = "ciou"
model.nms = L(ClusterNMS)(criterion="ciou", decay="excess", merge_threshold=0.6, merge_power=2.5)
