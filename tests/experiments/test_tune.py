import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from ciou_plugin import evaluate as evaluate_detector
from ciou_plugin.data.dataset import read_dataset
from ciou_plugin.data.records import Source
from ciou_plugin.evaluation.metrics import evaluate
from ciou_plugin.experiments.tune.replay import Replay
from ciou_plugin.experiments.tune.search import grid, search
from ciou_plugin.hosts.predictor import Candidates
from ciou_plugin.ops.options import RECIPE_NMS, NMSOptions, plain_nms
from tests.configs import changed
from tests.evaluation.simulated import noisy_detections


def replay_of(shapes, seed=0, noise=0.06, cap=None, **fields):
    dataset = read_dataset(Source(shapes / "train.json"))
    found = noisy_detections(dataset, seed, noise)
    candidates = [
        Candidates(b.astype(np.float32), s.astype(np.float32), labels, **fields) for b, s, labels, *_ in found
    ]
    return Replay(dataset, candidates, np.arange(len(dataset.classes)), cap=cap)


def test_the_grid_varies_every_setting_and_tunes_plain_nms_too():
    settings = grid(0.47)
    assert len(settings) >= 100
    assert settings[0] == plain_nms(0.47)
    assert {plain_nms(0.3), plain_nms(0.85)} < set(settings)
    assert any(each.class_agnostic for each in settings)
    for name in ("criterion", "iou_threshold", "decay", "decay_threshold", "sigma", "merge_threshold", "merge_power"):
        assert len({getattr(each, name) for each in settings}) > 1


def test_merging_is_found_to_help_where_duplicates_scatter_around_the_truth(shapes):
    replay, merging = replay_of(shapes), NMSOptions(criterion="iou", merge_threshold=0.5)
    found = search(replay, [plain_nms(0.5), plain_nms(0.9), merging], plain_nms(0.9))
    assert (found.settings["tuned"], found.settings["plain"]) == (merging, plain_nms(0.5))
    assert found.gains["tuned", "plain"]["AP"].verdict == "better"
    for options, ap in found.tried.items():
        assert ap == pytest.approx(evaluate(replay.results(options), "bbox").summary["AP"], abs=1e-12)


def test_a_setting_that_wins_on_one_fold_alone_gains_nothing_on_held_out_images(shapes):
    """Merging fixes the boxes of the first image, and changes no other."""
    dataset = read_dataset(Source(shapes / "train.json"))
    candidates = []
    for image, (boxes, _, labels, *_) in enumerate(noisy_detections(dataset, 0, 0.0)):
        shift = (
            np.tile([0.12, -0.12, 0.0], len(boxes) // 3)[:, None]
            * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
            * [1, 0, 1, 0]
        )
        scores = np.tile(np.float32([0.9, 0.89, 0.88]), len(boxes) // 3)
        rows = slice(None) if image == 0 else slice(2, None, 3)
        candidates.append(Candidates(np.float32(boxes + shift)[rows], scores[rows], labels[rows]))
    replay = Replay(dataset, candidates, np.arange(len(dataset.classes)))
    merging = NMSOptions(criterion="iou", iou_threshold=0.75, merge_threshold=0.75)
    found = search(replay, [plain_nms(0.75), merging], plain_nms(0.75))
    assert found.scores["tuned"].summary["AP"] > found.scores["stock"].summary["AP"]
    assert found.gains["tuned", "stock"]["AP"].mean == 0


def test_the_recipes_rule_is_chosen_unless_tuning_beats_it_on_held_out_images(shapes):
    assert search(replay_of(shapes), [plain_nms(0.9), plain_nms(0.95)], plain_nms(0.9)).winner == "default"
    assert search(replay_of(shapes), [plain_nms(0.9)], plain_nms(0.9), "count").winner == "default"
    assert search(replay_of(shapes), [RECIPE_NMS], plain_nms(0.9)).winner == "default"


def test_each_class_is_counted_at_its_own_cut_and_nms_across_classes_is_found(shapes):
    """Each object is also seen, less surely, as the next class. The classes' scores lie far apart."""
    dataset, candidates, level = read_dataset(Source(shapes / "train.json")), [], np.float32([0.9, 0.5, 0.1])
    for boxes, _, labels, *_ in noisy_detections(dataset, 0, 0.0):
        boxes, labels = np.float32(boxes[::3]), labels[::3]
        ghosts = labels == 0  # at the level of the second class's true objects, so that no cut parts them
        clutter = np.float32([[-99, -99, -90, -90]])  # of the first class, and above all objects of the others
        labels = np.r_[labels, labels[ghosts] + 1]
        rows = np.vstack([boxes, boxes[ghosts], clutter]), np.float32([*level[labels], 0.7]), np.r_[labels, 0]
        candidates.append(Candidates(*rows))
    across = replace(plain_nms(0.8), class_agnostic=True)
    found = search(Replay(dataset, candidates, np.arange(3)), [plain_nms(0.8), across], plain_nms(0.8), "count")
    assert (found.winner, found.settings["tuned"]) == ("tuned", across)
    assert found.scores["tuned"].operating_point.count_error == 0 < found.scores["stock"].operating_point.count_error
    assert 0.7 < found.cuts["tuned"][0] < 0.9 and found.cuts["tuned"][2] < 0.1


def test_a_replay_caps_scales_and_clips_as_the_host_would(shapes):
    whole, cut = replay_of(shapes).results(plain_nms(0.5)), replay_of(shapes, cap=2, scale=(3, 1), clip=True)
    cut = cut.results(plain_nms(0.5))
    assert np.bincount(cut.image).max() == 2 < np.bincount(whole.image).max()
    assert (cut.boxes[:, 0] + cut.boxes[:, 2]).max() == 128
    assert cut.boxes[:, 2:].min() > 0


def check_prediction(command, config, checkpoint, data, options, folder):
    common = [checkpoint, "--data", data, "--json"]
    tuned = json.loads(command("tune-nms", config, *common, "--work-dir", folder, *options))
    tested = json.loads(command("test", tuned["config"], *common, "--work-dir", folder / "tuned"))
    stock = json.loads(command("test", config, *common, "--stock-nms", "--work-dir", folder / "stock", *options))
    assert tuned["bbox"]["AP"] > stock["bbox"]["AP"] > 0
    assert tested["bbox"] == pytest.approx(tuned["bbox"], abs=1e-6)
    assert stock["bbox"] == pytest.approx(tuned["all_images"]["stock"]["bbox"], abs=1e-6)
    return tuned


@pytest.mark.parametrize(("metric", "key"), [("f1", "F1"), ("count", "count error")])
def test_the_written_config_gives_the_printed_operating_point(small, checkpoint, command, tmp_path, metric, key):
    config, _, data, *options = small.arguments()
    common = [checkpoint, "--data", data, "--json", "--work-dir", tmp_path / "out"]
    tuned = json.loads(command("tune-nms", config, *common, "--metric", metric, *options))
    tested = json.loads(command("test", tuned["config"], *common))
    printed = tuned["all_images"][tuned["written"]]["operating_point"]["bbox"]
    assert tested["per_class"]["bbox"] == {
        name: pytest.approx(each) for name, each in tuned["per_class"]["bbox"].items()
    }
    assert tested["operating_point"]["bbox"] == pytest.approx(printed)
    assert tuned["nms"]["min_score"] == printed["score_threshold"]
    assert tuned["all_images"]["stock"]["operating_point"]["bbox"]["score_threshold"] > 0.001  # tuned too
    gain = tuned["held_out"]["tuned_against_stock"][key]
    assert gain["low"] <= gain["mean"] <= gain["high"]


def test_a_cap_and_a_min_score_bind_every_row_and_are_kept(small, checkpoint, command, tmp_path):
    config, _, data, *options = small.arguments()
    keys = ("model.test_cfg.nms.max_num", "model.test_cfg.nms.min_score")
    keys = keys if small.host == "mmdet" else ("MODEL.CIOU.NMS.MAX_NUM", "MODEL.CIOU.NMS.MIN_SCORE")
    common = [checkpoint, "--data", data, "--json", "--work-dir", tmp_path / "out"]
    tuned = json.loads(command("tune-nms", config, *common, *options, f"{keys[0]}=10", f"{keys[1]}=0.005"))
    assert all(row["bbox"]["AR10"] == row["bbox"]["AR100"] for row in tuned["all_images"].values())
    about = changed(tuned["config"]).checked()
    assert (about.detector.cap, about.detector.min_score) == (10, 0.005)
    assert json.loads(command("test", tuned["config"], *common))["bbox"] == pytest.approx(tuned["bbox"], abs=1e-6)


def test_a_config_across_classes_stays_so_under_one_table(small, checkpoint, command, tmp_path):
    small.config().with_nms(class_agnostic=True).save(path := tmp_path / f"across{small.config().suffixes[0]}")
    said = command("tune-nms", path, checkpoint, "--data", small.folder, "--work-dir", tmp_path / "out")
    tuned = json.loads((tmp_path / "out" / "tuning.json").read_bytes())
    assert said.count("95% interval\n") + said.count("95% interval \n") == 1 and tuned["advice"] in said
    assert (tuned["written"] == "tuned") == (tuned["held_out"]["tuned_against_default"]["AP"]["mean"] > 0)
    tested = evaluate_detector(tuned["config"], small.folder, checkpoint=checkpoint)
    assert tuned["nms"]["class_agnostic"] and tested["bbox"] == pytest.approx(tuned["bbox"], abs=1e-6)


def test_the_name_of_the_output_is_checked_before_the_network_runs(small, command, tmp_path):
    zoo = {"mmdet": "mmdet::atss/atss_r50_fpn_1x_coco", "detectron2": "detectron2::Base-RetinaNet.yaml"}[small.host]
    (tmp_path / "empty.pth").touch()
    said = command("tune-nms", zoo, tmp_path / "empty.pth", "-o", tmp_path / "tuned.txt", refused=True)
    assert said.endswith("end its name in .py." if small.host == "mmdet" else "end its name in .yaml or .yml.")


def test_the_written_config_gives_the_predicted_ap(small, checkpoint, command, tmp_path):
    config, _, data, *options = small.arguments()
    tuned = check_prediction(command, config, checkpoint, data, options, tmp_path)
    assert tuned["all_images"]["stock"]["nms"]["criterion"] == "iou"
    assert ("soft" in tuned["all_images"]) == (small.host == "mmdet") and "default" in tuned["all_images"]
    assert Image.open(tuned["plot"]).width > 1000


@pytest.mark.slow
@pytest.mark.guard
def test_a_configs_soft_nms_is_the_stock_baseline(small, checkpoint, command, tmp_path):
    if small.host != "mmdet":
        pytest.skip("only MMDetection has Soft-NMS")
    _, _, data, *options = small.arguments()
    soft = "{'_delete_':True,'type':'soft_nms','iou_threshold':0.3,'min_score':0.001}"
    written = tmp_path / "soft.py"
    written.write_text(f"_base_ = {small.config().source!r}\nmodel = dict(test_cfg=dict(nms={soft}))")
    assert (
        check_prediction(command, written, checkpoint, data, options, tmp_path / "out")["all_images"]["stock"]["nms"]
        == {}
    )


@pytest.mark.slow
def test_the_predicted_ap_holds_for_a_two_stage_detector(small, command, tmp_path):
    config, options = (
        f"{small.host}/small_mask_ciou",
        [each for each in small.options(steps=100, save_every=100) if "score_thr" not in each.lower()],
    )
    trained = command(
        "train", config, "--data", small.folder, "--work-dir", tmp_path / "run", "--json", "--cfg-options", *options
    )
    tuned = check_prediction(command, config, json.loads(trained)["checkpoint"], small.folder, [], tmp_path / "out")
    assert tuned["mask_ap"][tuned["written"]] >= tuned["mask_ap"]["stock"] > 0


@pytest.mark.slow
@pytest.mark.host("mmdet")
def test_tuning_yolox_nano_gains_on_held_out_coco_images(data, command, tmp_path):
    weights = data / "yolox_nano/yolox_nano_coco.pth"
    tuned = check_prediction(command, "yolox_nano_ciou", weights, data / "coco", [], tmp_path)
    assert tuned["held_out"]["default_against_stock"]["AP"]["verdict"] == "better"
