"""The Python API, as a notebook or a service uses it."""

import json
import pickle
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import ciou_plugin as ciou
from ciou_plugin.data.pixels import read_pixels
from ciou_plugin.data.shapes import generate
from ciou_plugin.ops.loss_table import KINDS
from tests.engine import conftest as runs

small, trained, shapes = runs.small, runs.trained, runs.shapes

# With no `if __name__ == "__main__"`, as people write scripts.
PROGRAM = """
import json, sys
import ciou_plugin as ciou

recipe, options, weights, image = sys.argv[1], json.loads(sys.argv[2]), *sys.argv[3:]
config = ciou.load_config(recipe, options=options)
config = config.with_loss("eiou").with_nms(merge_threshold=0.7)
mine = config.save("mine" + config.suffixes[0])

run = ciou.train(config, "my_data", weights=weights, epochs=1, work_dir="run")
detector = ciou.load(config, run.checkpoint, device="cpu")
found = detector.predict(image)
assert found.boxes.shape == (len(found.scores), 4) and found.masks is None and len(detector.classes) == 3

scored = ciou.evaluate(detector, "my_data", split="test")
tuned = ciou.tune_nms(detector, "my_data", metric="count")
ciou.export(ciou.load(tuned.config, run.checkpoint), "model.onnx")
assert ciou.load("model.onnx").classes == detector.classes
compared = ciou.compare(config, "my_data", also=["siou"], seeds=1, epochs=1, jobs=1)
paths = map(str, (mine, run.checkpoint, tuned.config, compared.folder))
print(json.dumps([run.metrics["bbox"], scored, *paths]))
"""


def test_the_whole_program_runs_and_gives_the_commands_figures(small, trained, command, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    generate(data := tmp_path / "my_data", train=8, val=15)
    labels = json.loads((data / "val.json").read_text())
    for split, images in (("val", labels["images"][:10]), ("test", labels["images"][10:])):
        objects = [each for each in labels["annotations"] if each["image_id"] in [image["id"] for image in images]]
        (data / f"{split}.json").write_text(json.dumps(labels | {"images": images, "annotations": objects}))
    Path("program.py").write_text(PROGRAM)
    options = {runs.SETTINGS[small.host]["min_score"].removesuffix("={}"): 0.01}
    arguments = f"{small.host}/small_ciou", json.dumps(options), trained.checkpoint, data / "images" / "val_00001.png"
    done = subprocess.run([sys.executable, "program.py", *arguments], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-4000:]
    metrics, scored, mine, checkpoint, tuned, compared = json.loads(done.stdout)

    def run(*words):
        return json.loads(command(*words, "--data", data, "--json"))

    assert run("train", mine, "--weights", trained.checkpoint, "--epochs", 1)["bbox"] == pytest.approx(
        metrics, abs=1e-6
    )
    tested = run("test", mine, checkpoint, "--split", "test")
    assert tested.keys() - {"work_dir"} == scored.keys() and tested["images"] == 5
    assert tested["bbox"] == pytest.approx(scored["bbox"], abs=1e-6) and scored["bbox"]["AR100"] > 0
    assert (
        run("tune-nms", mine, checkpoint, "--metric", "count")["nms"]
        == json.loads(Path(tuned).with_name("tuning.json").read_text())["nms"]
    )
    assert run("test", "model.onnx")["bbox"]["AP"] == pytest.approx(
        run("test", tuned, checkpoint)["bbox"]["AP"], abs=0.01
    )
    assert "SIoU" in Path(compared, "report.html").read_text()


@pytest.fixture(scope="module")
def detector(small, trained):
    return ciou.load(small.config(), trained.checkpoint)


@pytest.fixture(scope="module")
def paths(small):
    return sorted((small.folder / "images").glob("val_*"))


def assert_same(one, other):
    assert len(one.scores) > 0
    for first, second in zip(one[:3], other[:3], strict=True):
        np.testing.assert_allclose(first, second, atol=1e-3)


def test_paths_pil_images_and_arrays_give_the_same_detections_alone_and_in_a_list(detector, paths):
    expected = detector.predict(paths)
    arrays = [read_pixels(path) for path in paths]
    for images in (map(str, paths), arrays, [PIL.Image.open(path).convert("RGBA") for path in paths]):
        for one, other in zip(detector.predict(images), expected, strict=True):
            assert_same(one, other)
    assert_same(detector.predict(np.asfortranarray(arrays[2])), expected[2])
    assert detector.predict([]) == [] and not np.array_equal(
        detector.predict(arrays[2][..., ::-1]).scores, expected[2].scores
    )


def test_threads_share_a_detector(detector, paths):
    with ThreadPoolExecutor(4) as pool:
        for one, other in zip(pool.map(detector.predict, paths * 4), detector.predict(paths) * 4, strict=True):
            assert_same(one, other)


@pytest.mark.parametrize(
    ("image", "words"),
    [
        (np.zeros((32, 48, 3), np.float32), "float32 values: pass uint8"),
        (np.zeros((3, 32, 48), np.uint8), "channels first"),
        (np.zeros((32, 48), np.uint8), "height x width x 3"),
        (np.zeros((0, 48, 3), np.uint8), "height x width x 3"),
        (np.zeros((2, 32, 48, 3), np.uint8), "a list of images"),
        (None, "NoneType"),
        ("gone.jpg", "gone.jpg"),
        (np.zeros((2, 3000, 3), np.uint8), "3000 x 2 pixels.*too thin"),
    ],
)
def test_a_wrong_image_gets_a_sentence(detector, image, words):
    with pytest.raises(ciou.UserError, match=words):
        detector.predict(image)


def test_detections_in_memory_score_as_their_detector_does(detector, small, paths, tmp_path):
    expected = ciou.evaluate(detector, small.folder, out=tmp_path / "found.json")
    found, labels = detector.predict(paths), json.loads((small.folder / "val.json").read_text())
    forms = [dict(zip(paths[::-1], found[::-1], strict=True)), json.loads((tmp_path / "found.json").read_text())]
    forms.append({image["id"]: ciou.Detections(*each[:3]) for image, each in zip(labels["images"], found, strict=True)})
    for form in (*forms, tmp_path / "found.json"):
        assert ciou.evaluate(form, small.folder)["bbox"] == pytest.approx(expected["bbox"], abs=1e-6)
    for category in labels["categories"]:  # the data's classes in another order than the detector's
        category["id"] = 9 - category["id"]
    for each in labels["annotations"]:
        each["category_id"] = 9 - each["category_id"]
    (tmp_path / "other.json").write_text(json.dumps(labels))
    for each in (found, [each.select(each.scores > 0) for each in found]):  # a selection keeps the names
        form = dict(zip(paths, each, strict=True))
        assert ciou.evaluate(form, tmp_path / "other.json")["bbox"] == pytest.approx(expected["bbox"], abs=1e-6)
    for wrong, words in ((found, "must name their images"), ({"other.png": found[0]}, "other.png is no image")):
        with pytest.raises(ciou.UserError, match=words):
            ciou.evaluate(wrong, small.folder)


def test_errors_name_the_keyword_in_python_and_the_flag_in_a_shell(small, trained, command):
    with pytest.raises(ciou.UserError, match="pass `data`"):
        ciou.evaluate(small.config(), checkpoint=trained.checkpoint)
    assert "pass --data" in command("test", f"{small.host}/small_ciou", trained.checkpoint, refused=True)


def test_a_keyword_is_never_ignored(detector, small):
    with pytest.raises(ciou.UserError, match="`stock_nms` has no effect on a loaded detector"):
        ciou.evaluate(detector, small.folder, stock_nms=True)
    with pytest.raises(TypeError, match="splt"):
        ciou.evaluate(detector, small.folder, splt="test")
    with pytest.raises(ciou.UserError, match="no option 'merge'"):
        small.config().with_nms(merge=0.7)


@pytest.mark.parametrize("keywords", [{"launcher": "slurm"}, {"gpus": 2}, {"tile": 64}, {"work_dir": "new"}])
def test_a_keyword_for_a_detector_is_refused_for_detections_that_are_already_made(shapes, keywords):
    for made in ([], "results.json"):
        with pytest.raises(ciou.UserError, match=f"`{min(keywords)}` has no effect on detections"):
            ciou.evaluate(made, shapes, **keywords)


def test_a_loaded_detector_takes_its_own_device_however_that_is_written(small, trained):
    import torch

    detector = ciou.load(small.config(), trained.checkpoint, device="cpu")
    assert ciou.evaluate(detector, small.folder, device=torch.device("cpu"))["images"] == 5


def test_a_path_may_start_from_the_home_folder(detector, trained, paths, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "data").symlink_to(paths[0].parents[1])
    ciou.detect(detector, [f"~/data/images/{path.name}" for path in paths], out="~/found.json")
    assert ciou.evaluate("~/found.json", "~/data")["bbox"] == pytest.approx(trained.metrics["bbox"], abs=1e-6)
    assert_same(detector.predict(f"~/data/images/{paths[0].name}"), detector.predict(paths[0]))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have other rules")
def test_a_process_that_has_loaded_a_detector_uses_the_memory_of_one_batch_again(small, trained):
    program = """import resource, sys, ciou_plugin
detector = ciou_plugin.load(*sys.argv[1:], device="cpu")
for batch in range(4):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    [b"x" * 2**22 for _ in range(12)]
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)"""
    faults = subprocess.check_output([sys.executable, "-c", program, f"{small.host}/small_ciou", trained.checkpoint])
    assert int(faults) < 1000  # of 12,288 pages


def test_each_public_name_loads_and_each_kind_of_loss_has_a_function():
    assert {f"{kind}_loss" for kind in KINDS} <= set(ciou.__all__) <= set(dir(ciou))
    assert "errors" in ciou.__all__  # for `ciou_plugin.errors.UserError` after a bare import
    assert all(getattr(ciou, name) for name in ciou.__all__)


def test_a_config_is_a_value(small):
    config = small.config()
    text, other = config.text, config.with_loss("eiou", 3).with_nms(merge_threshold=0.7)
    assert (other.detector.losses[0].loss.name, other.detector.losses[0].weight) == ("eiou", 3)
    assert (other.detector.final.ours.merge_threshold, other.detector.final.ours.decay) == (0.7, "excess")
    assert config.copy().text == text != other.text == pickle.loads(pickle.dumps(other)).text


LIBRARY = """
import gc, logging, os, sys, warnings
import cv2, numpy as np, torch  # OpenCV sets variables of its own
import ciou_plugin as ciou

logging.basicConfig(level="WARNING")

def state():
    root = logging.getLogger()
    collector = gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()
    return dict(os.environ), collector, root.level, list(root.handlers), torch.get_rng_state().tolist()

before = state()
detectors = [ciou.load(recipe, checkpoint, device="cpu") for recipe, checkpoint in zip(sys.argv[2::2], sys.argv[3::2])]
for detector in detectors * 2:
    detector.predict([sys.argv[1], np.zeros((40, 60, 3), np.uint8)])
assert state() == before
"""


@pytest.mark.host("mmdet")
@pytest.mark.host("detectron2")
def test_both_hosts_load_and_predict_in_one_process_and_leave_no_trace(shapes, tmp_path):
    arguments = [shapes / "images" / "val_00001.png"]
    for host in runs.SETTINGS:
        arguments += [f"{host}/small_ciou", runs.Small(host, shapes).train(tmp_path / host, steps=1).checkpoint]
    (folder := tmp_path / "empty").mkdir()
    done = subprocess.run([sys.executable, "-c", LIBRARY, *arguments], capture_output=True, text=True, cwd=folder)
    assert (done.returncode, done.stdout, done.stderr, list(folder.iterdir())) == (0, "", "", [])


@pytest.mark.host("mmdet")
def test_a_config_of_mmdetection_loads_the_components_and_not_the_toolkit():
    program = "import sys, ciou_plugin.mmdet; print(*(name for name in sys.modules if 'ciou_plugin' in name))"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    toolkit = ("engine", "data", "evaluation", "cli", "progress", "export", "protocol")
    assert "ciou_plugin.mmdet.loss" in loaded and not [name for name in loaded if set(name.split(".")) & set(toolkit)]


def test_masks_come_as_arrays(small, paths, tmp_path):
    options = [each for each in small.options(steps=1) if "score_thr" not in each.lower()]
    config = ciou.load_config(f"{small.host}/small_mask_ciou", options)
    found = ciou.load(config, ciou.train(config, small.folder, work_dir=tmp_path).checkpoint).predict(
        read_pixels(paths[0])[:90]
    )
    assert found.masks.dtype == bool and found.masks.shape == (len(found.scores), 90, 128)
