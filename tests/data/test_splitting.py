import shutil

import pytest

from ciou_plugin.data.records import Source
from ciou_plugin.data.splits import read_splits
from ciou_plugin.data.splitting import split_dataset
from ciou_plugin.errors import UserError
from tests.data.samples import export, sample


def divided(source, folder, **keywords):
    defaults = {"images": None, "val_fraction": 0.2, "seed": 0, "group_pattern": None}
    train, val = map(Source, split_dataset(source.annotations, folder, **defaults | keywords))
    return read_splits([train], val)


@pytest.mark.parametrize("seed", range(5))
def test_copies_stay_together_and_a_rare_class_reaches_both_sides(tmp_path, seed):
    names = [f"{number}_jpg.rf.{copy}f.jpg" for number in range(8) for copy in range(2)]
    contents = sample([*names, "copy.jpg"])
    contents["annotations"] = [a for a in contents["annotations"] if a["category_id"] == 1 or a["image_id"] in (3, 5)]
    source = export(tmp_path / "export", contents)
    shutil.copyfile(tmp_path / "export/images" / names[0], tmp_path / "export/images/copy.jpg")
    for split in divided(source, tmp_path / "new", val_fraction=0.3, seed=seed):
        ids = set(split.image_ids)
        assert all((first in ids) == (first + 1 in ids) for first in range(1, 16, 2))
        assert (1 in ids) == (17 in ids)
        assert set(split.objects.labels) == {0, 1}


def test_the_seed_fixes_the_choice(tmp_path):
    source = export(tmp_path / "export", sample([f"{number}.jpg" for number in range(20)]))
    first, again, other = (
        divided(source, tmp_path / f"{n}", seed=seed)[1].image_ids for n, seed in enumerate((1, 1, 2))
    )
    assert first == again != other


def test_one_image_cannot_be_divided(tmp_path):
    with pytest.raises(UserError, match="label more"):
        divided(export(tmp_path, sample(["a.jpg"])), tmp_path / "new")
