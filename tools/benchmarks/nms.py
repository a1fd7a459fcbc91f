"""`cluster_nms`, with the CIoU criterion or with the recipes' rule. The libraries do plain NMS, which is less work."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torchvision.ops import batched_nms

from ciou_plugin import RECIPE_OPTIONS, cluster_nms, multiclass_cluster_nms
from ciou_plugin.ops.nms import suppress
from ciou_plugin.ops.options import RECIPE_NMS

from . import inputs
from .boxes import DETECTORS
from .harness import Case, Context
from .inputs import Scene
from .matrix_iteration import matrix_nms

MATRIX, SOFT = "matrix iteration", "mmcv Soft-NMS"
RECIPE = "The recipes' NMS"
TARGETS = {"YOLOX-nano": 8, "NanoDet": 10, "FCOS, BCCD": 5, "Mask R-CNN, nuclei": 5}  # over each host's plain NMS
MATRIX_UP_TO = 5000  # boxes; it needs about 30 N² bytes
SOFT_NMS = {"type": "soft_nms", "iou_threshold": 0.5, "method": "gaussian", "sigma": 0.2, "min_score": 0.001}


def over(function: Callable[..., object], scenes: Sequence[Sequence[Any]]) -> Callable[[], None]:
    def run() -> None:
        for scene in scenes:
            function(*scene)

    return run


def _for_lsnms(scene: Scene) -> tuple[Any, ...]:
    """It takes NumPy arrays, and no negative coordinates."""
    return (scene.boxes - scene.boxes.min()).double().numpy(), scene.scores.double().numpy(), scene.labels.numpy()


def _case(name: str, scenes: list[Scene], recipe: bool, targets: dict[str, float] | None = None) -> Case:
    ours: Callable[..., object] = partial(cluster_nms, **RECIPE_OPTIONS) if recipe else cluster_nms
    ours(*scenes[0])
    size = max(len(scene.scores) for scene in scenes)
    peers = {"torchvision": over(partial(batched_nms, iou_threshold=0.5), scenes)}
    if importlib.util.find_spec("mmcv") and size <= 30_000:  # beyond, it takes minutes
        mmcv = importlib.import_module("mmcv.ops").batched_nms
        peers["mmcv"] = over(partial(mmcv, nms_cfg={"type": "nms", "iou_threshold": 0.5}), scenes)
        if recipe:
            peers[SOFT] = over(partial(mmcv, nms_cfg=SOFT_NMS), scenes)
    if importlib.util.find_spec("lsnms") and scenes[0].boxes.is_cpu:
        lsnms = importlib.import_module("lsnms").nms
        arrays = list(map(_for_lsnms, scenes))
        lsnms(*arrays[0][:2], class_ids=arrays[0][2])  # compiles
        peers["lsnms"] = over(lambda boxes, scores, labels: lsnms(boxes, scores, 0.5, class_ids=labels), arrays)
    if size <= MATRIX_UP_TO:
        peers[MATRIX] = over(partial(matrix_nms, decay_and_merge=recipe), scenes)
    name = f"{RECIPE if recipe else 'CIoU NMS'}, {name}"
    return Case(name, over(ours, scenes), peers, targets or {}, items=len(scenes))


def _detector_case(context: Context, name: str) -> Case:
    """As a host runs it, with the detector's threshold and cap. The hosts' own NMS leaves the cap to them."""
    detector, scenes = DETECTORS[name], inputs.detector_candidates(context, name)
    options = RECIPE_NMS.for_detector(detector.score_threshold, detector.max_num)
    ours = over(lambda boxes, scores, labels: suppress(boxes, scores, labels, options), scenes)
    ours()

    def detectron2(boxes: Tensor, scores: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        keep = batched_nms(boxes, scores, labels, detector.iou_threshold)[: detector.max_num]
        return boxes[keep], scores[keep], keep

    peers = {"torchvision": over(detectron2, scenes)}
    if importlib.util.find_spec("mmcv"):
        plain = {"type": "nms", "iou_threshold": detector.iou_threshold, "max_num": detector.max_num}
        peers["mmcv"] = over(partial(importlib.import_module("mmcv.ops").batched_nms, nms_cfg=plain), scenes)
    targets = dict.fromkeys(peers, TARGETS[name]) if context.device == "cpu" else {}
    return Case(f"{RECIPE}, for an image of {name}", ours, peers, targets, items=len(scenes))


def _batch_case(context: Context, threshold: float = 0.01) -> Case:
    boxes, scores = inputs.yolox_outputs(context)
    ours = partial(multiclass_cluster_nms, boxes, scores, score_threshold=threshold, **RECIPE_OPTIONS)
    ours()

    def one_image(boxes: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
        rows, labels = (scores > threshold).nonzero(as_tuple=True)
        boxes, scores = boxes[rows], scores[rows, labels]
        keep = batched_nms(boxes, scores, labels, 0.65)[:100]
        return boxes[keep], scores[keep], labels[keep]

    peers = {"torchvision": over(one_image, list(zip(boxes, scores, strict=True)))}
    return Case("Raw outputs of YOLOX-nano, 16 × 8,400 × 80", ours, peers, {"torchvision": 3})


def _growth_case(name: str, nms: Callable[..., object], small: Scene, large: Scene) -> Case:
    smaller = "ours on 30,000 boxes, 15 times"
    return Case(
        f"Growth of {name}: 300,000 boxes", over(nms, [large]), {smaller: over(nms, [small] * 15)}, {smaller: 1}
    )


def _outlier_case(scene: Scene) -> Case:
    boxes, without = scene.boxes.clone(), "ours without that box, twice"
    boxes[0] += 1e9
    peers = {without: over(cluster_nms, [scene[:2]] * 2)}
    return Case("One box at 1e9 among 100,000", over(cluster_nms, [(boxes, scene.scores)]), peers, {without: 1})


def cases(context: Context) -> Iterator[Case]:
    plain: dict[str, float] = {"torchvision": 8, "mmcv": 8, "lsnms": 3}
    recipe: dict[str, float] = {"torchvision": 4, "mmcv": 4, SOFT: 8}
    large: dict[str, float] = {"torchvision": 15, "mmcv": 15, "lsnms": 3}
    if context.device != "cpu":
        plain, recipe, large = {"torchvision": 2}, {MATRIX: 5}, {"torchvision": 2}
    images = inputs.candidates(context)[::3]
    yield _case(f"{inputs.origin(context)} candidates, for an image", images, False, plain)
    yield _case(f"{inputs.origin(context)} candidates, for an image", images, True, recipe)
    if context.data is not None:
        yield from (_detector_case(context, name) for name in DETECTORS)
    if inputs.has_yolox(context):
        yield _batch_case(context)
    yield _case("10 boxes", [inputs.tiled(context, 10)], False)
    scenes = {count: [inputs.tiled(context, count)] for count in (5000, 30_000, 300_000)}
    for count, scene in scenes.items():
        yield _case(f"{count:,} boxes, tiled", scene, False, large if count == 30_000 else None)
    yield _case("30,000 boxes, tiled", scenes[30_000], True)
    for with_recipe in (False, True):
        yield _case("5,000 boxes of one class in one frame", [inputs.stacked(context, 5000, 1)], with_recipe)
    yield _case("30,000 boxes of 1,203 classes in one frame", [inputs.stacked(context, 30_000, 1203)], False)
    for name, options in (("CIoU NMS", {}), ("the recipes' NMS", dict(RECIPE_OPTIONS))):
        yield _growth_case(name, partial(cluster_nms, **options), *scenes[30_000], *scenes[300_000])
    yield _outlier_case(inputs.tiled(context, 100_000))
