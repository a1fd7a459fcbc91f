"""The exported YOLOX-nano in ONNX Runtime, with as many threads as torch has, and the commands around it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import ciou_plugin as ciou
from ciou_plugin.data.pixels import read_pixels

from . import inputs
from .commands import CIOU, CONFIG, host_inference, one_by_one
from .harness import Case, Command, Context

IMAGES = 20
SPINNING = 0.25  # seconds. After a call, the idle threads of LLVM's OpenMP keep their cores for 0.2


def cases(context: Context) -> Iterator[Case]:
    if context.data is None:
        return
    checkpoint, coco, path = context.data / inputs.CHECKPOINT, context.data / "coco", context.scratch / "yolox.onnx"
    pixels = list(map(read_pixels, sorted((coco / "val2017").iterdir())[:IMAGES]))
    peer = host_inference(checkpoint, pixels)
    for form, size, target in (("fixed shapes", (416, 416), 3), ("any size", None, 2)):
        ciou.export(CONFIG, path, checkpoint=checkpoint, data=coco, size=size, force=True)
        exported = partial(one_by_one, ciou.load(path), pixels)
        exported()
        name = f"ONNX Runtime: YOLOX-nano, {form}, from an image's pixels to its detections"
        yield Case(name, exported, peer, dict.fromkeys(peer, target), items=IMAGES, turns=5, pause=SPINNING)

    command = Command(*CIOU, "export", CONFIG, checkpoint, "-o", "again.onnx", "--force", cwd=context.scratch)
    yield Case("`ciou export`, YOLOX-nano with its check", command)
    ours, host = (
        Command(*CIOU, "test", *model, "--data", coco, cwd=context.scratch) for model in ([path], [CONFIG, checkpoint])
    )
    yield Case("`ciou test MODEL.onnx`, YOLOX-nano on 250 images", ours, {"`ciou test CONFIG CHECKPOINT`": host})
