import importlib.util
import itertools
import json
import math
import pickle
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from mmdet import registry
from mmdet.registry import MODELS
from mmengine.hooks import CheckpointHook
from mmengine.registry import Registry, init_default_scope

from ciou_plugin.cli import main
from ciou_plugin.data.layout import DataSpec
from ciou_plugin.data.shapes import CLASSES, generate
from ciou_plugin.engine.data import load_splits, load_val
from ciou_plugin.engine.train import train_on
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.discovery import resolve
from ciou_plugin.hosts.swap import Swap
from ciou_plugin.mmdet.config.reading import ZOO, read_file
from ciou_plugin.mmdet.engine.data import mask_loaders, set_data
from ciou_plugin.mmdet.engine.speed import optimize_for_cpu
from tests.configs import changed, read_history, scored
from tests.data.writers import write_yolo

SHORT = ("train_cfg.max_iters=40", "train_dataloader.batch_size=2", "model.test_cfg.score_thr=0.001")


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    generate(folder, train=16, val=5)
    return folder


def train(recipe, options, folder, work_dir, **keywords):
    config = changed(resolve(f"mmdet/{recipe}"), options)
    return train_on(config, load_splits(config, DataSpec(folder)), work_dir, **keywords)


def score(config, checkpoint, folder):
    return scored(config, checkpoint, load_val(config, DataSpec(folder)))


@pytest.fixture(scope="module")
def trained(shapes, tmp_path_factory):
    best = ("train_cfg.val_interval=20", "default_hooks.checkpoint.save_best=coco/bbox_mAP")
    return train("small_ciou", SHORT + best, shapes, tmp_path_factory.mktemp("run"))


def test_yolox_nano_gains_ap_and_ar_on_real_coco_images(data, tmp_path, capfd):
    checkpoint = data / "yolox_nano" / "yolox_nano_coco.pth"
    with pytest.raises(SystemExit, match="0"):
        main(
            ["test", "yolox_nano_ciou", str(checkpoint), f"--data={data / 'coco'}", f"--work-dir={tmp_path}", "--json"]
        )
    metrics = json.loads(capfd.readouterr().out)["bbox"]
    assert metrics["AP"] >= 0.284 and metrics["AR100"] >= 0.41  # the stock NMS gives 0.280 and 0.404


@pytest.mark.slow
@pytest.mark.guard
def test_yolox_nano_keeps_its_ap_through_an_epoch_on_real_coco_images(data, tmp_path):
    start = data / "yolox_nano" / "yolox_nano_coco.pth"
    outcome = train("yolox_nano_ciou", ("train_cfg.max_epochs=1", f"load_from={start}"), data / "coco", tmp_path)
    assert outcome.scores["bbox"].summary["AP"] > 0.27
    saved, box_branch = torch.load(outcome.checkpoint), "bbox_head.multi_level_conv_reg.0.weight"
    assert saved["meta"]["iter"] == 12
    assert all(weights.isfinite().all() for weights in saved["state_dict"].values())
    assert not torch.allclose(saved["state_dict"][box_branch], torch.load(start)["state_dict"][box_branch])


@pytest.mark.slow
def test_yolox_nano_is_fine_tuned_on_yolo_labels_in_four_epochs(data, command, tmp_path):
    labels, start = write_yolo(data / "bccd", tmp_path / "bccd").parent, data / "yolox_nano" / "yolox_nano_coco.pth"
    flags = ["--data", labels, "--weights", start, "--epochs", 4, "--work-dir", tmp_path / "run", "--json"]
    assert json.loads(command("train", "yolox_nano_ciou", *flags))["bbox"]["AP"] > 0.52


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "folder", "kind", "least"),
    [("small_ciou", "bccd", "bbox", 0.45), ("small_mask_ciou", "nuclei", "segm", 0.25)],
)
def test_the_small_detectors_learn_real_data(recipe, folder, kind, least, data, tmp_path):
    assert train(recipe, (), data / folder, tmp_path).scores[kind].summary["AP"] >= least


def test_mmdetections_own_test_script_gives_our_ap_from_the_dumped_config(trained, tmp_path):
    script, config = ZOO.parent / "tools" / "test.py", trained.work_dir / "resolved_config.py"
    subprocess.run([sys.executable, script, config, trained.checkpoint, "--work-dir", tmp_path], check=True)
    theirs = json.loads(next(tmp_path.glob("2*/2*.json")).read_text())
    assert theirs["coco/bbox_mAP_50"] == round(trained.scores["bbox"].summary["AP50"], 3) > 0


def test_checkpoints_hold_only_plain_values_so_that_any_torch_loads_them(trained):
    assert len(torch.load(trained.checkpoint, weights_only=True)["meta"]["dataset_meta"]["classes"]) == 3


def test_the_best_checkpoint_is_chosen_by_mmdetections_name_for_ap(trained):
    assert len(list(trained.work_dir.glob("best_coco_bbox_mAP_iter_*.pth"))) == 1


@pytest.mark.parametrize("metric", ["bbox/AP", "coco/{}_precision"])
def test_the_best_checkpoint_is_chosen_by_our_name_or_by_one_class(metric, shapes, tmp_path):
    options = ("train_cfg.max_iters=2", f"default_hooks.checkpoint.save_best={metric.format(*CLASSES)}")
    assert train("small_ciou", options, shapes, tmp_path).best.checkpoint.name.startswith("best_")


@pytest.mark.parametrize(("template", "last"), [("iter_{}.pth", "iter_2.pth"), ("latest.pth", "latest.pth")])
def test_old_checkpoints_go_unless_a_new_one_has_taken_their_name(template, last, shapes, tmp_path):
    saving = dict(interval=1, save_best="coco/bbox_mAP", filename_tmpl=template)
    options = {f"default_hooks.checkpoint.{key}": value for key, value in saving.items()}
    options |= {"train_cfg.max_iters": 2, "train_cfg.val_interval": 1, "train_dataloader.batch_size": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(CheckpointHook.rule_map, "greater", lambda new, old: True)  # each validation is the best so far
        train("small_ciou", options, shapes, tmp_path)
    assert {path.name for path in tmp_path.glob("*.pth")} == {last, f"best_coco_bbox_mAP_{last}"}


def test_the_best_checkpoint_is_saved_for_a_config_whose_default_hooks_are_none(shapes, tmp_path):
    train("small_ciou", ("train_cfg.max_iters=2", "default_hooks=None"), shapes, tmp_path, save_best=True)
    assert len(list(tmp_path.glob("best_*.pth"))) == 1


def test_an_unknown_metric_stops_before_training(shapes, tmp_path):
    with pytest.raises(UserError, match="did you mean coco/bbox_mAP"):
        train("small_ciou", ("default_hooks.checkpoint.save_best=coco/segm_mAP",), shapes, tmp_path)


def test_a_transform_whose_package_is_missing_is_named_with_what_to_install(shapes, tmp_path, command):
    if importlib.util.find_spec("albumentations"):
        pytest.skip("albumentations is installed")
    blur = "_base_.train_dataloader.dataset.pipeline[3] = dict(type='Albu', transforms=[dict(type='Blur')])"
    (tmp_path / "albu.py").write_text(f"_base_ = {resolve('mmdet/small_ciou')!r}\n{blur}\n")
    sentence = command("train", tmp_path / "albu.py", "--data", shapes, "--work-dir", tmp_path / "run", refused=True)
    assert re.search("pip install .albumentations", sentence)


def test_one_overflow_in_mixed_precision_costs_one_update(shapes, tmp_path, capfd):
    calls = itertools.count()

    def overflow(module, inputs):
        return inputs[0] * math.inf if type(module).__name__ == "ResNet" and next(calls) == 1 else None

    with torch.nn.modules.module.register_module_forward_pre_hook(overflow):
        options = ("train_cfg.max_iters=3", "train_dataloader.batch_size=1")
        outcome = train("small_ciou", options, shapes, tmp_path, amp=True)
    assert "overflowed in 1 of" in capfd.readouterr().err
    assert all(each.isfinite().all() for each in torch.load(outcome.checkpoint)["state_dict"].values())


def test_bare_weights_are_refused_on_data_that_reorder_and_respell_their_classes(trained, shapes, tmp_path):
    torch.save(torch.load(trained.checkpoint)["state_dict"], tmp_path / "bare.pth")
    config = changed(str(trained.work_dir / "resolved_config.py"))
    val = replace(load_val(config, DataSpec(shapes)), classes=(*list(CLASSES)[1::-1], "motorbike"))
    with pytest.raises(UserError, match="motorbike"):
        scored(config, tmp_path / "bare.pth", val)


def test_a_head_with_more_outputs_than_the_checkpoint_has_names_is_scored_on_those(trained, shapes, tmp_path):
    stored = torch.load(trained.checkpoint)
    for part, unused in (("weight", 0.0), ("bias", -20.0)):
        own = stored["state_dict"][f"bbox_head.conv_cls.{part}"]
        stored["state_dict"][f"bbox_head.conv_cls.{part}"] = torch.cat(
            [own, own.new_full((77, *own.shape[1:]), unused)]
        )
    torch.save(stored, tmp_path / "wide.pth")
    found = score(changed(resolve("mmdet/small_ciou"), SHORT), tmp_path / "wide.pth", shapes)
    assert found.scores["bbox"].summary == pytest.approx(trained.scores["bbox"].summary, abs=1e-4)


def test_augmentation_and_stock_nms_each_change_the_detections(trained, shapes):
    config = resolve("mmdet/small_ciou")
    variants = [changed(config, SHORT), changed(config, SHORT).with_tta(), changed(config, SHORT, Swap(nms="stock"))]
    outcomes = [score(config, trained.checkpoint, shapes) for config in variants]
    assert len({outcome.results.scores.sum() for outcome in outcomes}) == 3
    assert all(outcome.scores["bbox"].summary["AR100"] > 0 for outcome in outcomes)


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("model.bbox_head.stacked_convs=2", "lacks"),
        ("model.backbone.stem_channels=8", "another model"),
        ("model.bbox_head.colour=red", "colour"),
    ],
)
def test_a_model_that_the_checkpoint_does_not_fit_is_refused(option, words, trained, shapes):
    with pytest.raises(UserError, match=words):
        score(changed(resolve("mmdet/small_ciou"), (option,)), trained.checkpoint, shapes)


def test_bare_weights_for_another_number_of_classes_are_refused(trained, data, tmp_path):
    torch.save(torch.load(trained.checkpoint)["state_dict"], tmp_path / "bare.pth")
    with pytest.raises(UserError, match="another number of classes"):
        score(changed(resolve("mmdet/small_ciou")), tmp_path / "bare.pth", data / "coco")


@pytest.mark.parametrize("option", ["train_cfg.max_iter=3", "optim_wrapper.optimizer.type=Adom", "load_from=gone.pth"])
def test_a_setting_that_the_runner_rejects_is_the_users_error(option, shapes, tmp_path):
    with pytest.raises(UserError, match=r"max_iter|Adom|gone\.pth"):
        train("small_ciou", (option,), shapes, tmp_path)


def test_mixed_precision_trains(shapes, tmp_path):
    options = ("train_cfg.max_iters=2", "train_dataloader.batch_size=1")
    outcomes = [train("small_ciou", options, shapes, tmp_path / str(amp), amp=amp) for amp in (False, True)]
    full, mixed = (torch.load(each.checkpoint)["state_dict"]["backbone.conv1.weight"] for each in outcomes)
    assert not torch.equal(full, mixed) and torch.allclose(full, mixed, atol=0.01)


def test_a_config_for_polygons_trains_on_run_length_masks(shapes, tmp_path):
    options = ("train_cfg.max_iters=1", "default_hooks.logger.interval=1", "val_cfg=None", "val_dataloader=None")
    polygons = ("val_evaluator=None", "train_dataloader.dataset.pipeline.1.poly2mask=False")
    train("small_mask_ciou", options + polygons, shapes, tmp_path)
    assert json.loads(next(tmp_path.glob("2*/vis_data/scalars.json")).read_text())["loss_mask"] > 0


@pytest.mark.parametrize("recipe", ["yolox_nano_ciou", "small_mask_ciou"])
def test_the_quicker_cpu_model_computes_the_same_features(recipe):
    init_default_scope("mmdet")
    torch.manual_seed(0)
    model, image = MODELS.build(read_file(resolve(f"mmdet/{recipe}")).model).eval(), torch.randn(2, 3, 64, 96)
    with torch.no_grad():
        before = model.extract_feat(image)
        optimize_for_cpu(model)
        after = model.extract_feat(image)
    torch.testing.assert_close(after, before, atol=1e-5, rtol=1e-4)
    assert after[0].is_contiguous() == (recipe == "small_mask_ciou")  # mmcv's RoIAlign needs the usual order


def test_masks_are_scored_exported_and_drawn(shapes, tmp_path, capfd):
    checkpoint = train("small_mask_ciou", ("train_cfg.max_iters=3",), shapes, tmp_path).checkpoint
    outputs = [f"--work-dir={tmp_path}", f"--out={tmp_path / 'out.pkl'}", f"--show-dir={tmp_path / 'pictures'}"]
    with pytest.raises(SystemExit, match="0"):
        main(["test", "mmdet/small_mask_ciou", str(checkpoint), f"--data={shapes}", *outputs])
    assert "Masks by class" in capfd.readouterr().out
    found = pickle.loads((tmp_path / "out.pkl").read_bytes())[0]["pred_instances"]
    assert len(found["masks"]) == len(found["bboxes"]) > 0
    assert len(list((tmp_path / "pictures").iterdir())) == 5


def test_the_pipeline_of_the_last_epochs_is_among_those_that_read_masks():
    cfg = read_file(resolve("rtmdet_ins_ciou"))
    assert "'poly2mask': False" in str(cfg.custom_hooks)
    for step in mask_loaders(cfg):
        step.poly2mask = True
    assert "'poly2mask': False" not in str([cfg.train_dataloader, cfg.custom_hooks])


@pytest.mark.parametrize("name", ["htc/htc_r50_fpn_1x_coco.py", "fast_rcnn/fast-rcnn_r50_fpn_1x_coco.py"])
def test_a_config_that_trains_on_more_than_a_coco_file_is_refused(name, tmp_path):
    with pytest.raises(UserError, match="semantic maps or stored proposals"):
        set_data(read_file(f"mmdet::{name}"), tmp_path, tmp_path, ["a"])


def test_a_run_that_stops_early_saves_the_model_that_it_reports(shapes, tmp_path):
    hook = "dict(type='EarlyStoppingHook', monitor='coco/bbox_mAP', stopping_threshold=-1)"
    (tmp_path / "early.py").write_text(f"_base_ = {resolve('mmdet/small_ciou')!r}\ncustom_hooks = [{hook}]\n")
    config = changed(
        str(tmp_path / "early.py"), (*SHORT, "train_cfg.val_interval=3", "default_hooks.checkpoint.interval=2")
    )
    outcome = train_on(config, load_splits(config, DataSpec(shapes)), tmp_path / "run")
    assert [entry["iteration"] for entry in read_history(outcome.work_dir)] == [3]
    assert torch.load(outcome.checkpoint)["meta"]["iter"] == 3


def test_bare_weights_keep_the_configs_class_order_on_data_with_another(trained, shapes, tmp_path):
    stored = torch.load(trained.checkpoint)
    torch.save(stored["state_dict"], tmp_path / "bare.pth")
    classes = tuple(stored["meta"]["dataset_meta"]["classes"])
    config = changed(str(trained.work_dir / "resolved_config.py"))
    assert config.load(tmp_path / "bare.pth", classes[::-1], "cpu").classes == classes


def test_a_config_that_imports_its_classes_trains_and_tests(shapes, ciou, tmp_path):
    cfg = changed("mmdet/small_ciou", ("train_cfg.max_iters=2",)).cfg
    cfg.default_scope = None  # as in MMDetection's own configs of this kind
    cfg.pop("custom_imports"), cfg.pop("nms")
    cfg.model.test_cfg.nms = {"iou_threshold": 0.5}
    init_default_scope("mmdet")
    text, imports = re.sub(r"_scope_='mmdet',?", "", cfg.pretty_text), []
    registries = [each for each in vars(registry).values() if isinstance(each, Registry)]
    for name in set(re.findall(r"type='(\w+)'", text)) - {"GN", "Normal", "nms"}:
        found = next(each.get(name) for each in registries if each.get(name))
        imports.append(f"from {found.__module__} import {found.__name__}\n")
        text = text.replace(f"type='{name}'", f"type={found.__name__}")
    (tmp_path / "lazy.py").write_text("".join(imports) + text)
    ciou("train", "lazy.py", "--data", shapes, "--adapt", cwd=tmp_path)
    folder = tmp_path / "work_dirs" / "lazy"
    assert torch.load(folder / "iter_2.pth", weights_only=True)["meta"]["iter"] == 2
    assert score(changed(str(tmp_path / "lazy.py")).with_tta(), folder / "iter_2.pth", shapes).scores
    assert changed(str(folder / "resolved_config.py")).summary.val.annotations.is_file()
