import numpy as np
from hotcoco import mask as rle
from PIL import Image, ImageColor

from ciou_plugin.data.pixels import read_image
from ciou_plugin.data.records import Detections
from ciou_plugin.reporting import drawing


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
