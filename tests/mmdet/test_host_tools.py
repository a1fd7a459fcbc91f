"""A config of ours in MMDetection's own tools, and recording from real models."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmdet.registry import MODELS
from mmengine import Config
from mmengine.runner import Runner

from ciou_plugin import cluster_nms
from ciou_plugin.data import shapes
from ciou_plugin.hosts.swap import Swap
from ciou_plugin.mmdet import CompleteIoULoss
from ciou_plugin.mmdet.config.reading import ZOO, read_file
from ciou_plugin.ops.options import RECIPE_NMS, plain_nms
from tests.mmdet.shrunken import SIZE, batch, build, predict, recording, replayed, shrink, stock
from tests.ops.helpers import changed_options

RECIPE = str(Path(__file__).parents[2] / "configs" / "mmdet" / "yolox_nano_ciou.py")
FASTER, RETINA = "faster_rcnn/faster-rcnn_r50_fpn_1x_coco", "retinanet/retinanet_r50_fpn_1x_coco"


def test_the_hosts_test_script_and_both_inference_apis_give_the_same_detections(data, tmp_path):
    checkpoint = str(data / "yolox_nano" / "yolox_nano_coco.pth")
    truth = json.loads((data / "coco" / "annotations" / "instances_val2017.json").read_bytes())
    truth["images"] = truth["images"][:3]
    (tmp_path / "val.json").write_text(json.dumps(truth))
    options = {
        "test_dataloader.dataset.data_root": data / "coco",
        "test_dataloader.dataset.ann_file": tmp_path / "val.json",
        "test_dataloader.batch_size": 1,
        "test_dataloader.num_workers": 0,
        "test_dataloader.persistent_workers": False,
        "test_evaluator.ann_file": tmp_path / "val.json",
    }
    command = [sys.executable, ZOO.parent / "tools" / "test.py", RECIPE, checkpoint, "--out", tmp_path / "out.pkl"]
    command += ["--work-dir", tmp_path, "--cfg-options", *(f"{key}={value}" for key, value in options.items())]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    results = pickle.loads((tmp_path / "out.pkl").read_bytes())
    assert len(results) == 3

    model = init_detector(RECIPE, checkpoint, device="cpu")
    inferencer = DetInferencer(str(tmp_path / "yolox_nano_ciou.py"), checkpoint, device="cpu", show_progress=False)
    for result in results:
        with recording() as calls:
            direct = inference_detector(model, result["img_path"]).pred_instances
        inferred = inferencer(result["img_path"], return_datasamples=True)["predictions"][0].pred_instances
        expected = cluster_nms(*calls[0][:3], **changed_options(RECIPE_NMS), min_score=0.01)
        for found in (result["pred_instances"], direct, inferred):
            torch.testing.assert_close(found["bboxes"], expected.boxes, atol=1e-2, rtol=0)
            torch.testing.assert_close(found["scores"], expected.scores, atol=1e-4, rtol=0)


def test_an_adapted_config_survives_the_hosts_dump_resume_and_checkpoint(tmp_path):
    shapes.generate(tmp_path, train=2, val=1, size=SIZE)
    cfg = shrink(stock(RETINA, Swap("ciou", nms=RECIPE_NMS)))
    for loader in (cfg.train_dataloader, cfg.test_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
        loader.dataset.update(
            data_root=str(tmp_path), ann_file="train.json", metainfo=dict(classes=tuple(shapes.CLASSES))
        )
        loader.dataset.data_prefix.img = "images"
        next(step for step in loader.dataset.pipeline if step.type == "Resize").scale = (SIZE, SIZE)
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    cfg.work_dir, cfg.train_cfg.max_epochs = str(tmp_path / "run"), 1
    Runner.from_cfg(cfg).train()

    dumped = Config.fromfile(tmp_path / "run" / Path(cfg.filename).name)
    dumped.resume, dumped.train_cfg.max_epochs = True, 2
    runner = Runner.from_cfg(dumped)
    runner.train()
    assert runner.iter == 2 and isinstance(runner.model.bbox_head.loss_bbox, CompleteIoULoss)

    from_weights = DetInferencer(weights=str(tmp_path / "run" / "epoch_2.pth"), device="cpu", show_progress=False)
    assert from_weights.cfg.model.test_cfg.nms.type == "ClusterNMS"
    assert from_weights(str(tmp_path / "images" / "val_00001.png"))["predictions"][0]["scores"]


def test_augmented_views_are_merged_by_our_nms_after_a_dump(tmp_path):
    (tmp_path / "dump.py").write_text(shrink(stock(RETINA, Swap("ciou", nms=RECIPE_NMS))).pretty_text)
    cfg = read_file(str(tmp_path / "dump.py"))
    model, views = build(cfg), [batch(1), batch(1)]
    views[1]["inputs"][0] = views[1]["inputs"][0].flip(-1)
    for view, flip in zip(views, (False, True), strict=True):
        view["data_samples"][0].set_metainfo(dict(flip=flip, flip_direction="horizontal"))
    plain, flipped = (predict(model, view)[0] for view in views)
    flipped.bboxes = torch.tensor([SIZE, 0, SIZE, 0]) + flipped.bboxes[:, [2, 1, 0, 3]] * torch.tensor([-1, 1, -1, 1])
    both = plain.cat([plain, flipped])
    merging = changed_options(RECIPE_NMS.without("decay")) | dict(iou_threshold=0.5, max_num=100)
    expected = cluster_nms(both.bboxes, both.scores, both.labels, **merging)
    found = predict(MODELS.build(dict(cfg.tta_model, module=model)), {key: [v[key] for v in views] for key in views[0]})
    torch.testing.assert_close(found[0].bboxes, expected.boxes)
    assert not torch.equal(expected.boxes, both.bboxes[expected.keep])


@pytest.mark.parametrize("name", [FASTER, RETINA])
def test_the_candidates_do_not_depend_on_the_nms_and_are_never_the_rpns(name):
    recorded = []
    for nms in (plain_nms(0.5), RECIPE_NMS):
        cfg = shrink(stock(name, Swap(nms=nms)))
        cfg.model.test_cfg.get("rpn", {}).update(nms=dict(type="ClusterNMS", iou_threshold=0.7))
        recorded.append(replayed(cfg, build(cfg)))
    assert [len(each) for each in recorded] == [2, 2]
    for first, second in zip(*recorded, strict=True):
        assert len(first.boxes) and (first.boxes == second.boxes).all() and set(first.labels) <= {0, 1, 2}


@pytest.mark.parametrize(
    ("name", "key"), [(RETINA, "score_thr"), (FASTER, "rcnn.score_thr"), (FASTER, "rpn.min_bbox_size")]
)
def test_images_with_no_candidates_keep_their_place(name, key):
    cfg = shrink(stock(name, Swap(nms="ours")))
    cfg.merge_from_dict({f"model.test_cfg.{key}": 1000})
    assert [candidates.boxes.shape for candidates in replayed(cfg, build(cfg))] == [(0, 4)] * 2


def test_an_image_with_no_candidates_does_not_take_its_neighbours():
    model = build(cfg := shrink(stock(RETINA, Swap(nms="ours"))))
    _, second = replayed(cfg, model)
    model.bbox_head.retina_cls.register_forward_hook(lambda _, __, logits: logits.index_fill(0, torch.tensor(0), -99))
    empty, again = replayed(cfg, model)
    assert not len(empty.scores) and len(second.scores) and (again.boxes == second.boxes).all()
