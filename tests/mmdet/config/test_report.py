"""Configs written by hand: what they are found to hold, and what is refused, in the host's own tools too."""

import subprocess
import sys

import pytest
from mmdet.apis import init_detector
from mmdet.models.losses import GIoULoss
from mmdet.registry import MODELS

from ciou_plugin.errors import UserError
from ciou_plugin.hosts.swap import Swap
from ciou_plugin.mmdet import CompleteIoULoss
from ciou_plugin.mmdet.config.reading import ZOO, read_file
from ciou_plugin.mmdet.config.swap import apply_swap
from tests.configs import changed
from tests.mmdet.shrunken import build, shrink, stock

NMS = 'nms=dict(_delete_=True, type="ClusterNMS")'
YOLOX, FCOS = "yolox/yolox_nano_8xb8-300e_coco", "fcos/fcos_r50-caffe_fpn_gn-head_1x_coco"


def by_hand(folder, base, *lines):
    path = folder / "mine.py"
    head = [f"_base_ = '{ZOO / base}.py'", "custom_imports = dict(imports=['ciou_plugin.mmdet'])"]
    path.write_text("\n".join([*head, *lines]))
    return str(path)


@pytest.mark.parametrize(
    ("base", "line", "message"),
    [
        ("faster_rcnn/faster-rcnn_r50_fpn_1x_coco", f"test_cfg=dict({NMS})", "move it to model.test_cfg.rcnn.nms"),
        ("cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco", f"test_cfg=dict({NMS})", "move it to model.test_cfg.rcnn.nms"),
        (FCOS, f"test_cfg=dict(rcnn=dict({NMS}))", "move it to model.test_cfg.nms"),
        (FCOS, f"bbox_head=dict(test_cfg=dict({NMS}))", "move it to model.test_cfg.nms"),
        ("yolact/yolact_r50_1xb8-55e_coco", f"test_cfg=dict({NMS})", "CompleteIoUYOLACTHead"),
        ("detr/detr_r50_8xb2-150e_coco", f"test_cfg=dict({NMS})", "predicts without NMS"),
        ("centernet/centernet_r18_8xb16-crop512-140e_coco", f"test_cfg=dict({NMS})", "predicts without NMS"),
        ("sparse_rcnn/sparse-rcnn_r50_fpn_1x_coco", f"test_cfg=dict({NMS})", "predicts without NMS"),
        ("solov2/solov2_r50_fpn_1x_coco", f"test_cfg=dict({NMS})", "masks without boxes"),
        (YOLOX, "bbox_head=dict(loss_bbox=dict(_delete_=True, type='CompleteIoULoss'))", "'sum', loss_weight=5.0"),
        (
            "fsaf/fsaf_r50_fpn_1x_coco",
            "bbox_head=dict(loss_bbox=dict(_delete_=True, type='CompleteIoULoss'))",
            "'none'",
        ),
    ],
)
def test_a_setting_that_would_silently_go_wrong_is_refused_by_us_and_by_the_host(base, line, message, tmp_path):
    config = by_hand(tmp_path, base, f"model = dict({line})")
    with pytest.raises(UserError, match=message):
        changed(config).checked()
    with pytest.raises(UserError, match=message):
        init_detector(config, device="cpu")


def test_a_gaussian_soft_nms_is_the_stock_nms_and_is_held_to_the_threshold(tmp_path):
    soft = "dict(_delete_=True, type='soft_nms', method='gaussian', sigma=0.5)"
    config = changed(by_hand(tmp_path, FCOS, f"model = dict(test_cfg=dict(nms={soft}))"))
    theirs, ours = config.nms_pair()
    assert theirs.detector.final.stock == ours.detector.final.stock == "soft_nms" and ours.detector.final.ours
    assert "model.test_cfg.nms.min_score = 0.05" in theirs.text


def test_a_registered_loss_goes_in_by_its_class_name():
    head = build(shrink(stock(YOLOX, Swap("SIoULoss")))).bbox_head
    assert (type(head.loss_bbox).__name__, head.loss_bbox.reduction, head.loss_bbox.loss_weight) == (
        "SIoULoss",
        "sum",
        5,
    )


def test_a_config_of_mmdetection_2_is_named_as_one(tmp_path, command):
    path = tmp_path / "old.py"
    path.write_text(f"_base_ = '{ZOO}/_base_/models/retinanet_r50_fpn.py'\ndata = dict(samples_per_gpu=2)\n")
    assert "MMDetection 2.x" in command("adapt", path, "-o", tmp_path / "ours.py", refused=True)
    assert "MMDetection 2.x" in command("train", path, "--data", tmp_path, refused=True)


def test_a_written_config_has_the_datas_classes(tmp_path):
    changed(f"mmdet::{YOLOX}", swap=Swap(nms="ours")).with_classes(["a", "b", "c"]).save(tmp_path / "out.py")
    model = init_detector(str(tmp_path / "out.py"), device="cpu")
    assert model.bbox_head.num_classes == 3
    assert read_file(str(tmp_path / "out.py")).test_dataloader.dataset.metainfo.classes == ("a", "b", "c")


TOOLBOX = """
from mmdet.models import FCOS, FCOSHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmengine.registry import MODELS as ROOT, Registry
import torch

MODELS = Registry("model", parent=ROOT, scope="my_toolbox")
MODELS.register_module("ToolboxDetector", module=FCOS)
MODELS.register_module("ToolboxHead", module=FCOSHead)
MODELS.register_module("NovelHead", module=type("NovelHead", (BaseDenseHead,), {}))
MODELS.register_module("IoULoss", module=type("IoULoss", (torch.nn.Module,), {}))
"""
IN_A_NEW_PROCESS = """
from pathlib import Path
from mmengine import Config, DefaultScope, MODELS
from ciou_plugin import load_config

DefaultScope.get_instance("test", scope_name="my_toolbox")
for loss in ("ciou", "giou"):
    load_config("mine.py").adapted(loss).save(Path(f"{loss}.py"))
    model = Config.fromfile(f"{loss}.py").model
    print(type(MODELS.build(model.bbox_head.loss_bbox)).__name__, model.test_cfg.nms.type)
print(*load_config("mine.py", {"model.bbox_head.type": "NovelHead"}).adapted().changes)
"""


def test_types_are_looked_up_in_the_configs_scope(tmp_path):
    (tmp_path / "my_toolbox.py").write_text(TOOLBOX)
    (tmp_path / "mine.py").write_text(
        f"_base_ = '{ZOO / FCOS}.py'\ndefault_scope = 'my_toolbox'\ncustom_imports = dict(imports=['my_toolbox'])\n"
        "model = dict(type='ToolboxDetector', bbox_head=dict(type='ToolboxHead'))\n"
    )
    done = subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *_, ciou, giou, novel = (line for line in done.stdout.splitlines() if "WARNING" not in line)
    assert (ciou, giou) == ("CompleteIoULoss ClusterNMS", "GIoULoss ClusterNMS")
    assert "ClusterNMS" in novel and "The loss stays as it is: NovelHead is of no known family" in novel


@pytest.mark.parametrize(("base", "loss"), [(CompleteIoULoss, "ciou"), (GIoULoss, "giou")])
def test_a_users_subclass_of_a_loss_does_not_pass_for_that_loss(base, loss):
    MODELS.register_module("Derived", module=type("Derived", (base,), {}), force=True)
    cfg = stock(FCOS, Swap("Derived"))
    apply_swap(cfg, Swap(loss))
    assert cfg.model.bbox_head.loss_bbox.type == base.__name__


@pytest.mark.parametrize("nms", ["type='nms', score_threshold=0.3", "type='soft_nms', min_score=0.3"])
def test_a_cut_in_the_hosts_nms_binds_ours_too(nms, tmp_path):
    config = changed(by_hand(tmp_path, FCOS, f"model = dict(test_cfg=dict(nms=dict({nms})))"))
    assert changed(config.source, swap=Swap(nms="ours")).checked().detector.final.ours.min_score == 0.3
    assert [each.checked().detector.score_threshold for each in config.nms_pair()] == [0.3, 0.3]


@pytest.mark.parametrize(
    ("base", "option", "message"),
    [
        (FCOS, "model.test_cfg.iou_threshold=0.1", "did you mean model.test_cfg.nms.iou_threshold"),
        (FCOS, "model.test_cfg.score_threshold=0.5", "did you mean model.test_cfg.score_thr"),
        (FCOS, "model.test_cfg.conf_thr=0.5", "nothing reads that key"),
        (FCOS, "model.test_cfg.score_thr=abc", "give a number"),
        (YOLOX, "model.test_cfg.max_per_img=3", "nms.max_num"),
        (FCOS, "model.bbox_head.loss_bbox.type=CompleteIoULoss model.bbox_head.loss_bbox.kind=foo", "called 'foo'"),
    ],
)
def test_an_option_that_would_not_act_is_refused(base, option, message):
    with pytest.raises(UserError, match=message):
        changed(f"mmdet::{base}", tuple(option.split())).checked()


def test_a_new_test_setting_that_the_head_reads_is_taken():
    assert "min_bbox_size = 4" in changed(f"mmdet::{YOLOX}", ("model.test_cfg.min_bbox_size=4",)).checked().text
