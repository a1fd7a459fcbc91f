"""Through the real commands, a deep or turned image counts as its 8-bit picture does."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import ciou_plugin as ciou
from ciou_plugin.data.clean_file import write_clean
from ciou_plugin.data.pixels import read_pixels
from ciou_plugin.data.shapes import generate
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.predictor import Predictor
from tests.data.pictures import AS_STORED, DEPTHS, write_tiff
from tests.data.samples import load, save

MMDET = ["train_cfg.max_iters=2", "train_dataloader.batch_size=2", "model.test_cfg.score_thr=0.001"]
DETECTRON2 = ["SOLVER.MAX_ITER=2", "SOLVER.WARMUP_ITERS=1", "SOLVER.IMS_PER_BATCH=2", "DATALOADER.NUM_WORKERS=1"]
DETECTRON2 += [f"MODEL.{head}.SCORE_THRESH_TEST=0.001" for head in ("RETINANET", "ROI_HEADS")]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    generate(folder := tmp_path_factory.mktemp("plain"), train=4, val=2, size=64)
    return folder


def saved_as(plain, folder, convert, orientation=1):
    (folder / "images").mkdir(parents=True)
    for split in ("train", "val"):
        contents = json.loads((plain / f"{split}.json").read_text())
        for image in contents["images"]:
            pixels = np.asarray(Image.open(plain / "images" / image["file_name"]))
            image["file_name"] += ".tif"
            write_tiff(folder / "images" / image["file_name"], convert(AS_STORED[orientation](pixels)), orientation)
        save(folder / f"{split}.json", contents)
    return folder


every_host = pytest.mark.parametrize(
    ("recipe", "options"),
    [
        pytest.param("small_ciou", MMDET, marks=pytest.mark.host("mmdet")),
        pytest.param("detectron2/small_ciou", DETECTRON2, marks=pytest.mark.host("detectron2")),
    ],
    ids=["mmdet", "detectron2"],
)


@every_host
def test_12_bit_turned_tiffs_train_the_detector_that_their_pngs_do(command, plain, tmp_path, recipe, options):
    results = []
    for folder in (plain, saved_as(plain, tmp_path / "deep", DEPTHS["12 bits"], orientation=6)):
        command("train", recipe, "--data", folder, "--work-dir", tmp_path / "run", "--cfg-options", *options)
        results.append(json.loads((tmp_path / "run/results.json").read_text()))
        shutil.rmtree(tmp_path / "run")
    assert results[0] and results[0] == results[1]


@pytest.mark.host("mmdet")
def test_the_saved_config_reads_the_same_pixels_in_mmdetections_own_tools(command, plain, tmp_path):
    from mmdet.apis import DetInferencer
    from mmengine import Config

    deep, run = saved_as(plain, tmp_path / "deep", DEPTHS["floats"]), tmp_path / "run"
    command("train", "small_ciou", "--data", deep, "--work-dir", run, "--cfg-options", *MMDET)
    config = run / "resolved_config.py"
    assert "ciou_plugin.mmdet.engine.images" in Config.fromfile(config).custom_imports.imports
    inferencer = DetInferencer(str(config), str(run / "iter_2.pth"), device="cpu", show_progress=False)
    files = plain / "images/val_00001.png", deep / "images/val_00001.png.tif"
    first, second = (inferencer(str(file), no_save_vis=True)["predictions"][0] for file in files)
    assert first["scores"] and first == second


@pytest.mark.host("mmdet")
def test_unchanged_floats_train_or_stop_before_training(command, plain, tmp_path):
    unchanged = [f"{split}_dataloader.dataset.pipeline.0.color_type=unchanged" for split in ("train", "val", "test")]
    options = ["--work-dir", tmp_path / "run", "--cfg-options", *MMDET, *unchanged]
    grey = saved_as(plain, tmp_path / "grey", lambda pixels: DEPTHS["floats"](pixels[..., 0]))
    assert "1 band to a model that takes 3" in command("train", "small_ciou", "--data", grey, *options, refused=True)
    command("train", "small_ciou", "--data", saved_as(plain, tmp_path / "colour", DEPTHS["floats"]), *options)
    assert "backend='ciou'" not in (tmp_path / "run/resolved_config.py").read_text()


@every_host
def test_a_dim_frame_is_read_with_the_range_of_its_model(command, plain, tmp_path, recipe, options):
    deep = saved_as(plain, tmp_path / "deep", DEPTHS["12 bits"])
    run = ciou.train(recipe, deep, work_dir=tmp_path / "run", cfg_options=options, pixel_range=(0, 8191))
    detector = ciou.load(recipe, run.checkpoint, cfg_options=options)
    assert detector.pixel_range == (0, 8191)
    dim = np.asarray(Image.open(plain / "images/val_00001.png"))[..., 0].astype(np.uint16) * 4
    Image.fromarray(dim).save(file := tmp_path / "dim.png")
    expected = detector.predict(np.dstack([dim // 32] * 3).astype(np.uint8)).scores
    for image in (file, dim, Image.open(file)):
        np.testing.assert_array_equal(detector.predict(image).scores, expected)
    other = ciou.load(recipe, run.checkpoint, cfg_options=options, pixel_range=(0, 1023))
    assert len(expected) and not np.array_equal(other.predict(file).scores, expected)

    test = ["test", recipe, run.checkpoint, "--data", deep, "--cfg-options", *options, "--work-dir"]
    command(*test, tmp_path / "same")
    command(*test, tmp_path / "other", "--pixel-range", -5, 1023)
    results = [(tmp_path / name / "results.json").read_text() for name in ("run", "same", "other")]
    assert results[0] == results[1] != results[2]
    with pytest.raises(UserError, match="other labels or images"):
        ciou.train(recipe, deep, work_dir=tmp_path / "run", cfg_options=options, resume=True, pixel_range=(0, 99))


def test_dim_and_bright_images_of_a_data_set_share_its_range(command, plain, tmp_path):
    gains = iter([4, 16, 4, 16, 4, 2])
    deep = saved_as(plain, tmp_path / "deep", lambda pixels: pixels.astype(np.uint16) * next(gains))
    image = load(deep)[1].images[0]
    np.testing.assert_array_equal(
        read_pixels(image.path, image.pixel_range), read_pixels(plain / "images/val_00001.png") // 4
    )
    assert "pixel values from 0 to 4095" in command("data", "check", deep)


@pytest.mark.host("detectron2")
def test_a_mapper_that_wraps_the_stock_one_gets_the_same_pixels(plain, tmp_path):
    from detectron2.data import DatasetMapper

    from ciou_plugin.detectron2.engine.data import read_records

    val, stock = (
        load(saved_as(plain, tmp_path / "deep", DEPTHS["16 bits"]))[1],
        DatasetMapper(False, augmentations=[], image_format="RGB"),
    )

    class Wrapping(Predictor):
        def prepare(self, image):
            return stock({"file_name": str(image.path)})

    write_clean(val, tmp_path / "clean.json", tmp_path / "copies")
    for seen in (stock(read_records(tmp_path / "clean.json", False)[0]), Wrapping().checked_input(val.images[0])):
        np.testing.assert_array_equal(seen["image"].permute(1, 2, 0), read_pixels(plain / "images/val_00001.png"))
