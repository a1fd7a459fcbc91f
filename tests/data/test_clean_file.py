"""The hosts' own loaders must see exactly the objects that are scored."""

import numpy as np
import pytest

from ciou_plugin.data.clean_file import write_clean
from ciou_plugin.data.dataset import read_dataset
from tests.data.samples import HEIGHT, WIDTH, export, paint, sample, with_polygons


@pytest.fixture(params=[False, True], ids=["boxes", "masks"])
def awkward(request, tmp_path):
    """A data set with everything that makes one of the hosts drop an object or fail, and its clean file."""
    contents = with_polygons(sample([f"é{number}.jpg" for number in range(6)]))
    records = contents["annotations"]
    records[0]["segmentation"] += [[], [1, 1, 2, 2]]
    records[1]["segmentation"] = records[1]["segmentation"][0]
    records[2]["segmentation"] = {"size": [HEIGHT, WIDTH], "counts": [100, 20, WIDTH * HEIGHT - 120]}
    records[3].update(area=0, id=1, keypoints=[1], ignore=1)
    records[4].update(bbox=[5, 5, 0.4, 8], iscrowd=None)
    records[5].update(iscrowd="1", bbox=[-5, -5, 30, 30])
    records[6]["segmentation"] = [[1, 1, 2, 2]]
    records[7]["bbox"] = [WIDTH, 0, 5, 5]
    del records[8]["area"], records[10:]
    if not request.param:
        records[8]["segmentation"], records[9]["segmentation"] = [], [[]]
    source = export(tmp_path, contents)
    paint(tmp_path / "images/é0.jpg", (HEIGHT, WIDTH), orientation=8)
    dataset = read_dataset(source, classes=["écrou", "washer", "bolt"], masks=request.param)
    assert len(dataset.objects) == (8 if request.param else 9)
    write_clean(dataset, tmp_path / "new/clean.json")
    return dataset, str(tmp_path / "new/clean.json")


def assert_same_objects(dataset, seen):
    """`seen` holds the image's position, the label, the crowd flag and the box's centre."""
    objects = dataset.objects
    centres = objects.boxes[:, :2] + objects.boxes[:, 2:] / 2
    np.testing.assert_allclose(seen, np.column_stack([objects.image, objects.labels, objects.crowd, centres]), 1e-6)


@pytest.mark.host("mmdet")
def test_mmdetection_sees_the_scored_objects(awkward):
    from mmcv.transforms import LoadImageFromFile
    from mmdet.datasets import CocoDataset
    from mmdet.datasets.transforms import LoadAnnotations

    dataset, clean = awkward
    masks = dataset.objects.masks is not None
    pipeline = [LoadImageFromFile(), LoadAnnotations(with_mask=masks)]
    host = CocoDataset(
        ann_file=clean, metainfo={"classes": dataset.classes}, data_prefix={"img": ""}, pipeline=pipeline
    )
    seen = []
    for position in range(len(dataset.images)):
        item = host[position]
        assert item["img"].shape[:2] == (HEIGHT, WIDTH)
        assert not masks or (item["gt_masks"].areas > 0).sum() == len(item["gt_bboxes"])
        columns = item["gt_bboxes_labels"], item["gt_ignore_flags"], item["gt_bboxes"].centers.tolist()
        seen += [[position, label, crowd, *centre] for label, crowd, centre in zip(*columns, strict=True)]
    assert_same_objects(dataset, seen)


@pytest.mark.host("detectron2")
def test_detectron2_sees_the_scored_objects(awkward):
    from detectron2.data import detection_utils
    from detectron2.data.datasets import load_coco_json

    dataset, clean = awkward
    seen = []
    for position, item in enumerate(load_coco_json(clean, "", dataset_name=clean)):
        assert detection_utils.read_image(item["file_name"]).shape[:2] == (HEIGHT, WIDTH)
        for record in item["annotations"]:
            assert bool(record.get("segmentation")) == (dataset.objects.masks is not None)
            x, y, w, h = record["bbox"]
            seen.append([position, record["category_id"], record["iscrowd"], x + w / 2, y + h / 2])
    assert_same_objects(dataset, seen)
