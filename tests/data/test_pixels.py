"""What the check accepts is what `read_pixels` gives, and what each host's real loader then sees."""

import functools
import sys

import numpy as np
import pytest
from PIL import Image

from ciou_plugin import load_config
from ciou_plugin.data.dataset import read_dataset
from ciou_plugin.data.pixels import read_image, read_pixels
from ciou_plugin.data.records import Source
from ciou_plugin.errors import UserError
from tests.data import pictures
from tests.data.pictures import COLOUR, DEPTHS, GREY, HEIGHT, WIDTH, exif_of, write_png, write_tiff
from tests.data.samples import sample, save


def checked(paths):
    contents = sample([path.name for path in paths])
    for image in contents["images"]:
        image.update(width=WIDTH, height=HEIGHT)
    return read_dataset(Source(save(paths[0].parent / "labels.json", contents))).images


def with_no_host(images):
    return [read_pixels(image.path) for image in images]


def predictor_of(recipe, options):
    """With no model and no resizing, so that its inputs are what the host's loader read."""
    from torch import nn

    config = load_config(recipe, options)
    if config.host == "mmdet":
        from ciou_plugin.mmdet.engine.predict import MMDetPredictor

        return MMDetPredictor(nn.Linear(1, 1), config.cfg, config.cfg.test_dataloader, ())
    from ciou_plugin.detectron2.engine.predict import Detectron2Predictor

    return Detectron2Predictor(config, None, ())


@functools.cache
def mmdet_predictor(bands=3, **settings):
    steps = [{"type": "LoadImageFromFile", **settings}]
    return predictor_of(
        "mmdet/small_ciou", {"test_dataloader.dataset.pipeline": steps, "model.backbone.in_channels": bands}
    )


@functools.cache
def detectron2_predictor(mode):
    return predictor_of("detectron2/small_ciou", {"INPUT.FORMAT": mode, "INPUT.MIN_SIZE_TEST": 0})


def in_mmdetection(images, **settings):
    return [np.atleast_3d(mmdet_predictor(**settings).checked_input(image)["img"])[..., ::-1] for image in images]


def in_detectron2(images, mode="RGB"):
    return [detectron2_predictor(mode).checked_input(image)["image"].permute(1, 2, 0).numpy() for image in images]


every_reader = pytest.mark.parametrize(
    "reader",
    [
        with_no_host,
        pytest.param(in_mmdetection, marks=pytest.mark.host("mmdet")),
        pytest.param(in_detectron2, marks=pytest.mark.host("detectron2")),
    ],
)


@every_reader
@pytest.mark.parametrize("kind", pictures.KINDS, ids=pictures.kind_name)
def test_every_format_depth_and_orientation_gives_the_upright_picture(tmp_path, reader, kind):
    if kind == ("tif", "floats", True):
        pytest.importorskip("cv2")
    paths, expected, tolerance = pictures.each_orientation(tmp_path, kind)
    for image in checked(paths):  # one at a time, so that a plain file meets the host's loader as it is
        (seen,) = reader([image])
        assert (seen.dtype, read_image(image.path)[:4]) == (np.uint8, image[:4])
        np.testing.assert_allclose(seen, expected, atol=tolerance, rtol=0, err_msg=str(image))


@every_reader
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_an_orientation_in_xmp_alone_turns_nothing(tmp_path, reader, suffix):
    from PIL.PngImagePlugin import PngInfo

    xmp, path, text = '<rdf:Description tiff:Orientation="3"/>', tmp_path / f"a.{suffix}", PngInfo()
    text.add_itxt("XML:com.adobe.xmp", xmp)
    Image.fromarray(COLOUR).save(path, quality=100, subsampling=0, xmp=xmp.encode(), pnginfo=text)
    np.testing.assert_allclose(reader(checked([path]))[0], COLOUR.astype(int), atol=4)


@every_reader
def test_exif_counts_also_after_another_segment(tmp_path, reader):
    path, xmp = tmp_path / "a.jpg", b"http://ns.adobe.com/xap/1.0/\0<x/>"
    Image.fromarray(COLOUR[::-1, ::-1]).save(path, quality=100, subsampling=0, exif=exif_of(3))
    data = path.read_bytes()
    path.write_bytes(data[:2] + b"\xff\xe1" + (len(xmp) + 2).to_bytes(2, "big") + xmp + data[2:])
    np.testing.assert_allclose(reader(checked([path]))[0], COLOUR.astype(int), atol=4)


@pytest.mark.parametrize(("name", "orientation"), [("a.jpg", 1), ("a.jpg", 6), ("a.png", 1)])
def test_an_ordinary_file_reaches_the_hosts_untouched(tmp_path, name, orientation):
    Image.fromarray(COLOUR).save(tmp_path / name, exif=exif_of(orientation))
    assert read_image(tmp_path / name).storage.plain


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize("number", ["u2", "i2", "i4", "f4", "f8", "colour"])
def test_a_tiff_is_read_in_any_byte_order_and_type_of_number(tmp_path, order, deflate, number):
    if number == "f8" or (order == ">" and deflate and number[0] in "if"):
        pytest.importorskip("cv2")
    values = DEPTHS["12 bits"](COLOUR) if number == "colour" else DEPTHS["12 bits"](GREY).astype(number)
    seen = read_pixels(write_tiff(tmp_path / "a.tif", values, order=order, deflate=deflate))
    np.testing.assert_array_equal(seen, COLOUR if number == "colour" else np.dstack([GREY] * 3))


@pytest.mark.parametrize("picture", [GREY, COLOUR], ids=["grey", "colour"])
def test_deep_alpha_is_dropped(tmp_path, picture):
    values = np.dstack([DEPTHS["12 bits"](picture), np.full(GREY.shape, 65535, np.uint16)])
    seen = read_pixels(write_png(tmp_path / "a.png", values))
    np.testing.assert_array_equal(seen, np.broadcast_to(np.atleast_3d(picture), COLOUR.shape))


def test_a_tiff_that_would_be_misread_is_refused(tmp_path):
    values = DEPTHS["16 bits"](COLOUR)
    with pytest.raises(UserError, match=r"'a.tif'\) is a TIFF with 5 bands of 16 bits: save the bands that you want"):
        checked([write_tiff(tmp_path / "a.tif", np.dstack([values, values[..., :2]]))])
    with pytest.raises(UserError, match="3 bands of 16 bits in separate planes"):
        read_image(write_tiff(tmp_path / "b.tif", values, tags={284: 2}))


def test_floats_in_colour_name_the_library_that_they_need(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(UserError, match="3 bands of 32 bits: run `pip install opencv-python-headless`"):
        read_pixels(write_tiff(tmp_path / "a.tif", DEPTHS["floats"](COLOUR)))


@pytest.mark.parametrize("step", [1, 4], ids=["stack", "preview"])
def test_further_pages_are_pointed_out(tmp_path, capsys, step):
    second = Image.fromarray(255 - GREY[::step, ::step])
    Image.fromarray(GREY).save(tmp_path / "a.tif", save_all=True, append_images=[second])
    np.testing.assert_array_equal(with_no_host(checked([tmp_path / "a.tif"]))[0][..., 0], GREY)
    assert "has several pages" in capsys.readouterr().err


@pytest.mark.host("mmdet")
def test_mmdetection_gets_unchanged_depth_or_one_band_where_its_config_asks(tmp_path):
    floats = checked([write_tiff(tmp_path / "a.tif", DEPTHS["floats"](COLOUR))])
    np.testing.assert_array_equal(in_mmdetection(floats, color_type="unchanged")[0], DEPTHS["floats"](COLOUR))
    deep = checked([write_png(tmp_path / "a.png", DEPTHS["12 bits"](GREY))])
    (seen,) = in_mmdetection(deep, bands=1, color_type="unchanged")
    assert seen.dtype == np.float32
    np.testing.assert_array_equal(seen[..., 0], DEPTHS["12 bits"](GREY))
    np.testing.assert_array_equal(in_mmdetection(deep, bands=1, color_type="grayscale")[0][..., 0], GREY)
    with pytest.raises(UserError, match=r"a PNG with 1 band of 16 bits.*gives 1 band to a model that takes 3: drop"):
        in_mmdetection(deep, color_type="unchanged")


@pytest.mark.host("mmdet")
@pytest.mark.parametrize("colour", ["unchanged", "color_ignore_orientation"])
def test_a_loader_that_would_not_turn_an_image_is_refused(tmp_path, colour):
    Image.fromarray(COLOUR).save(tmp_path / "a.jpg", exif=exif_of(3))
    with pytest.raises(UserError, match=r"EXIF orientation 3.*does not turn it upright"):
        in_mmdetection(checked([tmp_path / "a.jpg"]), color_type=colour)


@pytest.mark.host("detectron2")
def test_detectron2_gets_one_band_or_four_where_its_config_asks(tmp_path):
    deep = checked([write_png(tmp_path / "a.png", DEPTHS["12 bits"](GREY))])
    np.testing.assert_array_equal(in_detectron2(deep, "L")[0][..., 0], GREY)
    Image.fromarray(np.dstack([COLOUR, GREY])).save(tmp_path / "a.tif")
    np.testing.assert_array_equal(in_detectron2(checked([tmp_path / "a.tif"]), "RGBA")[0][..., 3], GREY)
