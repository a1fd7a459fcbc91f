import shutil

import pytest

from ciou_plugin.errors import UserError
from tests.data.samples import described, export, load, sample, save


@pytest.mark.parametrize("copied", [False, True])
def test_a_found_validation_split_may_not_hold_the_training_images(tmp_path, copied):
    export(tmp_path, sample(), "train.json", "train" if copied else "images")
    save(tmp_path / "val.json", sample())
    if copied:
        shutil.copytree(tmp_path / "train", tmp_path / "val")
    with pytest.raises(UserError, match="same picture as the training image"):
        load(tmp_path)


def test_splits_are_matched_by_class_name(tmp_path):
    export(tmp_path, sample(), "train.json", "train")
    val = sample()
    val["categories"] = [{"id": 0, "name": "écrou"}, {"id": 5, "name": "unused"}, {"id": 1, "name": "bolt"}]
    for annotation in val["annotations"]:
        annotation["category_id"] %= 2
    export(tmp_path, val, "val.json", "val")
    train, validation = load(tmp_path)
    assert (validation.classes, validation.category_ids) == (train.classes, (1, 0))
    assert described(validation) == described(train)

    val["categories"][2]["name"] = "Bo_lt"
    save(tmp_path / "val.json", val)
    assert described(load(tmp_path)[1]) == described(train)

    val["categories"][2]["name"] = "screw"
    save(tmp_path / "val.json", val)
    with pytest.raises(UserError, match=r"'screw', which .*train.json does not list"):
        load(tmp_path)
