"""Test pipelines whose boxes MMDetection itself would not bring back to the image."""

import json

import numpy as np
import PIL.Image
import pytest

import ciou_plugin as ciou
from ciou_plugin.data.shapes import generate
from tests.mmdet import shrunken


def with_steps(*steps):
    pipeline = [dict(type="LoadImageFromFile"), *steps, dict(type="PackDetInputs")]
    options = {f"{name}_dataloader.dataset.pipeline": pipeline for name in ("val", "test")}
    return ciou.load_config("mmdet/small_ciou", {**options, "model.test_cfg.score_thr": 0.0})


def resize(*scale):
    return dict(type="Resize", scale=scale, keep_ratio=False)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    import torch

    torch.save(shrunken.build(with_steps().cfg).state_dict(), path := tmp_path_factory.mktemp("weights") / "a.pth")
    return path


@pytest.mark.parametrize(
    ("steps", "alike"), [([resize(32, 24), resize(128, 96)], [resize(128, 96)]), ([], [resize(64, 48)])]
)
def test_boxes_are_in_the_images_pixels_after_any_number_of_resizes(steps, alike, weights):
    image = np.full((48, 64, 3), 200, np.uint8)  # which every resize leaves as it is
    found, expected = (ciou.load(with_steps(*each), weights).predict(image) for each in (steps, alike))
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=1e-4)
    assert found.boxes[:, 2].max() > 48


def test_a_step_that_moves_the_boxes_for_good_is_refused(weights):
    with pytest.raises(ciou.UserError, match="CenterCrop, which MMDetection does not undo"):
        ciou.load(with_steps(dict(type="CenterCrop", crop_size=32)), weights)


def test_an_image_that_cannot_be_resized_stops_training_before_its_first_step(tmp_path):
    generate(tmp_path, train=4, val=2)
    PIL.Image.new("RGB", (3000, 2)).save(tmp_path / "images" / "strip.png")
    labels = json.loads((tmp_path / "val.json").read_text())
    labels["images"].append({"id": 99, "file_name": "strip.png", "width": 3000, "height": 2})
    (tmp_path / "val.json").write_text(json.dumps(labels))
    with pytest.raises(ciou.UserError, match=r"strip\.png, of 3000 x 2 pixels"):
        ciou.train("mmdet/small_ciou", tmp_path, work_dir=tmp_path / "run")
    assert not list(tmp_path.glob("run/*.pth"))
