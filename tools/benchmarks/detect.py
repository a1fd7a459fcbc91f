"""Tiles and video with YOLOX-nano, beside SAHI with the stock NMS."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image
from sahi import AutoDetectionModel
from sahi.predict import get_sliced_prediction, predict

import ciou_plugin as ciou

from . import inputs
from .harness import Case, Context
from .mosaics import write_mosaics

STOCK, TILE, FRAMES = "mmdet::yolox/yolox_nano_8xb8-300e_coco.py", 640, 60


def _write_video(photo: Path, path: Path) -> None:
    """A pan across the photo, at 1280 x 720."""
    wide = Image.open(photo).convert("RGB").resize((1280 + 4 * FRAMES, 720))
    with av.open(str(path), "w") as container:
        stream: Any = container.add_stream("h264", 30, width=1280, height=720)
        for left in range(0, 4 * FRAMES, 4):
            container.mux(stream.encode(av.VideoFrame.from_image(wide.crop((left, 0, left + 1280, 720)))))
        container.mux(stream.encode())


def cases(context: Context) -> Iterator[Case]:
    if context.data is None:
        return
    logging.getLogger("sahi").setLevel(logging.ERROR)
    checkpoint, mosaics = context.data / inputs.CHECKPOINT, context.scratch / "mosaics"
    write_mosaics(context.data / "coco", mosaics)
    files = sorted((mosaics / "images").iterdir())
    ours = ciou.load("yolox_nano_ciou", checkpoint, device="cpu")
    model: dict[str, Any] = {
        "config_path": str(ciou.load_config(STOCK).path),
        "model_path": str(checkpoint),
        "device": "cpu",
    }
    peer = AutoDetectionModel.from_pretrained("mmdet", confidence_threshold=0.01, **model)

    def with_sahi(file: Path) -> ciou.Detections:
        found = get_sliced_prediction(str(file), peer, TILE, TILE, verbose=0).object_prediction_list
        rows = ((each.bbox.to_xyxy(), each.score.value, each.category.id) for each in found)
        boxes, scores, labels = map(np.array, zip(*rows, strict=True))
        return ciou.Detections(boxes, scores, labels)

    def ap(found: Any) -> str:
        scores = ciou.evaluate(dict(zip(files, found, strict=True)), val_annotations=mosaics / "val.json")
        return f"AP {100 * scores['bbox']['AP']:.2f}"

    name = f"SAHI, {ap(map(with_sahi, files))}"
    yield Case(
        f"Tiles of {TILE} in a mosaic of 1920 x 1920, {ap(ours.predict(files, tile=TILE))} on {len(files)} of them",
        lambda: ours.predict(files[:2], tile=TILE),
        {name: lambda: list(map(with_sahi, files[:2]))},
        {name: 1},
        items=2,
        turns=5,
    )

    _write_video(files[0], video := context.scratch / "clip.mp4")
    peer = AutoDetectionModel.from_pretrained("mmdet", confidence_threshold=0.3, **model)
    folders = (context.scratch / f"drawn_{number}" for number in range(1000))
    settings: dict[str, Any] = {
        "source": str(video),
        "no_sliced_prediction": True,
        "project": str(context.scratch),
        "verbose": 0,
    }
    yield Case(
        "A frame of 1280 x 720 video: decode, detect, draw and encode",
        lambda: ciou.detect(ours, video, show_dir=next(folders)),
        {"SAHI": lambda: predict(peer, model_confidence_threshold=0.3, **settings)},
        {"SAHI": 1},
        items=FRAMES,
        turns=4,
    )
