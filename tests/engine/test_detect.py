import json

import numpy as np
import pytest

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


def test_with_no_results_file_both_nms_are_drawn(detect, tmp_path):
    first, *_ = json.loads(detect("--json", "--score-thr", 0.001))["images"]
    assert (tmp_path / first["picture"]).is_file() and first["stock"] != first["ours"]


def test_cocos_classes_get_cocos_ids(data):
    categories = json.loads((data / "coco/annotations/instances_val2017.json").read_bytes())["categories"]
    assert category_ids([each["name"] for each in categories]) == tuple(each["id"] for each in categories)
