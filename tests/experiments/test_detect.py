import json
import shutil

import numpy as np
import pytest
from hotcoco import mask as rle
from PIL import Image, ImageColor

from ciou_plugin.coco.images import read_image
from ciou_plugin.coco.records import Detections
from ciou_plugin.experiments import drawing


def test_each_side_shows_what_the_comparison_scored_with_that_nms(small, compared, checkpoint, command, tmp_path):
    image = compared.dataset.images[0].path
    (tmp_path / "more").mkdir()
    shutil.copy(image, tmp_path / "more")
    config, _, _, *options = small.arguments()
    flags = ["--score-thr", 0, "--work-dir", tmp_path / "out", "--json", *options]
    first, namesake = json.loads(command("detect", config, checkpoint, image, tmp_path / "more", *flags))["images"]
    for side, arm in zip(("stock", "ours"), compared.comparison.arms[2:], strict=True):
        scored = json.loads((compared.folder / arm.runs[0].results).read_text())
        expected = [each["score"] for each in scored if each["image_id"] == compared.dataset.image_ids[0]]
        assert [each["score"] for each in first[side]] == pytest.approx(expected, abs=1e-4)
    assert first["stock"] != first["ours"]
    assert first["picture"] != namesake["picture"]
    assert Image.open(first["picture"]).width > 2 * drawing.SMALLEST_SIDE


def test_boxes_and_masks_land_on_the_upright_image(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (128, 64)).save(tmp_path / "turned.jpg", exif=exif)
    mask = np.zeros((128, 64), np.uint8, order="F")
    mask[80:100, 10:30] = 1
    found = Detections(np.array([[10.0, 80, 50, 120]]), np.ones(1), np.ones(1, int), [rle.encode(mask)])
    picture = drawing.draw(read_image(tmp_path / "turned.jpg"), found, ["a", "two\nlines"])
    assert picture.size == (256, 512)
    assert picture.getpixel((40, 440)) == ImageColor.getrgb(drawing.COLOURS[1])
    assert picture.getpixel((80, 360)) != picture.getpixel((160, 440)) == (0, 0, 0)


def test_a_16_bit_image_keeps_its_shades(tmp_path):
    Image.fromarray(np.full((8, 8), 0x4000, np.uint16)).save(tmp_path / "deep.png")
    nothing = Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))
    assert drawing.draw(read_image(tmp_path / "deep.png"), nothing, []).getpixel((5, 5)) == (64, 64, 64)
