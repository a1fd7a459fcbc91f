import pytest

from ciou_plugin.data.dataset import read_dataset
from ciou_plugin.data.records import Source
from ciou_plugin.errors import UserError
from tests.data.samples import export, paint, sample, save


@pytest.mark.parametrize(
    "name",
    [
        "day 1\\é.jpg",
        "images/day 1/é.jpg",
        "C:\\Users\\someone\\images\\day 1\\é.jpg",
        "../../label-studio/media/upload/day 1/é.jpg",
        "/data/local-files/?d=day%201/%C3%A9.jpg",
        "s3://bucket/day 1/é.jpg",
        "day 1/e\u0301.jpg",
    ],
)
def test_an_exporters_own_folders_are_seen_through(tmp_path, name):
    picture = paint(tmp_path / "images/day 1/é.jpg")
    paint(tmp_path / "images/é.jpg")
    assert read_dataset(Source(save(tmp_path / "result.json", sample([name])))).images[0].path == picture


def test_a_missing_image_does_not_send_the_reader_to_another_folder(tmp_path):
    source = export(tmp_path / "mine", sample())
    export(tmp_path, sample())
    (tmp_path / "mine/images/a.jpg").unlink()
    with pytest.raises(UserError, match=r"image 1 .* is not in .*mine/images"):
        read_dataset(source)


def test_two_names_may_not_collapse_into_one_file(tmp_path):
    paint(tmp_path / "images/1.jpg")
    with pytest.raises(UserError, match="both lead to"):
        read_dataset(Source(save(tmp_path / "labels.json", sample(["/day/1.jpg", "/night/1.jpg"]))))


@pytest.mark.parametrize(
    "names",
    [
        ["day1/000.jpg", "day2/000.jpg"],
        ["001.jpg", "day2/000.jpg"],
        ["day2/000.jpg"],
        ["/old/day1/000.jpg", "/old/day2/000.jpg"],
    ],
)
def test_a_missing_folder_does_not_lead_to_another_picture_of_that_name(tmp_path, names):
    for name in ("day1/000.jpg", "000.jpg", "001.jpg"):
        paint(tmp_path / "images" / name)
    with pytest.raises(UserError, match=r"day2/000.jpg'\) is not in .*may be another picture: restore the folder"):
        read_dataset(Source(save(tmp_path / "labels.json", sample(names))))


def test_a_folder_that_was_renamed_can_be_named(tmp_path):
    picture = paint(tmp_path / "images/000.jpg")
    source = Source(save(tmp_path / "labels.json", sample(["day2/000.jpg"])), picture.parent)
    assert read_dataset(source).images[0].path == picture
