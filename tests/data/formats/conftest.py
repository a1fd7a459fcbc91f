import pytest

from tests.data.samples import export, ground_truth, load, sample, with_polygons


@pytest.fixture
def coco(tmp_path):
    """A small folder of COCO files, to be saved in another format."""
    for split, names in (("train", ["a.jpg", "b b.png", "c.v2.jpg"]), ("val", ["007.jpg", "é.jpg"])):
        export(tmp_path / "coco", with_polygons(sample(names)), f"{split}.json")
    return tmp_path / "coco"


@pytest.fixture
def same_as_coco(coco):
    return lambda splits: list(map(ground_truth, splits)) == list(map(ground_truth, load(coco)))
