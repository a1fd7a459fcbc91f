import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from ciou_plugin.engine.outputs import category_ids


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
