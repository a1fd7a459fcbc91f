import pytest

from ciou_plugin.data.dataset import with_classes
from ciou_plugin.data.splits import read_splits
from ciou_plugin.errors import UserError
from tests.data.samples import described, export, read, sample, with_polygons


@pytest.mark.parametrize("left_out", [[], ["annotations"], ["annotations", "categories"]])
def test_a_split_with_no_labels_is_read_only_where_that_is_asked_for(tmp_path, left_out):
    contents = {key: value for key, value in (sample() | {"annotations": []}).items() if key not in left_out}
    dataset = read(tmp_path, contents, classes=["bolt", "écrou"], masks=True, unlabelled=True)
    assert (len(dataset.objects), dataset.image_ids, dataset.category_ids) == (0, (1, 2), (1, 2))
    with pytest.raises(UserError, match="there are no annotations"):
        read(tmp_path, contents)


def test_lvis_fields_follow_the_classes(tmp_path):
    contents = sample()
    assert read(tmp_path, contents).federated is None
    contents["categories"] += [{"id": 7, "name": "washer", "frequency": "r"}]
    contents["images"][0] |= {"neg_category_ids": [], "not_exhaustive_category_ids": [2]}
    contents["images"][1] |= {"neg_category_ids": [7, 99], "not_exhaustive_category_ids": []}
    order = ["washer", "nail", "écrou", "bolt"]
    for dataset in (read(tmp_path, contents, classes=order), with_classes(read(tmp_path, contents), order)):
        negative, not_exhaustive, frequency = dataset.federated
        assert (negative.tolist(), not_exhaustive.tolist(), frequency) == ([[1, 0]], [[0, 2]], ("r", "", "", ""))


def test_several_sources_are_one_training_set(tmp_path):
    second = with_polygons(sample(["c.jpg"]))
    second["categories"] = [{"id": 1, "name": "washer"}, {"id": 2, "name": "Bolt"}]
    sources = [export(tmp_path / "first", with_polygons(sample())), export(tmp_path / "second", second)]
    train, val = read_splits(sources, export(tmp_path / "val", with_polygons(sample())), masks=True)
    assert train.classes == val.classes == ("bolt", "écrou", "washer")
    assert [image.path.name for image in train.images] == ["a.jpg", "b.jpg", "c.jpg"]
    assert (train.image_ids, train.groups.tolist(), len(train.objects.masks)) == ((1, 2, 3), [0, 1, 2], 6)
    assert [row[:3] for row in described(train)[4:]] == [(2, "bolt", [30, 20, 16, 24]), (2, "washer", [4, 4, 20, 10])]
