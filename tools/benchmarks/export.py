"""The exported YOLOX-nano in ONNX Runtime, with as many threads as torch has, and the commands around it."""

from __future__ import annotations

import io
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from mmcv.transforms import Compose
from mmdet.apis import inference_detector, init_detector
from mmdet.utils import get_test_pipeline_cfg
from torch import Tensor

from ciou_plugin import load_config
from ciou_plugin.data.images import read_image
from ciou_plugin.data.pixels import read_pixels
from ciou_plugin.engine.export import export_predictor
from ciou_plugin.engine.export_graph import BY_TRACING, OPSET
from ciou_plugin.engine.onnx_detector import INPUT, open_session
from ciou_plugin.hosts.export.boxes import Found
from ciou_plugin.ops.options import RECIPE_NMS

from . import inputs
from .harness import Case, Command, Context

CONFIG = Path(__file__).parents[2] / "configs" / "mmdet" / "yolox_nano_ciou.py"
IMAGES, SCORE_THRESHOLD = 20, 0.01
CIOU = sys.executable, "-m", "ciou_plugin"


class _Nms(torch.nn.Module):
    """The part of the exported graph that follows the threshold."""

    def forward(self, *candidates: Tensor) -> tuple[Tensor, ...]:
        return tuple(Found(*candidates).after_nms(RECIPE_NMS.for_detector(SCORE_THRESHOLD)))


def _nms_alone(example: tuple[Tensor, ...]) -> bytes:
    file, names = io.BytesIO(), list(Found._fields)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        axes = {name: {0: "count"} for name in names}
        torch.onnx.export(
            _Nms(), example, file, input_names=names, dynamic_axes=axes, opset_version=OPSET, **BY_TRACING
        )
    return file.getvalue()


def cases(context: Context) -> Iterator[Case]:
    if context.data is None:
        return
    checkpoint, coco, path = context.data / inputs.CHECKPOINT, context.data / "coco", context.scratch / "yolox.onnx"
    config, threads = load_config(CONFIG, {"model.test_cfg.score_thr": SCORE_THRESHOLD}), torch.get_num_threads()
    detector, files = config.load(checkpoint, None, "cpu"), sorted((coco / "val2017").iterdir())[:IMAGES]
    path.write_bytes(export_predictor(config, detector))
    session, pixels = open_session(path, threads), list(map(read_pixels, files))

    def exported() -> None:
        for image in pixels:
            session.run(None, {INPUT: image})

    exported()
    scenes = [each[:3] for each in detector.candidates(list(map(read_image, files)))]
    nms = open_session(_nms_alone(tuple(map(torch.from_numpy, scenes[0]))), threads)
    feeds, whole = [dict(zip(Found._fields, scene, strict=True)) for scene in scenes], "our whole exported model"
    name = f"ONNX Runtime: the recipes' NMS for an image of YOLOX-nano, from a score of {SCORE_THRESHOLD}"
    yield Case(name, lambda: [nms.run(None, feed) for feed in feeds], {whole: exported}, {whole: 20}, items=IMAGES)

    model = init_detector(CONFIG, str(checkpoint), palette="coco", device="cpu")
    _, *steps = get_test_pipeline_cfg(model.cfg)
    pipeline, bgr = (
        Compose([{"type": "mmdet.LoadImageFromNDArray"}, *steps]),
        [each[..., ::-1].copy() for each in pixels],
    )
    peer = {"`inference_detector`": lambda: inference_detector(model, bgr, pipeline)}
    name = "ONNX Runtime: YOLOX-nano, from an image's pixels to its detections"
    yield Case(name, exported, peer, dict.fromkeys(peer, 2), items=IMAGES, turns=5)

    command = Command(*CIOU, "export", CONFIG, checkpoint, "-o", "again.onnx", "--force", cwd=context.scratch)
    yield Case("`ciou export`, YOLOX-nano with its check", command)
    ours, host = (
        Command(*CIOU, "test", *model, "--data", coco, cwd=context.scratch) for model in ([path], [CONFIG, checkpoint])
    )
    yield Case("`ciou test MODEL.onnx`, YOLOX-nano on 250 images", ours, {"`ciou test CONFIG CHECKPOINT`": host})
