import copy
import math
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mmdet.models.dense_heads import AnchorFreeHead, RetinaHead, SSDHead
from mmdet.registry import MODELS
from mmengine import Config

from ciou_plugin.errors import UserError
from ciou_plugin.hosts.swap import Swap
from ciou_plugin.mmdet.config.reading import ZOO, read_file, settings
from ciou_plugin.mmdet.config.report import report
from ciou_plugin.mmdet.config.swap import apply_swap
from ciou_plugin.mmdet.config.writing import literal
from ciou_plugin.ops.options import RECIPE_NMS, NMSOptions
from tests.configs import changed
from tests.mmdet.shrunken import stock
from tools.sweep import ADAPTED, sweep

SWAP = Swap("ciou", nms="ours")

ROOT = Path(__file__).parents[3]
RECIPES = ROOT / "configs" / "mmdet"
COCO_RECIPES = [path for path in sorted(RECIPES.glob("*_ciou.py")) if not path.name.startswith(("small", "_"))]
ATSS, RETINA = "atss/atss_r50_fpn_1x_coco", "retinanet/retinanet_r50_fpn_1x_coco"
CASCADE, DINO = "cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco", "dino/dino-4scale_r50_8xb2-12e_coco"
YOLOX, YOLACT = "yolox/yolox_nano_8xb8-300e_coco", "yolact/yolact_r50_1xb8-55e_coco"
SSD, YOLO = "ssd/ssd300_coco", "yolo/yolov3_d53_8xb8-320-273e_coco"
OUR_NMS = dict(type="ClusterNMS", **RECIPE_NMS.in_effect())


def differing(first, second):
    first, second = settings(first), settings(second)
    return {key for key in first.keys() | second.keys() if first.get(key, ...) != second.get(key, ...)}


def test_a_sample_of_the_hosts_configs_is_adapted_or_refused_with_a_reason():
    outcomes = sweep(every=16)
    assert {name: outcome.detail for name, outcome in outcomes.items() if outcome.result == "FAULT"} == {}
    coco = [outcome.result in ADAPTED.values() for outcome in outcomes.values() if outcome.counts]
    assert len(coco) > 20 and sum(coco) >= 0.9 * len(coco)


@pytest.mark.parametrize("path", COCO_RECIPES, ids=lambda path: path.stem)
def test_recipes_are_what_adapt_makes_of_their_bases(path):
    for loss in ("ciou", "giou"):
        expected = read_file(Config._get_base_files(str(path))[0])
        apply_swap(expected, Swap(loss, nms=RECIPE_NMS))
        recipe = read_file(str(path.with_name(path.name.replace("ciou", loss))))
        assert all(".nms." in key or "custom_imports" in key for key in differing(recipe, expected))
        assert report(recipe) == report(expected)


@pytest.mark.parametrize("name", [RETINA, CASCADE, YOLOX, YOLO, SSD, YOLACT, "vfnet/vfnet_r50_fpn_1x_coco"])
def test_the_baseline_differs_in_the_loss_type_alone(name):
    keys = differing(stock(name, SWAP), stock(name, Swap("giou", nms=RECIPE_NMS)))
    assert keys and all(key.endswith(("loss_bbox.type", "loss_bbox_refine.type")) for key in keys)


@pytest.mark.parametrize("name", [RETINA, CASCADE, YOLOX, YOLO, SSD, YOLACT, DINO])
def test_swapping_an_adapted_config_equals_swapping_the_stock_one(name):
    original = stock(name)
    cfg = stock(name, Swap("ciou-ungated", nms=NMSOptions(criterion="diou", decay="overlap", sigma=0.5)))
    for swap in [Swap(loss, 3.0, RECIPE_NMS) for loss in ("diou", "giou", "iou", "ciou-ungated", "ciou")]:
        expected = copy.deepcopy(original)
        apply_swap(expected, swap)
        apply_swap(cfg, swap)
        assert not differing(cfg, expected)


def test_every_cascade_stage_changes_and_the_rpn_does_not():
    config = changed(f"mmdet::{CASCADE}", swap=SWAP)
    cfg, lines = config.cfg, config.changes
    for head in cfg.model.roi_head.bbox_head:
        assert head.reg_decoded_bbox and head.loss_bbox == dict(type="CompleteIoULoss", loss_weight=12.0)
    assert cfg.model.test_cfg.rcnn.nms == OUR_NMS
    assert not [key for key in differing(cfg, stock(CASCADE)) if "rpn" in key]
    assert sum("The weight 12 follows" in line for line in lines) == 1


def test_yolox_keeps_its_sum_and_augmentation_does_not_decay_twice():
    cfg = stock(YOLOX, SWAP)
    assert cfg.model.bbox_head.loss_bbox == dict(type="CompleteIoULoss", reduction="sum", loss_weight=5.0)
    assert cfg.tta_model.tta_cfg.nms == dict(
        type="ClusterNMS", **RECIPE_NMS.without("decay").in_effect() | dict(iou_threshold=0.65)
    )


def test_a_new_weight_keeps_the_ratio_of_vfnets_two_losses():
    head = stock("vfnet/vfnet_r50_fpn_1x_coco", Swap("ciou", 3.0)).model.bbox_head
    assert (head.loss_bbox.loss_weight, head.loss_bbox_refine.loss_weight) == (3.0, 4.0)


def test_detr_keeps_l1_and_matches_by_the_new_loss():
    cfg = stock(DINO)
    lines = apply_swap(cfg, Swap("diou", nms=RECIPE_NMS))
    assert cfg.model.bbox_head.loss_bbox.type == "L1Loss" and cfg.model.bbox_head.loss_iou.kind == "diou"
    assert cfg.model.train_cfg.assigner.match_costs[2] == dict(type="CompleteIoUCost", kind="diou", weight=2.0)
    assert "The NMS stays as it is: DINOHead predicts without NMS." in lines
    assert report(cfg).final is None


def test_paa_does_not_merge_twice():
    assert stock("paa/paa_r50_fpn_1x_coco", SWAP).model.test_cfg.nms == dict(
        type="ClusterNMS", **RECIPE_NMS.without("merge_threshold").in_effect()
    )


def test_the_users_nms_choices_are_kept():
    cfg = stock(ATSS)
    cfg.model.test_cfg.update(nms=dict(class_agnostic=True, max_num=7))
    apply_swap(cfg, SWAP)
    assert cfg.model.test_cfg.nms == dict(OUR_NMS, class_agnostic=True, max_num=7)


def test_nms_only_leaves_training_alone():
    keys = differing(stock(RETINA, Swap(nms=RECIPE_NMS)), stock(RETINA))
    assert keys and all(key.startswith(("model.test_cfg.", "tta_model.", "custom_imports.")) for key in keys)


@pytest.mark.parametrize(
    ("name", "swap", "reason"),
    [
        ("solov2/solov2_r50_fpn_1x_coco", SWAP, "SOLOV2Head predicts masks without boxes"),
        (DINO, Swap(nms=RECIPE_NMS), "DINOHead predicts without NMS"),
        ("foveabox/fovea_r50_fpn_4xb4-1x_coco", Swap("giou", nms="stock"), "FoveaHead regresses encoded"),
        (SSD, Swap(loss_weight=2.0), "no model.bbox_head.loss_bbox to weigh"),
    ],
)
def test_a_detector_that_takes_nothing_is_refused_unchanged(name, swap, reason):
    cfg = stock(name)
    with pytest.raises(UserError, match=reason):
        apply_swap(cfg, swap)
    assert not differing(cfg, stock(name))


def test_a_head_is_judged_by_its_base_classes():
    MODELS.register_module(module=type("Mine", (RetinaHead,), {}), force=True)
    MODELS.register_module(module=type("OwnLoss", (SSDHead,), dict(loss_by_feat=lambda self: None)), force=True)
    MODELS.register_module(module=type("Novel", (AnchorFreeHead,), {}), force=True)
    cfg = stock(RETINA)
    cfg.model.bbox_head.type = "Mine"
    del cfg.model.bbox_head["loss_bbox"]  # the constructor's default counts
    apply_swap(cfg, SWAP)
    assert cfg.model.bbox_head.reg_decoded_bbox and cfg.model.bbox_head.loss_bbox.loss_weight == 2.0
    for name, reason in [("OwnLoss", "loss_by_feat of its own"), ("Novel", "offsets"), ("Unknown", "custom_imports")]:
        cfg = stock(RETINA)
        cfg.model.bbox_head.type = name
        with pytest.raises(UserError, match=reason):
            apply_swap(cfg, Swap("ciou"))


@pytest.mark.parametrize("name", [YOLOX, CASCADE, YOLACT, "faster_rcnn/faster-rcnn_r50_fpn_soft-nms_1x_coco"])
def test_the_stock_nms_comes_back_after_a_dump(name, tmp_path):
    (tmp_path / "dump.py").write_text(stock(name, Swap(nms=RECIPE_NMS)).pretty_text)
    cfg = read_file(str(tmp_path / "dump.py"))
    assert (
        report(cfg).final.stock_threshold
        == report(stock(name)).final.stock_threshold
        == (0.65 if name == YOLOX else 0.5)
    )
    apply_swap(cfg, Swap(nms=NMSOptions(iou_threshold=0.3)))
    apply_swap(cfg, Swap(nms="stock"))
    left = {key for key in differing(cfg, stock(name)) if "stock_nms" not in key and "custom_imports" not in key}
    assert left == ({"model.bbox_head.type", "model.test_cfg.nms"} if name == YOLACT else set())


def test_the_stock_nms_of_a_config_written_by_hand_is_found_in_its_base(tmp_path):
    nms = "model = dict(test_cfg=dict(nms=dict(_delete_=True, type='ClusterNMS')))"
    (tmp_path / "first.py").write_text(f"_base_ = {str(ZOO / ATSS)!r} '.py'\n{nms}\n")
    (tmp_path / "second.py").write_text("_base_ = ['first.py']\n")
    cfg = read_file(str(tmp_path / "second.py"))
    apply_swap(cfg, Swap(nms="stock"))
    assert cfg.model.test_cfg.nms == dict(type="nms", iou_threshold=0.6)


@pytest.mark.parametrize("name", [ATSS, "gn+ws/faster-rcnn_r50_fpn_gn-ws-all_1x_coco"])
def test_a_zoo_name_gives_a_short_config_that_holds_the_options(name, tmp_path):
    options = ("train_cfg.max_epochs=2", "work_dir=é {{fileDirname}}", "param_scheduler.1.milestones=[1]")
    config, output = changed(f"mmdet::{name}", options, SWAP), tmp_path / "out.py"
    config.save(output)
    written = changed(output)
    assert all("nms." in key or key.endswith(".kind") for key in differing(written.cfg, config.cfg))
    assert written.detector == config.detector
    assert len(output.read_text().splitlines()) < 50


def test_a_line_that_the_user_adds_to_a_written_config_keeps_our_loss_and_nms(tmp_path):
    config = changed(f"mmdet::{ATSS}", swap=SWAP)
    output = config.save(tmp_path / "out.py")
    output.write_text(output.read_text() + "model = dict(bbox_head=dict(num_classes=3))\n")
    edited = changed(output)
    assert edited.detector == config.detector and edited.cfg.model.bbox_head.num_classes == 3


def test_a_written_config_is_one_of_several_bases_and_leaves_its_own_base_as_it_was(tmp_path):
    """All is read by MMEngine alone, in one process, where an edit in place could reach a later reading."""
    (tmp_path / "notes.py").write_text("work_dir = 'mine'\n")
    (tmp_path / "base.py").write_text(f"_base_ = ['mmdet::{YOLOX}.py', 'notes.py']\n")
    before = Config.fromfile(tmp_path / "base.py")
    config = changed(tmp_path / "base.py", ["val_dataloader.batch_size=3", "param_scheduler.0.end=2"], SWAP)
    written = Config.fromfile(config.save(tmp_path / "out.py"))
    assert report(written) == config.detector and written.param_scheduler[0].end == 2
    assert (written.val_dataloader.batch_size, written.test_dataloader.batch_size) == (3, 8)  # one dict in the base

    (tmp_path / "seed.py").write_text("randomness = dict(seed=1)\n")
    (tmp_path / "top.py").write_text("_base_ = ['seed.py', 'out.py']\nmodel = dict(bbox_head=dict(num_classes=3))\n")
    top = Config.fromfile(tmp_path / "top.py")
    assert differing(top, written) == {"randomness.seed", "model.bbox_head.num_classes"}
    assert not differing(Config.fromfile(tmp_path / "out.py"), written)
    assert not differing(Config.fromfile(tmp_path / "base.py"), before)


@pytest.mark.parametrize("output", ["out.py", "mine/out.py", "a/b/c/d/out.py", "link/out.py"])
def test_a_config_on_a_relative_path_loads_from_anywhere_and_keeps_custom_imports(output, tmp_path, monkeypatch):
    for folder in ("configs", "far/away"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "far/away")
    (tmp_path / "configs/base.py").write_text(f"_base_ = '{ZOO / ATSS}.py'\ncustom_imports = dict(imports='json')\n")
    monkeypatch.chdir(tmp_path)
    changed("configs/base.py", swap=SWAP).save(Path(output))
    monkeypatch.chdir(ZOO)
    assert read_file(str((tmp_path / output).resolve())).custom_imports.imports == ["json", "ciou_plugin.mmdet"]


def test_the_source_is_never_overwritten(tmp_path):
    source = Path(shutil.copy(RECIPES / "atss_ciou.py", tmp_path))
    with pytest.raises(UserError, match="builds on"):
        changed(str(source), swap=SWAP).save(source)


def test_a_config_that_imports_its_classes_is_written_out_whole(tmp_path):
    source = tmp_path / "lazy.py"
    source.write_text(
        "from mmcv.ops import nms\n"
        "from mmdet.models import AnchorFreeHead, RetinaHead, RetinaNet\n"
        "head = dict(type=RetinaHead, num_classes=2, in_channels=8)\n"
        "model = dict(type=RetinaNet, bbox_head=head, test_cfg=dict(nms=dict(type=nms, iou_threshold=0.5)))\n"
    )
    changed(str(source), swap=SWAP).save(tmp_path / "out.py")
    cfg = read_file(str(tmp_path / "out.py"))
    head = MODELS.build(cfg.model.bbox_head)
    assert type(head.loss_bbox).__name__ == "CompleteIoULoss" and report(cfg).final.ours == RECIPE_NMS
    assert cfg.model.test_cfg.stock_nms == dict(type="nms", iou_threshold=0.5)


PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(st.recursive(PLAIN, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner)))
def test_any_value_is_written_as_python_that_gives_it_back(value):
    assert eval(literal(value, 100), {"inf": math.inf}) == value


def test_settings_of_the_hosts_own_test_loop_are_named_as_unused(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(
        f"_base_ = 'mmdet::{YOLOX}.py'\n"
        "val_dataloader = dict(dataset=dict(indices=9))\n"
        "default_hooks = dict(visualization=dict(draw=True))\n"
    )
    indices, drawing = changed(str(path)).summary.remarks
    assert "indices in val_dataloader" in indices
    assert "`show_dir`" in drawing


def test_an_infinite_setting_is_written_so_that_it_loads(tmp_path):
    key = "model.bbox_head.center_sample_radius"
    changed("mmdet/small_ciou", {key: math.inf}).save(tmp_path / "out.py")
    assert read_file(str(tmp_path / "out.py")).model.bbox_head.center_sample_radius == math.inf


def test_the_word_nan_in_a_path_leaves_a_config_that_the_host_can_dump(tmp_path):
    changed("mmdet/small_ciou", {"load_from": "/home/nan/w.pth"}).save(tmp_path / "out.py")
    read_file(str(tmp_path / "out.py")).dump(tmp_path / "dump.py")
    assert read_file(str(tmp_path / "dump.py")).load_from == "/home/nan/w.pth"


def test_a_setting_that_a_change_removes_is_named(tmp_path):
    path = changed("mmdet/small_ciou").with_loss("alpha-ciou").save(tmp_path / "alpha.py")
    [line] = changed(str(path)).with_loss("ciou").changes
    assert "power=unset (was 3.0)" in line
