"""Checkpoints and configs as the hosts' model zoos have them."""

import pytest
import torch

import ciou_plugin as ciou
from ciou_plugin.data.categories import match_names
from ciou_plugin.engine.weights import zoo_weights
from ciou_plugin.errors import UserError


@pytest.mark.host("mmdet")
def test_layers_that_only_training_uses_never_stop_a_prediction(tmp_path):
    from mmdet.registry import MODELS
    from mmengine.registry import DefaultScope

    options = {"model.backbone.depth": 18, "model.neck.in_channels": [64, 128, 256, 512]}
    config = ciou.load_config("mmdet/yolact_ciou", options)
    with DefaultScope.overwrite_default_scope("mmdet"):
        state = MODELS.build(config.copy().cfg.model).state_dict()
    zoo = {key.replace("mask_head.segm_branch.", "segm_head."): value for key, value in state.items()}
    assert zoo.keys() != state.keys()
    torch.save({"state_dict": zoo}, tmp_path / "zoo.pth")
    loaded = ciou.load(config, tmp_path / "zoo.pth").predictor.model.state_dict()
    assert all(torch.equal(loaded[key], state[key]) for key in zoo.keys() & state.keys())
    torch.save({key: value for key, value in zoo.items() if "protonet" not in key}, tmp_path / "less.pth")
    with pytest.raises(UserError, match=r"another model .*protonet"):
        ciou.load(config, tmp_path / "less.pth")


@pytest.mark.host("mmdet")
@pytest.mark.host("detectron2")
def test_mmdetections_spelling_of_lvis_matches_lvis():
    from detectron2.data.datasets.lvis_v1_categories import LVIS_CATEGORIES
    from mmdet.datasets import LVISV1Dataset

    names = [each["name"] for each in sorted(LVIS_CATEGORIES, key=lambda each: each["id"])]
    assert match_names(LVISV1Dataset.METAINFO["classes"], names) == list(range(1203))


@pytest.mark.host("mmdet")
def test_the_zoo_lists_objects365():
    assert "obj365v1" in zoo_weights(ciou.load_config("mmdet::objects365/retinanet_r50_fpn_1x_objects365v1.py"))


@pytest.mark.host("detectron2")
def test_the_zoo_has_no_weights_for_another_backbone():
    assert zoo_weights(ciou.load_config("detectron2/small_mask_ciou")) is None
    assert zoo_weights(ciou.load_config("detectron2/mask_rcnn_ciou")).endswith(".pkl")


@pytest.mark.host("mmdet")
def test_stored_names_that_outnumber_the_outputs_are_set_aside(tmp_path):
    from mmdet.registry import MODELS
    from mmengine.registry import DefaultScope

    config = ciou.load_config("mmdet/small_ciou", {"model.bbox_head.num_classes": 2})
    with DefaultScope.overwrite_default_scope("mmdet"):
        state = MODELS.build(config.copy().cfg.model).state_dict()
    torch.save({"state_dict": state, "meta": {"CLASSES": tuple("abcde")}}, tmp_path / "old.pth")
    assert ciou.load(config, tmp_path / "old.pth", classes=["bolt", "nut"]).classes == ("bolt", "nut")
