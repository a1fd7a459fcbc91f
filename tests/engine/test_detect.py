import csv
import json
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

import ciou_plugin as ciou
from ciou_plugin.engine import detect as detecting
from ciou_plugin.engine.scoring import category_ids
from tests.engine.videos import write_video


@pytest.fixture
def detect(small, trained, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config, _, _, *options = small.arguments()
    images = sorted((small.folder / "images").glob("val_*"))
    return lambda *flags: command("detect", config, trained.checkpoint, *images, *flags, *options)


def test_a_results_file_scores_as_the_test_does_and_nothing_is_drawn(detect, small, trained, tmp_path, command):
    assert "in 5 images" in detect("--out", "found.json")
    assert [path.name for path in tmp_path.iterdir()] == ["found.json"]
    scored = json.loads(command("eval", small.folder / "val.json", "found.json", "--json"))
    assert scored["bbox"] == pytest.approx(trained.scores["bbox"].summary, abs=1e-6)


def test_pictures_come_with_a_results_file_if_asked(detect, trained, tmp_path):
    cut = float(np.median(trained.results.scores))
    detect("--out", "found.json", "--show-dir", "pictures", "--score-thr", cut)
    assert len(list((tmp_path / "pictures").glob("*.jpg"))) == 5
    assert min(row["score"] for row in json.loads((tmp_path / "found.json").read_text())) >= np.float32(cut)


def test_the_cap_does_not_cut_confident_detections_unless_it_is_asked_for(small, trained, tmp_path, command):
    stored = torch.load(trained.checkpoint, weights_only=False)
    for key, tensor in stored.get("state_dict", stored.get("model")).items():
        if key.endswith(("conv_cls.bias", "conv_centerness.bias", "cls_score.bias")):
            tensor.fill_(8)  # it sees an object everywhere
    torch.save(stored, tmp_path / "sure.pth")
    arguments = [f"{small.host}/small_ciou", tmp_path / "sure.pth", small.folder / "images" / "val_00001.png"]

    def count(*flags):
        command("detect", *arguments, "--out", out := tmp_path / f"{len(flags)}.json", *flags)
        return len(json.loads(out.read_text()))

    assert count() > 100 and count("--max-dets", 7) == 7


def test_duplicates_that_fill_the_cap_do_not_raise_it(small, trained, monkeypatch):
    """A decay keeps them at confident scores, and a higher cap would cost a mask model gigabytes."""
    detector, caps = ciou.load(small.config(), trained.checkpoint), []

    def run(predictor, batch):
        caps.append(predictor is detector.predictor)
        corners = np.arange(100)[:, None] % objects * 20.0
        return [ciou.Detections(corners + np.array([0, 0, 9, 9]), np.linspace(1, lowest, 100), np.zeros(100, int))]

    monkeypatch.setattr(type(detector.predictor), "run", run)
    for objects, lowest, passes in ((41, 0.4, 1), (70, 0.12, 1), (70, 0.4, 2), (100, 0.12, 2)):  # noqa: B007
        caps.clear()
        list(detecting._uncapped(detector, 0.3, 0).predict([np.zeros((64, 64, 3), np.uint8)]))
        assert caps == [True, False][:passes]


@pytest.mark.parametrize(
    ("paths", "max_dets", "words"), [(iter(()), None, "holds no image"), (".", 0, "1 or more"), (".", -1, "1 or more")]
)
def test_no_files_and_a_cap_below_one_are_refused(tmp_path, paths, max_dets, words):
    with pytest.raises(ciou.UserError, match=words):
        ciou.detect(tmp_path / "model.onnx", paths, out=tmp_path / "found.json", max_dets=max_dets)


def test_too_small_a_tile_is_refused_before_the_model_is_read(tmp_path):
    with pytest.raises(ciou.UserError, match="`tile` is 8"):
        ciou.detect(tmp_path / "model.onnx", tmp_path, out=tmp_path / "found.json", tile=8)


def test_a_pickle_of_tensors_is_refused_before_the_test_where_torch_is_absent(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ciou.UserError, match="torch is not installed"):
        ciou.evaluate(tmp_path / "model.onnx", tmp_path, out=tmp_path / "found.pkl")


def test_deep_files_share_one_range_also_where_a_generator_names_them(small, trained, tmp_path):
    detector, image = ciou.load(small.config(), trained.checkpoint), trained.dataset.images[0]
    grey = np.array(Image.open(image.path).convert("L"))
    for name, gain in (("dim.png", 4), ("bright.png", 16)):
        Image.fromarray(grey.astype(np.uint16) * gain).save(tmp_path / name)
    _, dim, _ = detector.predict(path for path in (image.path, tmp_path / "dim.png", tmp_path / "bright.png"))
    right = detector.predict(np.dstack([grey // 4] * 3))
    np.testing.assert_allclose(dim.scores, right.scores, atol=1e-4)
    given = ciou.load(detector, pixel_range=np.array([0, 4095]))
    np.testing.assert_allclose(given.predict(tmp_path / "dim.png").scores, right.scores, atol=1e-4)


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_bad_files_are_named_and_all_others_written(small, trained, tmp_path, command):
    shutil.copytree(
        small.folder / "images", photos := tmp_path / "photos" / "day 1", ignore=shutil.ignore_patterns("tr*")
    )
    Image.open(photos / "val_00001.png").save(bad := photos.parent / "cut.jpg")
    bad.write_bytes(bad.read_bytes()[:-200])
    Image.new("RGB", (9000, 1)).save(photos / "a_thin.png")  # whole, but the host cannot resize it
    outputs = ["--out", tmp_path / "found.csv", "--counts", tmp_path / "counts.csv", "--yolo", tmp_path / "labels"]
    cut, (config, _, _, *options) = float(np.median(trained.results.scores)), small.arguments()
    said = command(
        "detect", config, trained.checkpoint, photos.parent, *outputs, "--score-thr", cut, *options, refused=True
    )
    counts = [row for row in rows(tmp_path / "counts.csv") if "val_" in row["file"]]
    assert "cut.jpg" in said and len(counts) == 5
    found = [row for row in rows(tmp_path / "found.csv") if "val_" in row["file"]]
    labels = "".join(path.read_text() for path in (tmp_path / "labels" / "day 1").glob("val_*.txt")).splitlines()
    total = sum(int(row[name]) for row in counts for name in trained.dataset.classes)
    assert len(found) == len(labels) == total == (trained.results.scores >= cut).sum()


def test_memory_does_not_grow_with_the_detections(small, trained, tmp_path, monkeypatch):
    detector, random = ciou.load(small.config(), trained.checkpoint), np.random.default_rng(0)

    def fake(_, images):
        return (ciou.Detections(random.random((100, 4)), random.random(100) / 20, np.zeros(100, int)) for _ in images)

    monkeypatch.setattr(type(detector.predictor), "predict", fake)

    def peak(count):
        (folder := tmp_path / str(count)).mkdir()
        for number in range(count):
            (folder / f"{number}.png").symlink_to(small.folder / "images" / "val_00001.png")
        tracemalloc.start()
        try:
            assert ciou.detect(detector, folder, out=tmp_path / f"{count}.csv").frames == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(130) + 200 * 1500 > peak(330)  # an image's detections alone take 4,800 bytes


def test_a_video_gives_a_drawn_copy_and_each_frames_detections(small, trained, tmp_path):
    pytest.importorskip("av")
    write_video(
        tmp_path / "clip.mp4", [np.array(Image.open(image.path).convert("RGB")) for image in trained.dataset.images]
    )
    detector = ciou.load(small.config(), trained.checkpoint)
    done = ciou.detect(detector, tmp_path / "clip.mp4", show_dir=tmp_path / "out", score_thr=0.001)
    assert {row["frame"] for row in rows(tmp_path / "out" / "detections.csv")} == set("01234")
    assert (done.frames, done.skipped) == (5, []) and (tmp_path / "out" / "clip.mp4").stat().st_size > 1000


def test_a_shrunken_image_gets_a_line_and_tiles_find_what_its_parts_hold(small, trained, tmp_path, capfd):
    detector, part = ciou.load(small.config(), trained.checkpoint), Image.open(trained.dataset.images[0].path)
    part.resize((1344, 1344)).save(tmp_path / "large.png")
    ciou.detect(detector, tmp_path / "large.png", counts=tmp_path / "counts.csv")
    said = capfd.readouterr().err
    assert f"large.png is shrunk {7 if small.host == 'mmdet' else 6}.0 times" in said and "`tile`" in said
    wide = Image.new("RGB", (2 * part.width, part.height))
    wide.paste(part, (part.width, 0))
    tiled, alone = detector.predict(wide, tile=part.width), detector.predict(part)
    assert np.isin(alone.scores.round(5), tiled.scores.round(5)).any() and tiled.boxes[:, 2].max() > part.width


def test_the_cuts_of_a_config_hold_in_every_command_and_in_its_file(small, trained, tmp_path, command):
    results, data = trained.results, ["--data", small.folder, "--json", "--work-dir", tmp_path / "test"]
    cuts = [round(float(np.quantile(results.scores, share)), 5) for share in (0.9, 0.5, 0.7)]
    config = small.config().with_nms(class_min_scores=cuts).with_classes(trained.dataset.classes)
    config.save(path := tmp_path / f"cut{config.suffixes[0]}")
    found = ciou.load(path, trained.checkpoint).predict([image.path for image in trained.dataset.images])
    assert all((each.scores > np.array(cuts)[each.labels]).all() for each in found) and max(cuts) < 0.3
    counts = np.bincount(np.concatenate([each.labels for each in found]), minlength=3).tolist()
    images = [image.path for image in trained.dataset.images]
    drawn = ciou.detect(path, images, checkpoint=trained.checkpoint, show_dir=tmp_path / "drawn")
    assert drawn.totals["ours"].tolist() == counts and sum(counts) > 0
    tested = json.loads(command("test", path, trained.checkpoint, *data, "--plots"))
    assert [each["detections"] for each in tested["per_class"]["bbox"].values()] == counts
    assert [Image.open(plot).format for plot in tested["plots"]] == ["PNG", "PNG"]

    pytest.importorskip("onnxruntime")
    command("export", path, trained.checkpoint, "-o", model := tmp_path / "model.onnx")
    exported = json.loads(command("test", model, *data))["operating_point"]["bbox"]
    assert exported == pytest.approx(tested["operating_point"]["bbox"], abs=0.03, rel=0.03)
    assert exported["score_threshold"] == min(cuts)
    assert ciou.detect(model, images, counts=tmp_path / "counts.csv").cuts.tolist() == cuts
    assert f"from {max(cuts):g} only" in command("test", model, *data, "--score-thr", min(cuts), refused=True)


def test_merge_only_returns_the_stock_detections_in_other_places(small, trained, tmp_path, command):
    config, _, _, *options = small.arguments()
    command("adapt", config, "--merge-only", "-o", path := tmp_path / f"m{small.config().suffixes[0]}", *options)
    image, stock = trained.dataset.images[0].path, ciou.load(small.config(), trained.checkpoint, stock_nms=True)
    merged, plain = ciou.load(path, trained.checkpoint).predict(image), stock.predict(image)
    assert np.array_equal(merged.scores, plain.scores) and np.array_equal(merged.labels, plain.labels)
    assert not np.array_equal(merged.boxes, plain.boxes)
    assert "drop one" in command("adapt", config, "--merge-only", "--reset-nms", "-o", path, refused=True)


def test_the_cuts_and_nms_across_classes_hold_in_the_hosts_own_api(small, trained, tmp_path):
    cuts, image = [0.999, 0.0, 0.999], trained.dataset.images[0].path
    config = small.config().with_classes(trained.dataset.classes).with_nms("merge-only", merge_threshold=1)

    def with_host(**options):
        path = str(config.with_nms(**options).save(tmp_path / f"own{config.suffixes[0]}", force=True))
        if small.host == "mmdet":
            from mmdet.apis import inference_detector, init_detector

            model = init_detector(path, str(trained.checkpoint), palette="random", device="cpu")
            return inference_detector(model, str(image)).pred_instances.labels
        from detectron2.config import get_cfg
        from detectron2.engine import DefaultPredictor

        from ciou_plugin.detectron2 import add_ciou_config

        add_ciou_config(cfg := get_cfg())
        cfg.merge_from_file(path)
        cfg.merge_from_list(["MODEL.WEIGHTS", str(trained.checkpoint), "MODEL.DEVICE", "cpu"])
        return DefaultPredictor(cfg)(np.array(Image.open(image).convert("RGB")))["instances"].pred_classes

    assert set(with_host(class_min_scores=cuts).tolist()) == {1}
    assert 0 < len(with_host(iou_threshold=0, class_agnostic=True)) < len(with_host(iou_threshold=0))
    with pytest.raises(ciou.UserError, match="has cuts for 2 classes"):
        ciou.load(config.with_nms(class_min_scores=[0.5, 0.5]), trained.checkpoint)


def test_a_test_in_tiles_scores_what_predict_finds_in_them(small, trained):
    detector, paths = ciou.load(small.config(), trained.checkpoint), [image.path for image in trained.dataset.images]
    predicted = ciou.evaluate(dict(zip(paths, detector.predict(paths, tile=96), strict=True)), small.folder)["bbox"]
    assert ciou.evaluate(detector, small.folder, tile=96)["bbox"] == predicted != trained.scores["bbox"].summary


def test_training_leaves_a_picture_and_eval_draws_on_request(small, trained, tmp_path, command):
    assert Image.open(trained.work_dir / "training.png").width > 1000
    files = small.folder / "val.json", trained.work_dir / "results.json"
    assert "Recall" in command("eval", *files, "--plots", "--work-dir", tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"confusion.png", "precision_recall_bbox.png"}


def test_with_no_results_file_both_nms_are_drawn(detect, tmp_path):
    first, *_ = json.loads(detect("--json", "--score-thr", 0.001))["images"]
    assert (tmp_path / first["picture"]).is_file() and first["stock"] != first["ours"]


def test_an_exported_model_is_tested_and_detects_with_neither_torch_nor_a_host(small, trained, tmp_path, command):
    pytest.importorskip("onnxruntime")
    config, _, data, *options = small.arguments()
    command("export", config, trained.checkpoint, "-o", tmp_path / "model.onnx", *options)
    program = "import sys; sys.modules['torch'] = None; from ciou_plugin.cli import main; main()"

    def run(*arguments):
        return json.loads(subprocess.check_output([sys.executable, "-c", program, *arguments, "--json"], cwd=tmp_path))

    tested = run("test", "model.onnx", "--data", data)["bbox"]
    assert tested == pytest.approx(trained.scores["bbox"].summary, abs=0.01)
    run("detect", "model.onnx", *sorted((data / "images").glob("val_*")), "--out", "found.json")
    assert run("eval", data / "val.json", "found.json")["bbox"] == pytest.approx(tested, abs=1e-6)


def test_cocos_classes_get_cocos_ids(data):
    categories = json.loads((data / "coco/annotations/instances_val2017.json").read_bytes())["categories"]
    assert category_ids([each["name"] for each in categories]) == tuple(each["id"] for each in categories)
