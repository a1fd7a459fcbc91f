import ast
import copy
import importlib
from pathlib import Path

import mmdet
import pytest
import torch
from mmcv.ops import batched_nms as mmcv_nms
from mmdet.models.layers import bbox_nms
from mmengine import ConfigDict

from ciou_plugin import cluster_nms
from ciou_plugin.errors import UserError
from ciou_plugin.mmdet import ClusterNMS, install, uninstall
from ciou_plugin.mmdet.dispatch import CALLERS, Dispatcher
from tests.mmdet.shrunken import batch, build, losses, predict, recording, shrink, stock

MERGING = dict(decay="distance", merge_threshold=0.5)

LEFT_ALONE = {
    "mmdet.models.detectors.ddq_detr": "selects queries, in training too",
    "mmdet.models.layers.transformer.ddq_detr_layers": "selects queries, in training too",
    "mmdet.evaluation.metrics.dump_odvg_results": "has its NMS type written into the code",
}


def crowd(count=200):
    random = torch.Generator().manual_seed(0)
    corners = torch.rand(count, 2, generator=random) * count**0.5 * 3
    boxes = torch.cat([corners, corners + 20 + torch.rand(count, 2, generator=random) * 5], 1)
    return boxes, torch.rand(count, generator=random), torch.randint(3, (count,), generator=random)


def test_every_caller_of_batched_nms_in_the_host_is_handled_or_listed():
    root, callers = Path(mmdet.__file__).parent, set()
    for path in root.rglob("*.py"):
        if ".mim" in path.parts or b"batched_nms" not in (source := path.read_bytes()):
            continue
        module = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(source)):
            assert getattr(node, "attr", None) != "batched_nms", f"{module} reaches it in a way that is not rebound"
            assert not (isinstance(node, ast.alias) and node.name == "batched_nms" and node.asname), module
            if isinstance(node, ast.Name) and node.id == "batched_nms":
                callers.add(module)
    assert callers == {*CALLERS, *LEFT_ALONE}
    assert all(isinstance(importlib.import_module(module).batched_nms, Dispatcher) for module in CALLERS)


@pytest.mark.parametrize(
    "name",
    [
        "mask_rcnn/mask-rcnn_r50_fpn_1x_coco",
        "faster_rcnn/faster-rcnn_r50_fpn_soft-nms_1x_coco",
        "retinanet/retinanet_r50_fpn_1x_coco",
        "yolox/yolox_nano_8xb8-300e_coco",
    ],
)
def test_stock_configs_give_the_same_bits_with_and_without_the_plugin(name):
    def outputs():
        model = build(shrink(stock(name)))
        found = [column for instances in predict(model, batch(scale=0.75)) for column in instances.values()]
        return [*found, model.parse_losses(losses(model, batch()))[0]]

    with_plugin = outputs()
    try:
        uninstall()
        assert bbox_nms.batched_nms is mmcv_nms
        without = outputs()
    finally:
        install()
    assert all(len(column) for column in without[:-1])
    assert all(torch.equal(first, second) for first, second in zip(with_plugin, without, strict=True))


def test_installing_twice_wraps_once():
    install()
    assert bbox_nms.batched_nms.stock is mmcv_nms


@pytest.mark.parametrize("name", ["ClusterNMS", "ciou_plugin.mmdet.nms.ClusterNMS", ClusterNMS])
def test_dispatcher_gives_cluster_nms_and_changes_no_input(name):
    inputs, cfg = crowd(), ConfigDict(type=name, split_thr=10, _scope_="mmdet", max_num=-1, **MERGING)
    before = copy.deepcopy((inputs, cfg))
    rows, keep = bbox_nms.batched_nms(*inputs, cfg)
    expected = cluster_nms(*inputs, **MERGING)
    assert torch.equal(rows, torch.cat([expected.boxes, expected.scores[:, None]], 1))
    assert torch.equal(keep, expected.keep)
    assert cfg == before[1] and all(map(torch.equal, inputs, before[0]))


@pytest.mark.parametrize("count", [9_999, 10_001])
def test_class_agnostic_means_the_same_at_every_size(count):
    boxes, scores, labels = crowd(count)
    expected = cluster_nms(boxes, scores).keep
    assert torch.equal(bbox_nms.batched_nms(boxes, scores, labels, dict(type="ClusterNMS"), True)[1], expected)
    cfg = dict(type="ClusterNMS", class_agnostic=True, max_num=50)
    assert torch.equal(bbox_nms.batched_nms(boxes, scores, labels, cfg)[1], expected[:50])


@pytest.mark.parametrize(("settings", "across"), [({}, True), (dict(class_agnostic=False), False)])
def test_callers_class_agnostic_gives_way_to_the_configs_and_is_recorded(settings, across):
    with recording() as calls:
        _, keep = bbox_nms.batched_nms(*crowd(), ConfigDict(type="ClusterNMS", **settings), class_agnostic=True)
    assert torch.equal(keep, cluster_nms(*crowd(), class_agnostic=across).keep)
    assert calls[0][3].class_agnostic is across


def test_plain_settings_keep_what_mmcv_keeps():
    ours = bbox_nms.batched_nms(*crowd(), dict(type="ClusterNMS", criterion="iou", iou_threshold=0.6))
    assert all(map(torch.equal, ours, mmcv_nms(*crowd(), dict(type="nms", iou_threshold=0.6))))


def test_sliced_inference_finds_merged_boxes_and_decayed_scores_in_its_own_tensors():
    boxes, scores, labels = crowd()
    expected = cluster_nms(boxes, scores, labels, **MERGING, min_score=float(scores.min()))
    site = importlib.import_module("mmdet.utils.large_image").batched_nms
    _, keep = site(boxes=boxes, scores=scores, idxs=labels, nms_cfg=dict(type="ClusterNMS", **MERGING))
    assert torch.equal(boxes[keep], expected.boxes) and torch.equal(scores[keep], expected.scores)


def test_a_module_of_the_users_fails_loudly_until_it_opts_in(tmp_path, monkeypatch):
    (tmp_path / "own_head.py").write_text("from mmcv.ops import batched_nms\n")
    monkeypatch.syspath_prepend(tmp_path)
    module, (boxes, scores, labels) = importlib.import_module("own_head"), crowd()
    with pytest.raises(NameError, match="ClusterNMS"):
        module.batched_nms(boxes, scores, labels, dict(type="ClusterNMS"))
    with pytest.raises(UserError, match="install"):
        module.batched_nms(boxes, scores, labels, dict(type=ClusterNMS))
    try:
        install("own_head", write_back="boxes")
        with pytest.raises(UserError, match="pass score_thr= to batched_nms, or set min_score"):
            module.batched_nms(boxes, scores, labels, dict(type="ClusterNMS", **MERGING))
        _, keep = module.batched_nms(boxes, scores, labels, dict(type="ClusterNMS", **MERGING), score_thr=0.0)
    finally:
        uninstall()
        install()
    assert torch.equal(boxes[keep], cluster_nms(*crowd(), **MERGING, min_score=0).boxes)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(method="gaussian"), "no setting 'method'.*_delete_=True"),
        (dict(decay="linear"), "decay is 'linear'"),
        (dict(iou_threshold=[0.5]), "iou_threshold is"),
        (dict(class_agnostic="no"), "class_agnostic is"),
    ],
)
def test_wrong_settings_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        bbox_nms.batched_nms(*crowd(), dict(type="ClusterNMS", **settings))


def test_rotated_boxes_are_refused():
    with pytest.raises(UserError, match="boxes"):
        bbox_nms.batched_nms(torch.rand(3, 5), torch.rand(3), torch.zeros(3).long(), dict(type="ClusterNMS"))


@pytest.mark.parametrize("threshold", [0.0, 0.3])
def test_multiclass_nms_holds_the_threshold_that_it_is_given_unless_there_is_a_min_score(threshold):
    boxes, scores, _ = crowd()
    arguments = boxes, torch.stack([scores, scores], 1), threshold  # the last column is the background
    lowest = bbox_nms.multiclass_nms(*arguments, dict(type="ClusterNMS", decay="overlap"))[0][:, 4].min()
    assert threshold < lowest < threshold + 0.1 and (threshold or lowest < 0.001)
    explicit = bbox_nms.multiclass_nms(*arguments, dict(type="ClusterNMS", decay="overlap", min_score=0.1))
    assert 0.1 < explicit[0][:, 4].min() < 0.2
