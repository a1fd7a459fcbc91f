import functools
import http.server
import json
import pickle
import re
import shutil
import threading
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.data.detection_utils import read_image
from detectron2.engine import DefaultPredictor
from detectron2.evaluation import COCOEvaluator

from ciou_plugin import cluster_nms
from ciou_plugin.data.layout import DataSpec
from ciou_plugin.detectron2 import add_ciou_config
from ciou_plugin.engine.data import load_splits, load_val
from ciou_plugin.engine.train import train_on
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.checkpoints import mark_last
from ciou_plugin.hosts.recipes import FOLDER
from ciou_plugin.hosts.swap import Swap
from ciou_plugin.ops.options import RECIPE_NMS
from tests.configs import changed, read_history, scored
from tests.detectron2 import models

ADAPT = Swap("ciou", nms=RECIPE_NMS)
TINY = ("INPUT.MIN_SIZE_TRAIN=[64]", "INPUT.MIN_SIZE_TEST=64", "SOLVER.IMS_PER_BATCH=2", "TEST.EVAL_PERIOD=0")


def small(*options, recipe="small_ciou", iterations=4, swap=models.NOTHING):
    schedule = (f"SOLVER.MAX_ITER={iterations}", "SOLVER.WARMUP_ITERS=2")
    return changed(str(FOLDER / "detectron2" / f"{recipe}.yaml"), TINY + schedule + options, swap)


def train(config, folder, work_dir, **keywords):
    return train_on(config, load_splits(config, DataSpec(folder)), work_dir, **keywords)


def weights(path):
    return torch.load(path)["model"]


def same(one, other):
    return all(torch.equal(tensor, other[name]) for name, tensor in one.items())


@pytest.fixture(scope="module")
def learned(scenes, tmp_path_factory):
    """A Mask R-CNN that has learned a little, scored on its training images."""
    config = small(recipe="small_mask_ciou", iterations=60)
    split, _ = load_splits(config, DataSpec(scenes))
    return config, split, train_on(config, (split, split), tmp_path_factory.mktemp("learned"))


def test_default_predictor_and_coco_evaluator_give_our_detections_and_our_ap(learned, scenes):
    _, split, outcome = learned
    cfg = get_cfg()
    add_ciou_config(cfg)
    cfg.merge_from_file(str(outcome.work_dir / "config.yaml"))
    cfg.MODEL.WEIGHTS = str(outcome.checkpoint)
    predictor = DefaultPredictor(cfg)
    register_coco_instances("scenes", {}, str(scenes / "train.json"), str(scenes / "images"))
    DatasetCatalog.get("scenes")  # which fills in its classes
    evaluator = COCOEvaluator("scenes", distributed=False)
    evaluator.reset()
    for image, image_id, ours in zip(split.images, split.image_ids, outcome.detections, strict=True):
        outputs = predictor(read_image(str(image.path), "BGR"))
        np.testing.assert_array_equal(outputs["instances"].pred_boxes.tensor, ours.boxes)
        evaluator.process([{"image_id": int(image_id)}], [outputs])
    theirs = evaluator.evaluate()
    for kind in ("bbox", "segm"):
        assert outcome.scores[kind].summary["AP"] > 0
        for name in ("AP", "AP50", "AP75", "APs"):
            assert outcome.scores[kind].summary[name] == pytest.approx(theirs[kind][name] / 100, abs=1e-9)


def test_test_gives_the_ap_that_training_ended_with(learned):
    config, split, outcome = learned
    again = scored(config, outcome.checkpoint, split)
    assert {kind: each.summary for kind, each in again.scores.items()} == {
        kind: each.summary for kind, each in outcome.scores.items()
    }


def test_training_ends_with_the_test_time_augmentation_that_the_config_enables(scenes, tmp_path):
    augmented = ("TEST.AUG.ENABLED=True", "TEST.AUG.MIN_SIZES=(64,)", "TEST.DETECTIONS_PER_IMAGE=5")
    config = small(*augmented, recipe="small_mask_ciou", iterations=2)
    outcome = train(config, scenes, tmp_path)
    again = scored(config, outcome.checkpoint, load_val(config, DataSpec(scenes)))
    assert len(outcome.results) > 0
    np.testing.assert_array_equal(outcome.results.boxes, again.results.boxes)


def test_test_time_augmentation_changes_the_detections_and_is_refused_where_there_is_none(learned, tmp_path):
    config, split, outcome = learned
    augmented = config.with_options(["TEST.AUG.MIN_SIZES=(64,)"]).with_tta()
    (found,) = augmented.load(outcome.checkpoint, None, "cpu").predict(split.images[:1])
    assert len(found.rles) == len(found.boxes) > 0
    assert not np.array_equal(found.boxes, outcome.detections[0].boxes)
    torch.save(models.model("retinanet").state_dict(), tmp_path / "weights.pth")
    with pytest.raises(UserError, match="only for R-CNNs"):
        models.config("retinanet").with_tta().load(tmp_path / "weights.pth", "abc", "cpu")


@pytest.mark.parametrize("name", ["cascade_rcnn", "retinanet", "fcos"])
def test_the_candidates_predict_our_detections_exactly(name, scenes, tmp_path):
    torch.save(models.model(name).state_dict(), tmp_path / "weights.pth")
    images = load_val(models.config(name), DataSpec(scenes)).images
    ours = models.config(name, ADAPT).load(tmp_path / "weights.pth", "abc", "cpu")
    for entering, found in zip(ours.candidates(images), ours.predict(images), strict=True):
        options = asdict(replace(RECIPE_NMS, max_num=models.config(name).detector.cap))
        boxes, scores, keep = (each.numpy() for each in cluster_nms(*map(torch.from_numpy, entering[:3]), **options))
        boxes = (boxes * np.float32(entering.scale * 2)).clip(0, 64)
        shown = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        assert entering.clip and entering.scale == (0.8, 0.8) and len(found.boxes) > 3
        np.testing.assert_array_equal(found.boxes, boxes[shown])
        np.testing.assert_array_equal(found.scores, scores[shown])
        np.testing.assert_array_equal(found.labels, entering.labels[keep][shown])


def test_a_seed_fixes_the_weights_and_nothing_is_printed(scenes, tmp_path, capfd):
    first, again, other = (
        weights(train(small(), scenes, tmp_path / str(run), seed=seed).checkpoint) for run, seed in enumerate([1, 1, 2])
    )
    assert same(first, again) and not same(first, other)
    printed = capfd.readouterr()
    assert printed.out == "" and "total_loss" not in printed.err and "Warning" not in printed.err
    assert "total_loss" in (tmp_path / "0" / "log.txt").read_text()


def test_initial_weights_and_data_order_are_the_same_whatever_the_loss(scenes, tmp_path):
    """With a learning rate of 0 the weights stay as they began, and the batch-norm statistics record the images."""
    configs = [
        models.config("faster_rcnn", swap, "SOLVER.BASE_LR=0", "MODEL.RESNETS.NORM=BN", "SOLVER.MAX_ITER=4")
        for swap in (Swap(), Swap("giou"), Swap("ciou", 3))
    ]
    stock, *others = (
        weights(train(config, scenes, tmp_path / str(run)).checkpoint) for run, config in enumerate(configs)
    )
    assert stock["backbone.bottom_up.res3.0.conv1.norm.running_mean"].any()
    assert all(same(stock, other) for other in others)


def test_a_resumed_run_goes_on_with_the_schedule_and_the_momentum(scenes, tmp_path):
    config = small("SOLVER.CHECKPOINT_PERIOD=1", "TEST.EVAL_PERIOD=2")
    whole = train(config, scenes, tmp_path / "whole").work_dir
    cut = Path(shutil.copytree(whole, tmp_path / "cut", ignore=shutil.ignore_patterns("model_0000002*", "log.txt")))

    def optimizer(checkpoint):
        state = checkpoint["trainer"]["optimizer"]
        return state["param_groups"], list(state["state"].values())[-1]["momentum_buffer"]

    stored = torch.load(cut / "model_0000001.pth")
    optimizer(stored)[1].fill_(50)  # far above any gradient, so that it can be recognised
    torch.save(stored, cut / "model_0000001.pth")
    mark_last(cut, cut / "model_0000001.pth")
    train(config, scenes, cut, resume=True)
    assert "Starting training from iteration 2" in (cut / "log.txt").read_text()
    assert [entry["iteration"] for entry in read_history(cut)] == [2, 4]
    (rates, momentum), (unbroken, _) = (optimizer(torch.load(run / "model_0000002.pth")) for run in (cut, whole))
    assert rates == unbroken
    assert momentum.mean().item() == pytest.approx(0.9 * 50, abs=2)


def test_a_run_that_ended_before_its_final_checkpoint_gets_one_on_resuming(scenes, tmp_path):
    config = small("SOLVER.CHECKPOINT_PERIOD=2", iterations=2)
    train(config, scenes, tmp_path).checkpoint.unlink()
    mark_last(tmp_path, tmp_path / "model_0000001.pth")
    assert same(
        weights(train(config, scenes, tmp_path, resume=True).checkpoint), weights(tmp_path / "model_0000001.pth")
    )


def test_a_lazy_config_trains_and_leaves_a_config_that_fits_its_checkpoint(scenes, tmp_path):
    sampler = "{_target_:detectron2.data.samplers.TrainingSampler,size:6}"
    outcome = train(models.config("fcos", ADAPT, f"dataloader.train.sampler={sampler}"), scenes, tmp_path)
    saved = changed(str(tmp_path / "config.py"))
    assert f"model.num_classes = {len(outcome.scores['bbox'].per_class)}\n" in saved.checked().text
    assert saved.load(outcome.checkpoint, None, "cpu").classes == tuple(outcome.scores["bbox"].per_class)


def test_the_final_checkpoint_is_found_under_the_configs_own_prefix(scenes, tmp_path):
    config = models.config("fcos", Swap(), "train.checkpointer={period:9,file_prefix:mine}")
    assert train(config, scenes, tmp_path).checkpoint == tmp_path / "mine_final.pth"


def test_the_saved_config_replaces_a_failed_runs_but_never_the_users(scenes, tmp_path):
    with pytest.raises(UserError, match="data loader"):
        train(small("DATALOADER.SAMPLER_TRAIN=mine"), scenes, tmp_path / "failed")
    (tmp_path / "config.yaml").write_text("mine")
    for folder in (tmp_path / "failed", tmp_path):
        train(small(iterations=1), scenes, folder)
    assert "SAMPLER_TRAIN: TrainingSampler" in (tmp_path / "failed" / "config.yaml").read_text()
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_crops_train_on_masks_beside_an_image_with_no_object(scenes, tmp_path):
    folder = shutil.copytree(scenes, tmp_path / "data")
    labels = json.loads((folder / "train.json").read_text())
    labels["annotations"] = [each for each in labels["annotations"] if each["image_id"] > 3]
    (folder / "train.json").write_text(json.dumps(labels))
    config = small("DATALOADER.FILTER_EMPTY_ANNOTATIONS=False", "INPUT.CROP.ENABLED=True", recipe="small_mask_ciou")
    assert "segm" in train(config, folder, tmp_path / "run").scores


def test_a_lazy_config_is_fine_tuned_with_adamw_into_a_checkpoint_that_any_torch_reads(scenes, tmp_path):
    source, shrinking = models.STOCK["fcos"]
    adamw = "optimizer={_target_:torch.optim.AdamW,lr:0.001,betas:[0.9,0.99],params:{_target_:%s}}"
    options = [each for each in shrinking if not each.startswith(("train.max_iter", "dataloader.train.total"))]
    options.append(adamw % "detectron2.solver.get_default_optimizer_params")
    outcome = train(changed(f"detectron2::{source}", options).fine_tuned(None, 2, 4), scenes, tmp_path)
    stored = torch.load(outcome.checkpoint, weights_only=True)
    assert stored["iteration"] + 1 == 4  # 6 images
    assert stored["trainer"]["optimizer"]["param_groups"][0]["initial_lr"] == 0.001  # as it was typed
    assert "lr_multiplier.warmup_length = 0.5" in (tmp_path / "config.py").read_text()


@pytest.mark.parametrize(("epochs", "warm_up", "steps"), [(1, 2, ()), (30, 18, (60, 80))])
def test_epochs_rescale_a_yaml_schedule(epochs, warm_up, steps):
    config = changed("detectron2::COCO-Detection/retinanet_R_50_FPN_1x.yaml").fine_tuned(None, epochs, 2)
    config.fit_schedule(images=6)
    solver = config.cfg.SOLVER
    assert (3 * epochs, warm_up, steps) == (solver.MAX_ITER, solver.WARMUP_ITERS, solver.STEPS)
    assert solver.BASE_LR == 0.01 * 2 / 16
    config.build_optimizer(torch.nn.Linear(1, 1))


def test_initial_weights_are_matched_by_their_keys_endings_where_the_name_asks(learned, scenes, tmp_path):
    start, inner = weights(learned[2].checkpoint), "backbone.bottom_up."
    torch.save({key.removeprefix(inner): start[key] for key in start if key.startswith(inner)}, tmp_path / "body.pth")
    option = f"MODEL.WEIGHTS={tmp_path}/body.pth?matching_heuristics=True"
    config = small(option, "SOLVER.BASE_LR=0", recipe="small_mask_ciou", iterations=1)
    found = weights(train(config, scenes, tmp_path / "run").checkpoint)
    assert torch.equal(found[f"{inner}stem.conv1.weight"], start[f"{inner}stem.conv1.weight"])


def test_precise_batch_norm_is_applied_before_the_checkpoint(scenes, tmp_path):
    precise = ("TEST.PRECISE_BN.ENABLED=True", "TEST.PRECISE_BN.NUM_ITER=2")
    plain, found = (
        weights(train(small(*each), scenes, tmp_path / str(len(each))).checkpoint) for each in ((), precise)
    )
    assert torch.equal(plain["head.bbox_pred.weight"], found["head.bbox_pred.weight"])
    assert not torch.equal(*(each["backbone.bottom_up.stem.conv1.norm.running_mean"] for each in (plain, found)))


def test_masks_train_from_real_polygons_with_crowds_through_loader_processes(data, tmp_path):
    config = small("DATALOADER.NUM_WORKERS=1", "TEST.DETECTIONS_PER_IMAGE=1", recipe="small_mask_ciou", iterations=2)
    coco = json.loads((data / "coco/annotations/instances_val2017.json").read_bytes())
    crowded = sorted({each["image_id"] for each in coco["annotations"] if each["iscrowd"]})[:2]
    coco["images"] = [each for each in coco["images"] if each["id"] in crowded]
    coco["annotations"] = [each for each in coco["annotations"] if each["image_id"] in crowded]
    (tmp_path / "two.json").write_text(json.dumps(coco))
    split = load_val(config, DataSpec(None, None, None, tmp_path / "two.json", data / "coco/val2017"))
    train_on(config, (split, split), tmp_path / "run")
    assert float(re.search(r"loss_mask: (\S+)", (tmp_path / "run" / "log.txt").read_text())[1]) > 0.1


@pytest.mark.parametrize("recipe", ["small_ciou", "small_giou", "small_mask_ciou"])
def test_a_run_that_diverges_stops_with_the_iteration_and_the_cause(recipe, scenes, tmp_path):
    config = small("SOLVER.BASE_LR=1e30", "SOLVER.CHECKPOINT_PERIOD=100", recipe=recipe, iterations=20)
    with pytest.raises(UserError, match=r"stopped at iteration \d+, where .* NaN or infinite: the learning rate"):
        train(config, scenes, tmp_path)
    assert not any(tmp_path.glob("*.pth"))


@pytest.mark.parametrize(
    ("config", "keywords", "message"),
    [
        (small("MODEL.DEVICE=cpu"), {"amp": True}, "needs a CUDA GPU"),
        (small(iterations=0), {}, "number of iterations is 0"),
        (small("MODEL.WEIGHTS=gone.pth"), {}, "gone.pth do not exist: set MODEL.WEIGHTS"),
        (small("MODEL.BACKBONE.NAME=mine"), {}, "cannot build the model"),
        (small("SOLVER.LR_SCHEDULER_NAME=mine"), {}, "cannot build the optimizer"),
        (small("DATALOADER.SAMPLER_TRAIN=mine"), {}, "cannot build the data loader"),
        (models.config("keypoint_rcnn"), {}, "needs more labels than boxes and masks"),
        (changed("detectron2::COCO-Detection/rpn_R_50_FPN_1x.yaml"), {}, "does not go from images to labelled boxes"),
    ],
)
def test_a_run_that_cannot_start_says_why(config, keywords, message, scenes, tmp_path):
    with pytest.raises(UserError, match=message):
        train(config, scenes, tmp_path, **keywords)


def test_initial_weights_are_downloaded_and_may_have_other_classes(learned, scenes, tmp_path, monkeypatch, capfd):
    state = {name: tensor.numpy() for name, tensor in weights(learned[2].checkpoint).items()}
    state["roi_heads.box_predictor.cls_score.bias"] = np.zeros(81, np.float32)
    (tmp_path / "zoo.pkl").write_bytes(pickle.dumps({"model": state, "__author__": "a test"}))
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def start_from(name):
            option = f"MODEL.WEIGHTS=http://127.0.0.1:{server.server_port}/{name}"
            return train(
                small(option, "SOLVER.BASE_LR=0", recipe="small_mask_ciou", iterations=1), scenes, tmp_path / name[:3]
            )

        try:
            found = weights(start_from("zoo.pkl").checkpoint)
            with pytest.raises(UserError, match=r"cannot be downloaded \(HTTP Error 404.*set MODEL\.WEIGHTS"):
                start_from("gone.pkl")
        finally:
            server.shutdown()
    np.testing.assert_array_equal(found["backbone.fpn_output2.weight"], state["backbone.fpn_output2.weight"])
    assert "start afresh: 'roi_heads.box_predictor.cls_score" in capfd.readouterr().err


@pytest.mark.parametrize("name", ["mask_rcnn", "cascade_rcnn", "retinanet"])
def test_a_stock_checkpoint_in_the_model_zoos_format_loads_with_the_configs_classes(name, tmp_path):
    stock = models.build_model(models.config(name).copy(), range(80), "cpu")
    state = {key: tensor.numpy() for key, tensor in stock.state_dict().items()}
    state |= {"pixel_mean": np.zeros((3, 1, 1)), "anchor_generator.cell_anchors.0": np.zeros((3, 4))}
    (tmp_path / "zoo.pkl").write_bytes(pickle.dumps({"model": state, "__author__": "a test"}))
    for given in (None, ["dog", "person"]):
        assert models.config(name, ADAPT).load(tmp_path / "zoo.pkl", given, "cpu").classes[:2] == ("person", "bicycle")
    with pytest.raises(UserError, match=r"another number of classes .its .*cls_score.weight"):
        models.config(name, ADAPT).load(tmp_path / "zoo.pkl", ["cell", "dog"], "cpu")


def test_weights_that_do_not_fit_are_refused(learned, scenes, tmp_path):
    config, _, outcome = learned
    (tmp_path / "cut.pth").write_bytes(outcome.checkpoint.read_bytes()[:5000])
    torch.save({"meta": {}, "state_dict": {}}, tmp_path / "mmdet.pth")
    torch.save({"model": {"other.weight": torch.zeros(1)}}, tmp_path / "other.pth")
    torch.save(torch.load(outcome.checkpoint) | {"ciou_plugin": {"format": 2}}, tmp_path / "newer.pth")
    shallower = config.with_options({"MODEL.ROI_BOX_HEAD.NUM_FC": 1})
    for own, path, message in [
        (config, tmp_path / "cut.pth", "not a whole Detectron2 checkpoint"),
        (config, tmp_path / "mmdet.pth", "not a whole Detectron2 checkpoint"),
        (config, tmp_path / "other.pth", "it lacks"),
        (config, tmp_path / "newer.pth", "newer ciou-plugin"),
        (shallower, outcome.checkpoint, "no place for roi_heads.box_head.fc2"),
    ]:
        with pytest.raises(UserError, match=message):
            own.load(path, "abc", "cpu")
    for path, message in [
        (tmp_path / "other.pth", "none of its tensors"),
        (outcome.checkpoint, "another model"),
    ]:
        with pytest.raises(UserError, match=message):
            train(small(f"MODEL.WEIGHTS={path}"), scenes, tmp_path / "run")


def test_the_commands_adapt_train_and_test_a_detectron2_config(ciou, scenes, tmp_path):
    source, options = models.STOCK["faster_rcnn"]
    ciou("adapt", f"detectron2::{source}", "-o", "ours.yaml", "--cfg-options", *options, cwd=tmp_path)
    trained = ciou("train", "ours.yaml", "--data", scenes, "--work-dir", "run", "--json", cwd=tmp_path)
    assert json.loads(trained.stdout)["bbox"] == json.loads((tmp_path / "run/metrics.json").read_bytes())["bbox"]
    tested = ciou("test", "ours.yaml", "run/model_final.pth", "--data", scenes, "--json", cwd=tmp_path)
    assert json.loads(tested.stdout)["bbox"] == json.loads(trained.stdout)["bbox"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "folder", "kind", "least"),
    [("small_ciou", "bccd", "bbox", 0.4), ("small_mask_ciou", "nuclei", "segm", 0.3)],
)
def test_the_small_detectors_learn_real_data(recipe, folder, kind, least, ciou, data, tmp_path):
    done = ciou("train", f"detectron2/{recipe}", "--data", data / folder, "--work-dir", tmp_path, "--json")
    assert json.loads(done.stdout)[kind]["AP"] > least
