"""The lines that the manual tells users to copy."""

import re
from pathlib import Path

import numpy as np
import pytest
from detectron2.config import LazyConfig, instantiate
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultPredictor, DefaultTrainer

from ciou_plugin.detectron2 import CIoUOutputLayers
from ciou_plugin.hosts.recipes import FOLDER
from ciou_plugin.ops.options import RECIPE_NMS
from tests.configs import changed
from tests.detectron2 import models

PAGE = (Path(__file__).parents[2] / "docs" / "detectron2.md").read_text(encoding="utf-8")
TRAIN_NET, LAZY_CONFIG = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
(YAML,) = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)


def run_train_net_lines(config):
    names = {}
    exec(TRAIN_NET.replace('"ours.yaml"', repr(str(config))), names)
    return names["cfg"]


def test_the_lines_for_train_net_train_and_predict_with_detectron2s_own_classes(scenes, tmp_path):
    (tmp_path / "ours.yaml").write_text(YAML)
    cfg = run_train_net_lines(tmp_path / "ours.yaml")
    for key, value in models.config("faster_rcnn").edits.items():
        cfg.merge_from_list([key, value])
    register_coco_instances("manual", {}, str(scenes / "train.json"), str(scenes / "images"))
    cfg.merge_from_list(["DATASETS.TRAIN", ["manual"], "DATASETS.TEST", [], "MODEL.ROI_HEADS.NUM_CLASSES", 3])
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "OUTPUT_DIR", str(tmp_path), "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.0])
    cfg.freeze()

    class Trainer(DefaultTrainer):
        def build_writers(self):
            return []  # TensorBoard takes seconds to import

    trainer = Trainer(cfg)
    trainer.train()
    assert 0 < trainer.storage.history("loss_box_reg").latest() < 10
    cfg.merge_from_list(["MODEL.WEIGHTS", str(tmp_path / "model_final.pth")])
    predictor = DefaultPredictor(cfg)
    layers = predictor.model.roi_heads.box_predictor
    assert layers.box_loss is not None and layers.nms.options == RECIPE_NMS
    assert len(predictor(np.zeros((48, 64, 3), np.uint8))["instances"]) > 0


@pytest.mark.parametrize("recipe", sorted((FOLDER / "detectron2").glob("*.yaml")), ids=lambda path: path.stem)
def test_those_lines_load_every_recipe_from_any_folder(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_train_net_lines(recipe) == changed(str(recipe)).cfg


def test_the_lazy_config_loads_with_detectron2s_own_loader_and_with_ours(tmp_path):
    (tmp_path / "ours.py").write_text(LAZY_CONFIG)
    layers = instantiate(LazyConfig.load(str(tmp_path / "ours.py")).model.roi_heads.box_predictor)
    assert type(layers) is CIoUOutputLayers and layers.box_loss is not None and layers.nms.options == RECIPE_NMS
    assert changed(str(tmp_path / "ours.py")).summary.iou_types == ("bbox", "segm")
