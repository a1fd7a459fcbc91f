"""What a comparison would train, and where. Nothing is trained here."""

from pathlib import Path

import pytest

from ciou_plugin import compare
from ciou_plugin.data.layout import DataSpec
from ciou_plugin.engine.data import load_splits
from ciou_plugin.errors import UserError
from ciou_plugin.experiments.compare.plan import Design, Model, make_plan
from ciou_plugin.experiments.compare.rows import Row
from ciou_plugin.hosts.discovery import resolve
from ciou_plugin.ops.options import RECIPE_NMS
from tests.configs import changed


@pytest.fixture
def folders(small):
    splits = load_splits(small.config(), DataSpec(small.folder))

    def of_two_seeds(config):
        row = Row(Model("Row", "row", config), Design(), splits, Path())
        return {row.folders(seed)[0] for seed in range(2)}

    return of_two_seeds


def test_a_changed_config_names_other_folders(small, folders):
    assert len(folders(small.config()) | folders(small.config()) | folders(small.config(lr=0.5))) == 4


def test_new_initial_weights_under_an_old_name_get_other_folders(small, folders, tmp_path):
    start = tmp_path / "init.pth.tar"
    config = changed(small.config().source, (f"{'load_from' if small.host == 'mmdet' else 'MODEL.WEIGHTS'}={start}",))
    start.write_bytes(b"old")
    before = folders(config)
    start.write_bytes(b"new")
    assert not before & folders(config)


@pytest.mark.slow
@pytest.mark.guard
def test_each_loss_meets_giou_at_its_own_weight_and_the_original(small):
    plan = make_plan([small.config()], Design(also=("EIoU", "original"), loss_weight=(5.0, 1.0)))
    titles = [model.title for model in plan.models for _ in model.configs]
    assert [(titles[each.candidate], titles[each.baseline]) for each in plan.contrasts if each.topic == "Loss"] == [
        *((f"{loss} ×{weight}", f"GIoU ×{weight}") for weight in (1, 5) for loss in ("CIoU", "EIoU")),
        *((f"{loss} ×{weight}", "Original loss") for weight in (1, 5) for loss in ("CIoU", "EIoU")),
    ]
    assert len({config.text for model in plan.models for config in model.configs}) == 14


def test_a_stock_config_gets_the_recipes_nms_under_its_own_threshold_and_cap(small):
    name = {"mmdet": "atss/atss_r50_fpn_1x_coco.py", "detectron2": "COCO-Detection/retinanet_R_50_FPN_1x.yaml"}
    stock, ours = (
        config.checked().detector
        for config in make_plan([changed(f"{small.host}::{name[small.host]}")], Design()).models[1].configs
    )
    assert (stock.final.ours, ours.final.ours) == (None, RECIPE_NMS)
    assert (stock.score_threshold, stock.cap) == (ours.score_threshold, ours.cap) == (0.05, 100)


@pytest.mark.parametrize("jobs", [0, -1, 1.5])
def test_a_wrong_number_of_jobs_is_refused(jobs):
    with pytest.raises(UserError, match="`jobs` is"):
        compare("small_ciou", jobs=jobs)


def test_an_unknown_loss_is_refused(small):
    with pytest.raises(UserError, match="NoSuchLoss"):
        make_plan([small.config()], Design(also=("NoSuchLoss",)))


@pytest.mark.host("mmdet")
def test_an_option_of_the_loss_is_honoured_where_it_can_be_or_else_refused():
    gate = "model.bbox_head.loss_bbox.aspect_gate"
    plan = make_plan([changed(resolve("mmdet/small_ciou"), (f"{gate}=0.3",))], Design())
    assert plan.models[1].config.checked().detector.losses[0].loss.settings == {"aspect_gate": 0.3}
    assert plan.remarks == [f"The option {gate} applies only to CIoU (aspect_gate=0.3)."]
    weighted = changed(resolve("mmdet/small_ciou"), ("model.bbox_head.loss_bbox.loss_weight=3",))
    with pytest.raises(UserError, match="would have no effect"):
        make_plan([weighted], Design(loss_weight=(1.0,)))


@pytest.mark.host("mmdet")
def test_configs_whose_thresholds_differ_are_said_to(tmp_path):
    base = resolve("mmdet/small_ciou")
    (tmp_path / "strict.py").write_text(f"_base_ = {base!r}\nmodel = dict(test_cfg=dict(score_thr=0.3))\n")
    plan = make_plan([changed(base), changed(str(tmp_path / "strict.py"))], Design(also=("siou",)))
    assert [model.title for model in plan.models] == ["small_ciou", "strict", "small_ciou with SIoU"]
    assert "small_ciou 0.05, strict 0.3" in plan.remarks[0]


@pytest.mark.slow
@pytest.mark.host("mmdet")
def test_a_detector_with_no_nms_is_compared_on_its_loss_alone():
    plan = make_plan([changed("mmdet::detr/detr_r50_8xb2-150e_coco.py")], Design())
    assert ([len(model.configs) for model in plan.models], len(plan.contrasts)) == ([1, 1], 1)


@pytest.mark.slow
@pytest.mark.host("mmdet")
def test_a_detector_that_takes_no_iou_loss_is_refused():
    with pytest.raises(UserError, match="loss"):
        make_plan([changed("mmdet::foveabox/fovea_r50_fpn_4xb4-1x_coco.py")], Design())
