import pytest

from ciou_plugin.data.dataset import read_dataset
from ciou_plugin.data.layout import DataSpec, find_split
from ciou_plugin.data.splits import read_splits
from ciou_plugin.errors import UserError
from tests.data.samples import export, read, sample

NAMES = ["day\\a_1.jpg", "day/a_2.jpg", "day/b_1.jpg", "night/a_1.jpg", "still.jpg", "other.jpg"]


def test_frames_of_one_video_are_a_group(tmp_path):
    contents = sample(NAMES)
    assert read(tmp_path, contents).groups.tolist() == list(range(6))
    for image, video in zip(contents["images"], [0, "0", 5, None, -1, -1], strict=True):
        image["video_id"] = video
    assert read(tmp_path, contents).groups.tolist() == [0, 0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("pattern", "groups"),
    [("(.*)_", [0, 0, 1, 2, 3, 4]), ("/([ab])_", [0, 0, 1, 0, 2, 3]), ("day|night", [0, 0, 0, 1, 2, 3])],
)
def test_a_pattern_groups_file_names(tmp_path, pattern, groups):
    dataset = read_dataset(export(tmp_path, sample(NAMES))._replace(group_pattern=pattern))
    assert (dataset.groups.tolist(), dataset.names) == (groups, NAMES)


@pytest.mark.parametrize(("pattern", "message"), [("*_frame", "no regular expression"), ("z*", "matches no file")])
def test_a_pattern_that_groups_nothing_is_refused(tmp_path, pattern, message):
    with pytest.raises(UserError, match=message):
        read_dataset(export(tmp_path, sample(NAMES))._replace(group_pattern=pattern))


def test_a_group_on_both_sides_is_pointed_out(tmp_path, capsys):
    export(tmp_path, sample(["a_1.jpg", "b_1.jpg"]), "train.json")
    export(tmp_path, sample(["b_2.jpg", "c_1.jpg"]), "val.json")
    spec = DataSpec(tmp_path, group_pattern="(.*)_")
    read_splits([find_split(spec, "train")], find_split(spec, "val"))
    assert "'b_2.jpg' is in one group with the training image 'b_1.jpg': AP" in capsys.readouterr().err


@pytest.mark.parametrize("by", ["video_id", "pattern"])
@pytest.mark.parametrize("seed", range(3))
def test_splitting_keeps_a_group_on_one_side_and_counts_images(command, tmp_path, by, seed):
    lengths = [20, 2, 2, 2, 2, 2]
    contents = sample([f"{video}_{frame}.jpg" for video, length in enumerate(lengths) for frame in range(length)])
    for image in contents["images"] if by == "video_id" else ():
        image["video_id"] = image["file_name"][0]
    export(tmp_path / "export", contents)
    flags = ["--group-by", "(.*)_"] if by == "pattern" else []
    command("data", "split", tmp_path / "export", "-o", tmp_path / "new", "--seed", seed, *flags)
    train, val = (read_dataset(find_split(DataSpec(tmp_path / "new"), split)) for split in ("train", "val"))
    assert len(val.images) == 6
    assert not {image.path.name[0] for image in train.images} & {image.path.name[0] for image in val.images}
