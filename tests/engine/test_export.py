"""`ciou export`, and the commands that take its file."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

import onnx

from ciou_plugin import detect, evaluate, load
from ciou_plugin.data.dataset import read_dataset
from ciou_plugin.data.layout import DataSpec, find_split
from ciou_plugin.engine import export
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.export.check import compare, count_alike
from ciou_plugin.hosts.export.predictor import OnnxPredictor
from tests.hosts.export.tensorrt import assert_tensorrt_takes
from tools.runtimes import RUNTIMES

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "fine-tune-and-ship.md").read_text(encoding="utf-8")
[EXAMPLE] = re.findall("```python\n(.*?)```", PAGE, re.DOTALL)
NANO = "yolox_nano/yolox_nano_coco.pth"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def exported(small, trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "model.onnx"
    return export.export(small.config(), path, checkpoint=trained.checkpoint, data=small.folder)


def test_file_follows_the_contract(exported):
    model = onnx.load(exported.path)
    onnx.checker.check_model(model, full_check=True)
    assert [(each.domain, each.version) for each in model.opset_import] == [("", 17)]
    assert [onnx.helper.printable_value_info(each) for each in (*model.graph.input, *model.graph.output)] == [
        "%image[UINT8, heightxwidthx3]",
        "%boxes[FLOAT, detectionsx4]",
        "%scores[FLOAT, detections]",
        "%labels[INT64, detections]",
    ]
    about = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert about["classes"] == ["ellipse", "rectangle", "triangle"]
    assert (about["ciou_format"], about["score_threshold"], about["nms"]["decay"]) == (1, 0.001, "excess")
    assert str(ROOT).encode() not in exported.path.read_bytes()
    [check] = exported.checks
    assert check.images == 5 and check.alike >= 0.98 * check.boxes > 100


def test_one_path_serves_as_the_images_and_a_tilde_is_the_home_folder(small, trained, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    shutil.copy(min((small.folder / "images").iterdir()), "one.png")
    done = export.export(small.config(), "~/model.onnx", "one.png", checkpoint=trained.checkpoint)
    assert (tmp_path / "home/model.onnx").is_file() and not Path("~").exists()
    assert done.checks[0].images == 3


def test_file_is_scored_as_its_checkpoint_with_neither_torch_nor_a_host(exported, small, trained):
    script = "import sys; sys.modules.update(torch=None, cv2=None); from ciou_plugin.cli import main; main()"
    arguments = "test", exported.path, "--data", small.folder, "--json"
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["bbox"] == pytest.approx(dict(trained.scores["bbox"].summary), abs=5e-3)


def test_check_tells_our_nms_from_the_plain_one(exported, small, trained):
    stock = small.config().with_nms("stock").load(trained.checkpoint, None, "cpu")
    images = [np.array(PIL.Image.open(path)) for path in sorted((small.folder / "images").iterdir())[:5]]
    with pytest.raises(UserError, match="No file was written"):
        compare(stock.predict(images), OnnxPredictor(exported.path).predict(images), images, 0)


@pytest.fixture(scope="session")
def fixed(small, trained, tmp_path_factory):
    """At the size that the host tests at, and with a batch that does not divide the five images."""
    path = tmp_path_factory.mktemp("fixed") / "model.onnx"
    model = load(small.config(), trained.checkpoint, device="cpu").predictor.model
    size = min(small.config().traceable(model).preparation.steps[0].size)
    shapes = {"size": size, "batch": np.int64(2)}
    return export.export(small.config(), path, checkpoint=trained.checkpoint, data=small.folder, **shapes)


def test_file_of_fixed_shapes_follows_the_contract(fixed):
    model, side = onnx.load(fixed.path), fixed.metadata["input_size"][0]
    onnx.checker.check_model(model, full_check=True)
    assert_tensorrt_takes(fixed.path.read_bytes())
    assert [onnx.helper.printable_value_info(each) for each in (*model.graph.input, *model.graph.output)] == [
        f"%images[FLOAT, 2x3x{side}x{side}]",
        "%boxes[FLOAT, 2x100x4]",
        "%scores[FLOAT, 2x100]",
        "%labels[INT64, 2x100]",
    ]
    about = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert (about["ciou_format"], about["resize"]["keep_ratio"], len(about["pad"]["color"])) == (2, True, 3)
    assert fixed.checks[0].alike >= 0.9 * fixed.checks[0].boxes > 20


def test_commands_run_both_forms_alike(exported, fixed, small, command):
    first, second = (
        json.loads(command("test", each.path, "--data", small.folder, "--json"))["bbox"] for each in (exported, fixed)
    )
    assert first["AP50"] > 0 and second["AP50"] == pytest.approx(first["AP50"], abs=0.02)
    image = np.array(PIL.Image.open(min((small.folder / "images").iterdir())))
    first, second = (load(each.path).predict(image.repeat(3, 0).repeat(3, 1)) for each in (exported, fixed))
    assert count_alike(first, second, tolerance=0.3) >= 0.7 * len(first.scores) > 10


def test_file_converted_to_float16_with_its_input_still_loads(fixed, small):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(fixed.path)), "half.onnx")
    full, half = (load(path).predict(min((small.folder / "images").iterdir())) for path in (fixed.path, "half.onnx"))
    assert half.scores.dtype == np.float32 and half.scores[0] == pytest.approx(full.scores[0], rel=0.02)


@pytest.mark.host("mmdet")
def test_crowded_images_get_more_candidates_and_a_word_on_the_cap(data, capfd):
    tiles = [PIL.Image.open(path).resize((160, 160)) for path in sorted((data / "coco" / "val2017").iterdir())[:16]]
    PIL.Image.fromarray(np.vstack([np.hstack(tiles[row::4]) for row in range(4)])).save("crowd.png")
    shapes = {"size": 640, "max_dets": np.int64(10)}
    done = export.export("yolox_nano_ciou", "a.onnx", ["crowd.png"], checkpoint=data / NANO, **shapes)
    assert done.metadata["candidates"] > 25 and done.checks[0].alike >= 9
    notes = capfd.readouterr().err
    assert "25 candidates are too few" in notes and "`max_dets` raises" in notes


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (("--batch", 2), "--batch belongs to a file with fixed shapes: add --size"),
        (("--max-dets", 50), "add --size"),
        *[(("--size", size), "as in 640x480") for size in ("640x", "0x64", "64,64", "64x64x3", "5000x64", "")],
        (("--size", 64, "--batch", 0), "from 1 to 64"),
        (("--size", 64, "--max-dets", 3840), "from 1 to 3839"),
    ],
)
def test_wrong_shapes_are_refused_before_any_work(flags, reason, command):
    assert reason in command("export", "small_ciou", "missing.pth", "-o", "a.onnx", *flags, refused=True)


@pytest.mark.host("mmdet")
@pytest.mark.parametrize(
    ("name", "size", "reason"),
    [("faster_rcnn", 64, "FasterRCNN is an R-CNN.*leave out `size`"), ("rtmdet", (100, 70), "multiples of 32")],
)
def test_what_has_no_fixed_shape_is_refused(name, size, reason):
    import torch

    from tests.mmdet import exportable, shrunken

    (cfg := exportable.small(name)).dump("config.py")
    torch.save(shrunken.build(cfg).state_dict(), "weights.pth")
    with pytest.raises(UserError, match=reason):
        export.export("config.py", "a.onnx", checkpoint="weights.pth", size=size, classes=list("abc"))


def test_file_of_release_0_2_still_runs():
    """It had these four keys, and no others."""
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 17]>
        old (uint8[height, width, 3] image) => (float[n, 4] boxes, float[n] scores, int64[n] labels) {
            boxes = Constant <value = float[1, 4] {1, 2, 3, 4}> ()
            scores = Constant <value = float[1] {0.5}> ()
            labels = Constant <value = int64[1] {1}> ()
        }"""
    )
    about = {"classes": '["a", "b"]', "nms": "{}", "score_threshold": "0.05", "max_detections": "null"}
    onnx.helper.set_model_props(model, {"ciou_format": "1", "note": "by another tool", **about})
    onnx.save(model, "old.onnx")
    found = load("old.onnx").predict(np.zeros((5, 6, 3), np.uint8))
    assert (found.boxes.tolist(), found.classes) == ([[1, 2, 3, 4]], ("a", "b"))


@pytest.mark.slow
@pytest.mark.guard
def test_check_does_not_pass_on_nothing(small, trained, command):
    options = "--cfg-options", *small.options(min_score=0.999)
    printed = command("export", f"{small.host}/small_ciou", trained.checkpoint, "-o", "a.onnx", "--json", *options)
    own, lowered = json.loads(printed)["checks"]
    assert (own["boxes"], own["score_threshold"]) == (0, 0.999)
    assert lowered["alike"] > 100 and lowered["score_threshold"] < 0.1
    assert OnnxPredictor(Path("a.onnx")).metadata["score_threshold"] == 0.999


@pytest.mark.slow
def test_detector_that_finds_nothing_at_any_threshold_is_not_written(small, trained, command):
    none = {"mmdet": "model.test_cfg.min_bbox_size=9999", "detectron2": "MODEL.RETINANET.TOPK_CANDIDATES_TEST=0"}
    arguments = f"{small.host}/small_ciou", trained.checkpoint, "-o", "a.onnx", "--cfg-options", none[small.host]
    assert "cannot be checked" in command("export", *arguments, refused=True)
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_cut_on_the_final_score_is_lowered_for_the_check_too(small, trained, command):
    cut = {"mmdet": "model.test_cfg.nms.min_score=0.999", "detectron2": "MODEL.CIOU.NMS.MIN_SCORE=0.999"}
    arguments = f"{small.host}/small_ciou", trained.checkpoint, "-o", "a.onnx", "--cfg-options", cut[small.host]
    printed = json.loads(command("export", "--json", *arguments))
    assert printed["nms"]["min_score"] == 0.999
    assert [check["boxes"] > 0 for check in printed["checks"]] == [False, True]


@pytest.mark.host("mmdet")
def test_detector_with_no_nms_is_refused_before_its_weights_are_read(command):
    Path("empty.pth").touch()
    assert "predicts without NMS" in command("export", "dino_ciou", "empty.pth", "-o", "a.onnx", refused=True)


@pytest.mark.host("mmdet")
def test_augmentation_is_refused_before_the_weights_are_read():
    Path("empty.pth").touch()
    with pytest.raises(UserError, match="augmentation has no graph: drop `tta`"):
        export.export("yolox_nano_ciou", "a.onnx", checkpoint="empty.pth", tta=True)


@pytest.mark.host("mmdet")
def test_weights_count_once_and_a_plain_nms_across_classes_is_in_the_metadata(tmp_path, monkeypatch):
    import torch

    from tests.mmdet.exportable import prepared, small

    cfg = small("retinanet")
    cfg.model.test_cfg.nms.class_agnostic = True
    torch.save(prepared(cfg, tmp_path)[0].state_dict(), "weights.pth")
    cfg.dump("config.py")
    size, limit = Path("weights.pth").stat().st_size, "ciou_plugin.hosts.export.tracing.MAX_WEIGHT_BYTES"
    monkeypatch.setattr(limit, size // 2)
    with pytest.raises(UserError, match="more than the 2 GB"):
        export.export("config.py", "a.onnx", ["2.png"], checkpoint="weights.pth")
    monkeypatch.setattr(limit, size)
    export.export("config.py", "a.onnx", ["2.png"], checkpoint="weights.pth")
    assert load("a.onnx").predictor.class_agnostic


@pytest.mark.host("mmdet")
def test_layer_that_the_trace_freezes_leaves_the_old_file_alone(tmp_path):
    import torch
    from mmdet.models.necks import FPN
    from mmdet.registry import MODELS

    from tests.mmdet.exportable import OURS, prepared, small

    @MODELS.register_module(force=True)
    class FrozenFPN(FPN):
        def forward(self, levels):
            is_wide = bool(levels[0].shape[3] > levels[0].shape[2])
            return super().forward([level if is_wide else -level for level in levels])

    cfg = small("retinanet", OURS)
    cfg.model.neck.type = "FrozenFPN"
    torch.save(prepared(cfg, tmp_path)[0].state_dict(), "weights.pth")
    cfg.dump("frozen.py")
    Path("model.onnx").write_text("old")
    with pytest.raises(UserError, match=r"No file was written, .* an image of \d+ x \d+"):
        export.export("frozen.py", "model.onnx", ["2.png"], checkpoint="weights.pth", force=True)
    assert Path("model.onnx").read_text() == "old"


def test_mistakes_are_refused_before_any_work(command, monkeypatch):
    Path("old.onnx").write_text("old")
    arguments = "export", "small_ciou", "missing.pth", "-o"
    assert "add --force" in command(*arguments, "old.onnx", refused=True)
    assert "end its name in .onnx" in command(*arguments, "model.pth", refused=True)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "ciou-plugin[onnx]" in command(*arguments, "new.onnx", refused=True)
    assert [path.name for path in Path().iterdir()] == ["old.onnx"]


def test_other_files_are_refused():
    value = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1])
    graph = onnx.helper.make_graph([], "other", [value], [value])
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])
    onnx.save(model, "other.onnx")
    onnx.helper.set_model_props(model, {"ciou_format": "3", "classes": "[]"})
    onnx.save(model, "newer.onnx")
    Path("cut.onnx").write_bytes(Path("other.onnx").read_bytes()[:-9])
    Path("empty.onnx").touch()
    reasons = dict(other="not written by", newer="a newer", cut="cannot load", empty="cannot load", none="not a file")
    for name, reason in reasons.items():
        with pytest.raises(UserError, match=reason):
            OnnxPredictor(Path(f"{name}.onnx"))


def run_example(photo):
    names = {}
    exec(EXAMPLE.replace('"photo.jpg"', repr(str(photo))), names)
    return names


@pytest.mark.slow
@pytest.mark.guard
@pytest.mark.host("mmdet")
def test_exported_yolox_nano_keeps_its_ap(data, command):
    command("export", "yolox_nano_ciou", data / NANO, "-o", "model.onnx")
    exported, host = (
        json.loads(command("test", *model, "--data", data / "coco", "--json"))["bbox"]["AP"]
        for model in (["model.onnx"], ["yolox_nano_ciou", data / NANO])
    )
    assert exported == pytest.approx(host, abs=0.0005) and host > 0.28
    image = read_dataset(find_split(DataSpec(data / "coco"), "val")).images[0]
    np.testing.assert_allclose(
        run_example(image.path)["boxes"], next(OnnxPredictor(Path("model.onnx")).predict([image])).boxes, atol=0.01
    )


@pytest.mark.slow
@pytest.mark.host("mmdet")
@pytest.mark.parametrize(("flags", "decay"), [((), None), (("--adapt",), "excess")])
def test_stock_config_keeps_its_plain_nms_unless_adapted(flags, decay, data, command):
    arguments = "mmdet::yolox/yolox_nano_8xb8-300e_coco.py", data / NANO, data / "coco" / "val2017", *flags
    printed = json.loads(command("export", *arguments, "-o", "a.onnx", "--json"))
    [check] = printed["checks"]
    assert printed["nms"].get("decay") == decay and check["alike"] == check["boxes"] > 50


def in_core(*arguments):
    """OpenCV 5, OpenVINO and Node.js are in the core environment, which has no host."""
    return subprocess.check_output([sys.executable, ROOT / "tools" / "run.py", "--env", "core", *arguments])


@pytest.mark.slow
@pytest.mark.host("mmdet")
@pytest.mark.parametrize(
    ("batch", "runtimes"),
    [
        pytest.param(4, ["onnxruntime", "float16", "opencv", "openvino"], marks=pytest.mark.guard),
        (4, ["wasm", "webgpu"]),
        (1, list(RUNTIMES)),
    ],
)
def test_yolox_nano_of_fixed_shapes_keeps_its_ap_in_each_runtime(batch, runtimes, data, monkeypatch):
    detector = load("yolox_nano_ciou", data / NANO, cfg_options={"model.test_cfg.nms.max_num": 100})
    path = export.export(detector, "fixed.onnx", data=data / "coco", size=416, batch=batch).path.resolve()
    assert_tensorrt_takes(path.read_bytes())
    host = evaluate(detector, data / "coco")["bbox"]["AP"]
    monkeypatch.chdir(ROOT)
    found = json.loads(in_core("python", "-m", "tools.runtimes", path, "--data", data / "coco", "--in", *runtimes))
    assert found == pytest.approx(dict.fromkeys(runtimes, host), abs=0.002) and host > 0.28


@pytest.mark.slow
@pytest.mark.guard
@pytest.mark.host("mmdet")
def test_the_manuals_program_for_opencv_finds_what_we_find(data):
    shutil.copy(min((data / "coco" / "val2017").iterdir()), "photo.jpg")
    export.export("yolox_nano_ciou", "fixed.onnx", ["photo.jpg"], checkpoint=data / NANO, size="416x416")
    [program] = re.findall(
        r"```python\n(import cv2.*?)```", (ROOT / "docs" / "export.md").read_text("utf-8"), re.DOTALL
    )
    printed = in_core("python", "-c", f"{program}\nprint(found.tolist())")
    right = load("fixed.onnx").predict("photo.jpg")
    assert (right.scores > 0.3).sum() > 1
    np.testing.assert_allclose(sorted(json.loads(printed)), sorted(right.boxes[right.scores > 0.3].tolist()), atol=4)


def test_file_reads_deep_images_in_the_range_that_it_was_exported_with(small, trained, command):
    image = np.array(PIL.Image.open(min((small.folder / "images").iterdir())).convert("L"))
    PIL.Image.fromarray(image.astype(np.uint16) * 4).save("deep.png")
    arguments = f"{small.host}/small_ciou", trained.checkpoint, "deep.png", "-o", "a.onnx", "--pixel-range", 0, 1020
    assert json.loads(command("export", *arguments, "--json", "--cfg-options", *small.options()))["pixel_range"] == [
        0,
        1020,
    ]
    deep, plain = load("a.onnx").predict(["deep.png", np.dstack([image] * 3)])
    assert len(plain.scores) and deep.scores.tolist() == plain.scores.tolist()


def test_a_file_cannot_raise_its_cap_and_says_so(fixed, small, capfd):
    evaluate(fixed.path, small.folder, max_dets=300)
    assert "returns at most 100 detections, and 300 are called for" in capfd.readouterr().err
    with pytest.raises(UserError, match=r"`max_dets` is above the cap of .*, 100"):
        detect(fixed.path, small.folder / "images", out="found.json", max_dets=300)
