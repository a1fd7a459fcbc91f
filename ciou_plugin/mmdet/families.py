"""What each family of heads can take. A head belongs to the first family among its base classes."""

from dataclasses import dataclass

from mmdet.models import BaseMOTModel, Detectron2Wrapper, SemiBaseDetector
from mmdet.models import dense_heads as dense
from mmdet.models import roi_heads as roi
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.dense_heads.base_mask_head import BaseMaskHead
from mmdet.models.roi_heads.bbox_heads import MultiInstanceBBoxHead

from ciou_plugin.hosts.detector import RCNN_CAVEAT, Weight

ROI = Weight(12.0, "MMDetection's own Faster R-CNN CIoU config", RCNN_CAVEAT)
DENSE = Weight(2.0, "the IoU loss of ATSS and GFL")
PROPOSALS = Weight(10.0, "the IoU loss of Cascade RPN", RCNN_CAVEAT)
MULTIBOX = Weight(5.0, "the CIoU authors' SSD")
YOLO = Weight(5.0, "the IoU loss of YOLOX")


@dataclass(frozen=True)
class Family:
    """Each `no_` field, where set, is the reason, worded to follow the class's name."""

    losses: tuple[str, ...] = ("loss_bbox",)  # the keys of its box losses
    needs_flag: bool = False  # its loss sees boxes only with reg_decoded_bbox=True
    weight: Weight = DENSE
    matches: bool = False  # it pairs predictions with objects by a cost that mirrors the loss
    reduction: str | None = None  # the one that its loss must have, as the head reduces the result itself
    capped: bool = True  # it keeps at most max_per_img boxes
    no_loss: str = ""
    no_nms: str = ""
    no_decay: str = ""


ENCODED = "regresses encoded offsets one by one, which an IoU loss cannot replace"
NO_NMS = "predicts without NMS"
NO_BOXES = "predicts masks without boxes"
UNKNOWN = "derives from none of MMDetection's box heads"
OWN_NMS = "runs a set NMS of its own"
IGNORING_NMS = (NO_NMS, NO_BOXES, OWN_NMS)  # the heads with these reasons never run the `nms` of their test_cfg
MASKS_ONLY = Family(no_loss=NO_BOXES, no_nms=NO_BOXES)
OFFSETS_ONLY = Family(no_loss=ENCODED)
OTHER_DENSE = Family()  # takes an IoU loss only where it has one already, which shows that it regresses boxes
RPN = Family(needs_flag=True, weight=PROPOSALS, no_nms="makes proposals, whose NMS is left alone")
SET_PREDICTION = Family(("loss_iou",), matches=True, no_nms=NO_NMS)

HEADS: dict[type, Family] = {
    object: Family(no_loss=UNKNOWN, no_nms=UNKNOWN),
    BaseDenseHead: OTHER_DENSE,
    BaseMaskHead: MASKS_ONLY,
    dense.AnchorHead: Family(needs_flag=True),
    dense.CenterNetHead: Family(no_loss="regresses sizes and offsets apart", no_nms=NO_NMS),
    dense.CornerHead: Family(no_loss="regresses corners, not boxes"),
    dense.DDODHead: Family(),  # decodes its own targets, so the flag must stay off
    dense.DETRHead: SET_PREDICTION,
    dense.FCOSHead: Family(),
    dense.FoveaHead: OFFSETS_ONLY,
    dense.FreeAnchorRetinaHead: OFFSETS_ONLY,
    dense.FSAFHead: Family(needs_flag=True, reduction="none"),
    dense.GARPNHead: RPN,
    dense.GFLHead: Family(),
    dense.MaskFormerHead: MASKS_ONLY,
    dense.PISARetinaHead: OFFSETS_ONLY,
    dense.PISASSDHead: OFFSETS_ONLY,
    dense.RepPointsHead: Family(("loss_bbox_refine",)),  # its first boxes start as points, where IoU has no gradient
    dense.RPNHead: RPN,
    dense.SABLRetinaHead: OFFSETS_ONLY,
    dense.SSDHead: Family(needs_flag=True, weight=MULTIBOX),
    dense.VFNetHead: Family(("loss_bbox", "loss_bbox_refine")),
    dense.YOLACTHead: Family(needs_flag=True, weight=MULTIBOX),
    dense.YOLOV3Head: Family(weight=YOLO),
    dense.YOLOXHead: Family(weight=YOLO, reduction="sum", capped=False),
    roi.BBoxHead: Family(needs_flag=True, weight=ROI),
    roi.DIIHead: SET_PREDICTION,
    MultiInstanceBBoxHead: Family(no_loss=ENCODED, no_nms=OWN_NMS),
    roi.SABLHead: OFFSETS_ONLY,
}

# What a part around the head rules out. Only the `no_` fields count here.
OWNERS: dict[type, Family] = {
    object: Family(),
    BaseMOTModel: Family(no_decay="would start tracks from the duplicates that decay keeps"),
    Detectron2Wrapper: Family(no_loss="wraps a Detectron2 model", no_nms="wraps a Detectron2 model"),
    SemiBaseDetector: Family(no_nms="also makes its training labels with that NMS"),
    roi.DynamicRoIHead: Family(no_loss="tunes smooth L1's beta as it trains, and takes no other loss"),
    roi.PISARoIHead: OFFSETS_ONLY,
    roi.TridentRoIHead: Family(no_decay="runs the NMS twice"),
}


def family_of(part: type, table: dict[type, Family]) -> Family:
    return next(table[base] for base in part.__mro__ if base in table)
