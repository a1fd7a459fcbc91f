import os

import numpy as np
import pytest
from PIL import Image

from ciou_plugin.data.check import survey
from ciou_plugin.data.dataset import read_dataset
from ciou_plugin.data.layout import DataSpec
from ciou_plugin.errors import UserError
from tests.data.samples import HEIGHT, WIDTH, export, load, paint, sample, with_polygons


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "tif", "webp"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.9])
def test_a_truncated_image_is_named(tmp_path, suffix, kept):
    source = export(tmp_path, sample([f"a.{suffix}"]))
    picture = read_dataset(source).images[0].path
    os.truncate(picture, int(kept * picture.stat().st_size))
    with pytest.raises(UserError, match=f"image 1 .'a.{suffix}'. cannot be read"):
        read_dataset(source)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_that_is_overwritten_in_the_middle_stops_training_and_fails_the_check(tmp_path, progressive):
    for split in ("train", "val"):
        export(tmp_path, sample(), f"{split}.json", split)
    random, picture = np.random.default_rng(0), tmp_path / "train/a.jpg"
    Image.fromarray(random.integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)).save(
        picture, progressive=progressive
    )
    load(tmp_path)
    data = picture.read_bytes()
    picture.write_bytes(data[:-900] + random.bytes(800) + data[-100:])
    assert not survey(DataSpec(tmp_path)).ok
    with pytest.raises(UserError, match=r"'a.jpg'\) cannot be read"):
        load(tmp_path)


def test_bytes_after_the_end_of_a_jpeg_are_no_fault(tmp_path):
    source = export(tmp_path, sample())
    with (tmp_path / "images/a.jpg").open("ab") as file:
        file.write(b"a phone's trailer")
    assert len(read_dataset(source).images) == 2


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_sizes_are_those_after_exif_rotation(tmp_path, name):
    source = export(tmp_path, sample([name]))
    paint(tmp_path / "images" / name, (HEIGHT, WIDTH), orientation=6)
    assert read_dataset(source).images[0][1:3] == (WIDTH, HEIGHT)
    paint(tmp_path / "images" / name, orientation=6)
    with pytest.raises(UserError, match="given as 64 x 48 but is 48 x 64 after its EXIF rotation"):
        read_dataset(source)
    paint(tmp_path / "images" / name, (32, 24))
    with pytest.raises(UserError, match="given as 64 x 48 but is 32 x 24: use the images that were annotated"):
        read_dataset(source)


def test_a_turn_is_pointed_out(tmp_path, capsys):
    source = export(tmp_path, sample())
    paint(tmp_path / "images/a.jpg", orientation=3)
    read_dataset(source)
    assert "image 1 ('a.jpg') is turned or mirrored by its EXIF orientation" in capsys.readouterr().err


def test_a_missing_size_comes_from_the_file(tmp_path):
    contents = with_polygons(sample())
    del contents["images"][0]["width"], contents["images"][0]["height"]
    assert read_dataset(export(tmp_path, contents), masks=True).images[0][1:3] == (WIDTH, HEIGHT)


@pytest.mark.parametrize("exif", [b"Exif\0\0no TIFF header", b"Exif\0\0II*\0"])
def test_a_whole_jpeg_with_broken_exif_is_read_as_it_is_stored(tmp_path, exif):
    source = export(tmp_path, sample())
    Image.new("RGB", (WIDTH, HEIGHT)).save(tmp_path / "images/a.jpg", exif=exif, dpi=(72, 72))
    assert read_dataset(source).images[0][1:3] == (WIDTH, HEIGHT)
