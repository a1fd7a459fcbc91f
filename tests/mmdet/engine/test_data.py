"""A config's own data."""

import json

import pytest
from mmdet.datasets import CocoDataset
from mmdet.registry import DATASETS

from ciou_plugin.data.layout import DataSpec
from ciou_plugin.data.shapes import CLASSES
from ciou_plugin.engine.data import load_splits
from ciou_plugin.engine.train import train_on
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.discovery import resolve
from tests.configs import changed

NAMES = tuple(CLASSES)


@DATASETS.register_module(force=True)
class ShapesDataset(CocoDataset):
    METAINFO = {"classes": NAMES[::-1]}  # noqa: RUF012


@DATASETS.register_module(force=True)
class HalvedDataset(ShapesDataset):
    def filter_data(self):
        return super().filter_data()[::2]


@pytest.fixture
def own(shapes, tmp_path):
    """A config that trains on these parts, of which each has half of the images."""
    labels = json.loads((shapes / "train.json").read_text())
    for half in (0, 1):
        images = labels["images"][half::2]
        objects = [each for each in labels["annotations"] if each["image_id"] in {image["id"] for image in images}]
        (tmp_path / f"{half}.json").write_text(json.dumps({**labels, "images": images, "annotations": objects}))

    def config(*parts):
        (tmp_path / "own.py").write_text(f"""_base_ = {resolve("mmdet/small_ciou")!r}
own = dict(type="ShapesDataset", data_root={str(shapes)!r}, data_prefix=dict(img="images/"))
steps = _base_.train_pipeline
parts = [dict(own, pipeline=steps, ann_file=f"{tmp_path}/{{n}}.json") for n in range({len(parts)})]
parts = [dict(part, **more) for part, more in zip(parts, {parts!r})]
train_dataloader = dict(dataset=dict(_delete_=True, type="ConcatDataset", datasets=parts))
val_dataloader = dict(dataset=dict(own, ann_file="val.json"))
train_cfg = dict(max_iters=1)
""")
        return changed(str(tmp_path / "own.py"))

    return config


def test_joined_files_of_a_subclass_train_with_its_classes(own, tmp_path):
    config = own({}, {})
    train, val = load_splits(config, DataSpec())
    assert (len(train.images), len(val.images), train.classes) == (24, 12, NAMES[::-1])
    assert tuple(train_on(config, (train, val), tmp_path / "run").scores["bbox"].per_class) == NAMES[::-1]


def test_a_named_validation_file_leaves_the_configs_training_data(own, shapes, tmp_path):
    spec = DataSpec(val_annotations=tmp_path / "1.json", val_images=shapes / "images")
    assert [each.path.name for each in load_splits(own({}), spec)] == ["0.json", "1.json"]


@pytest.mark.parametrize("second", [{"type": "HalvedDataset"}, {"indices": 3}])
def test_data_that_the_config_reads_in_a_way_of_its_own_are_not_read_otherwise(second, own):
    with pytest.raises(UserError, match="a way of its own"):
        load_splits(own({}, second), DataSpec())
