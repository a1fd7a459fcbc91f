import functools
import http.server
import json
import shutil
import threading
from dataclasses import replace

import pytest
import torch

from ciou_plugin import load_config
from ciou_plugin.data.layout import DataSpec
from ciou_plugin.engine.data import load_splits
from ciou_plugin.engine.train import train_on
from ciou_plugin.engine.weights import find_weights, zoo_weights
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.discovery import resolve
from ciou_plugin.hosts.training import Training
from tests.configs import read_history

TRAINED = {"steps": 40, "save_every": 20, "validate_every": 20}


@pytest.fixture
def served(trained, tmp_path, monkeypatch):
    """The address of the trained checkpoint on a server of our own, and the list of requests for it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.command)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=trained.work_dir)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{trained.checkpoint.name}?signed=yes", requests
        server.shutdown()


def first_layer(checkpoint):
    stored = torch.load(checkpoint, weights_only=False)
    return next(each for each in stored.get("state_dict", stored.get("model")).values() if each.ndim == 4)


def test_fine_tuning_needs_no_config(small, trained, served, tmp_path, command):
    flags = ["--weights", served[0], "--epochs", 2, "--batch-size", 6, "--work-dir", tmp_path / "run", "--json"]
    frozen = small.options(lr=0.0)[-1]
    printed = json.loads(
        command("train", f"{small.host}/small_ciou", "--data", small.folder, *flags, "--cfg-options", frozen)
    )
    assert [entry["iteration"] for entry in read_history(tmp_path / "run")] == [3, 6]  # 16 images
    assert torch.equal(first_layer(printed["checkpoint"]), first_layer(trained.checkpoint))


def test_a_checkpoint_is_downloaded_once(small, trained, served):
    address, requests = served
    for _ in range(2):
        assert find_weights(small.config(), address).read_bytes() == trained.checkpoint.read_bytes()
    assert requests.count("GET") == 1
    with pytest.raises(UserError, match=r"404.*check the address"):
        find_weights(small.config(), address.replace(".pth", ".gone"))


def test_the_zoos_weights_are_those_of_the_stock_config_that_a_file_builds_on(small, tmp_path, command):
    """Only the address is looked up: nothing is fetched."""
    mine, recipe = tmp_path / ("mine.py" if small.host == "mmdet" else "mine.yaml"), f"{small.host}/faster_rcnn_ciou"
    command("adapt", recipe, "-o", mine, "--loss", "diou")
    ending = {"mmdet": "faster_rcnn_r50_fpn_1x_coco_20200130-047c8118.pth", "detectron2": "model_final_b275ba.pkl"}
    assert zoo_weights(load_config(str(mine))).endswith(ending[small.host])
    unlisted = resolve("yolox_nano_ciou" if small.host == "mmdet" else "detectron2/fcos_ciou")  # YOLOX-tiny has some
    assert zoo_weights(load_config(unlisted)) is None
    assert "lists no weights" in command("test", f"{small.host}/small_ciou", "zoo", refused=True)


@pytest.mark.parametrize("flag", ["--epochs", "--batch-size"])
def test_a_flag_and_an_option_for_one_setting_are_refused(flag, small, command):
    assert "set the same thing" in command("train", flag, 2, *small.arguments(), refused=True)


def test_weights_of_another_architecture_are_refused(small, trained, tmp_path, command):
    flags = ["--data", small.folder, "--weights", trained.checkpoint, "--work-dir", tmp_path]
    sentence = command("train", f"{small.host}/small_mask_ciou", *flags, refused=True)
    assert "another model" in sentence and len(sentence) < 300


def test_a_new_class_count_is_one_line(small, trained, tmp_path, capfd):
    folder = shutil.copytree(small.folder, tmp_path / "data")
    labels = json.loads((folder / "train.json").read_text())
    labels["categories"].append({"id": 9, "name": "otter"})
    (folder / "train.json").write_text(json.dumps(labels))
    config = small.config(steps=1).fine_tuned(trained.checkpoint, None, None)
    train_on(config, load_splits(config, DataSpec(folder)), tmp_path / "run")
    printed = capfd.readouterr().err
    assert printed.count("start afresh") == 1 and len(printed) < 1000


@pytest.mark.parametrize("way", ["weights", "resume"])
def test_classes_in_another_order_keep_the_outputs_that_were_trained_for_them(way, small, trained, tmp_path):
    folder = shutil.copytree(small.folder, tmp_path / "data")
    for file in folder.glob("*.json"):
        labels = json.loads(file.read_text())
        for key, field in (("categories", "id"), ("annotations", "category_id")):
            for each in labels[key]:
                each[field] = each[field] % 3 + 1
        file.write_text(json.dumps(labels))
    config = small.config(steps=41 if way == "resume" else 1)
    config = config.fine_tuned(trained.checkpoint, None, None) if way == "weights" else config
    splits, resume = load_splits(config, DataSpec(folder)), way == "resume" and trained.checkpoint
    outcome, stored = train_on(config, splits, tmp_path / "run", resume=resume), config.checkpoint_classes
    assert stored(outcome.checkpoint) == stored(trained.checkpoint) != splits[0].classes
    renamed = [replace(each, classes=("otter", *each.classes[1:])) for each in splits]
    with pytest.raises(UserError, match="a run on other classes"):
        train_on(config, renamed, tmp_path / "other", resume=trained.checkpoint)


def test_the_best_checkpoint_is_reported_beside_the_last(small, trained, tmp_path, command):
    best = max(entry["bbox"]["AP"] for entry in read_history(trained.work_dir))
    stored = json.loads((trained.work_dir / "metrics.json").read_text())["best"]
    assert stored["bbox"]["AP"] == pytest.approx(best, abs=1e-3) and "best" in stored["checkpoint"]
    folder = shutil.copytree(trained.work_dir, tmp_path / "run")
    printed = command("train", "--resume", "--work-dir", folder, *small.arguments(**TRAINED))
    assert trained.best.checkpoint.name in printed and trained.checkpoint.name in printed


def test_a_run_that_worsens_late_reports_its_earlier_best(small, trained, tmp_path, monkeypatch):
    validate = Training.validate

    def spoil_the_second(monitor, iteration, detector, **rest):
        for parameter in detector.model.parameters() if iteration == 4 else ():
            parameter.data.zero_()
        return validate(monitor, iteration, detector, **rest)

    monkeypatch.setattr(Training, "validate", spoil_the_second)
    config = small.config(steps=6, validate_every=2, lr=1e-6).fine_tuned(trained.checkpoint, None, None)
    outcome = train_on(config, load_splits(config, DataSpec(small.folder)), tmp_path, save_best=True)
    assert outcome.best.scores["bbox"].summary["AP"] > outcome.scores["bbox"].summary["AP"]


def test_a_resume_takes_another_nms_and_opens_no_training_image(small, trained, tmp_path, monkeypatch):
    folder, config = shutil.copytree(trained.work_dir, tmp_path / "run"), small.config(**TRAINED, min_score=0.002)
    monkeypatch.setattr("ciou_plugin.data.pixels.measure", None)  # which reads an image that the cache does not know
    config = config.with_nms("stock")
    resumed = train_on(config, load_splits(config, DataSpec(small.folder)), folder, resume=True)
    assert torch.equal(first_layer(resumed.checkpoint), first_layer(trained.checkpoint))
    with pytest.raises(UserError, match="another config"):
        small.train(folder, resume=True, epochs=5, **TRAINED)


def test_tensorboard_gets_the_losses_and_ap(small, tmp_path, command):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logging = ["default_hooks.logger.interval=1"] * (small.host == "mmdet")
    command("train", "--tensorboard", "--work-dir", tmp_path, *small.arguments(steps=2), *logging)
    files = [events.EventAccumulator(str(file)).Reload() for file in tmp_path.rglob("events.out.*")]
    tags = {tag for file in files for tag in file.Tags()["scalars"]}
    assert {"lr", "loss_cls"} <= tags and tags & {"coco/bbox_mAP", "bbox/AP"}
