"""`cluster_nms`. Ours always has the CIoU criterion; the libraries do plain NMS, which is less work."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torchvision.ops import batched_nms

from ciou_plugin import cluster_nms

from . import inputs
from .harness import Case, Context
from .inputs import Scene
from .matrix_iteration import matrix_nms

MATRIX, SOFT = "matrix iteration", "mmcv Soft-NMS"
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
    ours = partial(cluster_nms, decay="distance", merge_threshold=0.8) if recipe else cluster_nms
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
    name = f"{'Decay and merge' if recipe else 'CIoU NMS'}, {name}"
    return Case(name, over(ours, scenes), peers, targets or {}, items=len(scenes))


def cases(context: Context) -> Iterator[Case]:
    plain: dict[str, float] = {"torchvision": 8, "mmcv": 8, "lsnms": 3}
    recipe: dict[str, float] = {"torchvision": 4, "mmcv": 4, SOFT: 8}
    large: dict[str, float] = {"torchvision": 15, "mmcv": 15, "lsnms": 3}
    if context.device != "cpu":
        plain, recipe, large = {"torchvision": 2}, {MATRIX: 5}, {"torchvision": 2}
    images = inputs.candidates(context)[::3]
    yield _case(f"{inputs.origin(context)} candidates, for an image", images, False, plain)
    yield _case(f"{inputs.origin(context)} candidates, for an image", images, True, recipe)
    yield _case("10 boxes", [inputs.tiled(context, 10)], False)
    scenes = {count: [inputs.tiled(context, count)] for count in (5000, 30_000, 300_000)}
    for count, scene in scenes.items():
        yield _case(f"{count:,} boxes, tiled", scene, False, large if count == 30_000 else None)
    yield _case("30,000 boxes, tiled", scenes[30_000], True)
    for with_recipe in (False, True):
        yield _case("5,000 boxes of one class in one frame", [inputs.stacked(context, 5000, 1)], with_recipe)
    yield _case("30,000 boxes of 1,203 classes in one frame", [inputs.stacked(context, 30_000, 1203)], False)
    smaller = "ours on 30,000 boxes, 15 times"
    yield Case(
        "Growth: 300,000 boxes",
        over(cluster_nms, scenes[300_000]),
        {smaller: over(cluster_nms, scenes[30_000] * 15)},
        {smaller: 1},
    )
