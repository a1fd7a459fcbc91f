"""Giving MMDetection the pixels of `data.pixels`, through a file backend of its own `LoadImageFromFile`.

Saved configs import this module by name, so that they read the same pixels in MMDetection's own tools.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import Compose, LoadImageFromFile
from mmdet.registry import TRANSFORMS
from mmengine import Config
from mmengine.fileio import LocalBackend, register_backend
from torch import nn

from ciou_plugin.data.pixels import plain_bytes
from ciou_plugin.data.records import Image, Storage
from ciou_plugin.errors import UserError
from ciou_plugin.mmdet.config.parts import add_import, lookup
from ciou_plugin.mmdet.engine.data import nested_dicts

BACKEND = "ciou"
EIGHT_BITS = ("color", "grayscale", "color_ignore_orientation", "grayscale_ignore_orientation")
LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader", "custom_hooks", "tta_pipeline")


@register_backend(BACKEND, force=True)
class PlainImages(LocalBackend):
    def get(self, filepath: str | Path) -> bytes:
        return plain_bytes(filepath)


def set_images(cfg: Config, images: Sequence[Image]) -> None:
    """Make the config's pipelines read these images rightly. For ordinary JPEG and PNG files nothing changes."""
    bands = (cfg.model.get("backbone") or {}).get("in_channels", 3)
    if _adapt([cfg.get(key) for key in LOADERS], _examples(images), bands):
        add_import(cfg, __name__)


class Pipeline:
    """A test pipeline, built as the images at hand need it."""

    def __init__(
        self, steps: Sequence[Any], model: nn.Module, finish: Callable[[Compose], Compose] = lambda same: same
    ) -> None:
        self._steps, self._finish = steps, finish
        self._bands = next((layer.in_channels for layer in model.modules() if isinstance(layer, nn.Conv2d)), 3)
        self._built: dict[frozenset[Storage], Compose] = {frozenset(): finish(Compose(steps))}

    def for_images(self, images: Sequence[Image]) -> Compose:
        examples = _examples(images)
        if (key := frozenset(examples)) not in self._built:
            steps = copy.deepcopy(self._steps)
            _adapt(steps, examples, self._bands)
            self._built[key] = self._built[frozenset()] if steps == self._steps else self._finish(Compose(steps))
        return self._built[key]


def _examples(images: Sequence[Image]) -> Mapping[Storage, Image]:
    return {image.storage: image for image in reversed(images)}


def _adapt(pipelines: Any, examples: Mapping[Storage, Image], bands: int) -> bool:
    """Returns whether our backend went in. A loader of the user's own class reads the files as it sees fit."""
    classes = [(step, lookup(step.get("type"), TRANSFORMS)) for step in nested_dicts(pipelines)]
    packages = {cls.__module__.partition(".")[0] for _, cls in classes if isinstance(cls, type)}
    own_steps = not packages <= {"mmdet", "mmcv", "mmengine"}
    converted = False
    for step in (step for step, cls in classes if cls is LoadImageFromFile):
        colour, decoder = step.get("color_type", "color"), step.get("imdecode_backend", "cv2")
        if colour in EIGHT_BITS and decoder != "tifffile" and not all(storage.plain for storage in examples):
            step.pop("file_client_args", None)
            step["backend_args"], converted = {"backend": BACKEND}, True
        if colour != "color" or decoder == "tifffile":
            for image in examples.values():
                _try_loader(step, image, None if own_steps else bands)  # a step of the user's own may add bands
    return converted


def _try_loader(step: dict[str, Any], image: Image, bands: int | None) -> None:
    """The config asks for something else than upright 8-bit colour. It gets that, if its model can take it."""
    asked = ", ".join(f"{key}={step[key]!r}" for key in ("color_type", "imdecode_backend") if key in step)

    def refusal(outcome: str) -> UserError:
        return UserError(
            f"{image.path} is {image.storage}, and LoadImageFromFile with {asked} {outcome}: "
            "drop that setting from every pipeline, and the image is read as upright 8-bit colour."
        )

    if image.storage.orientation > 1 and step.get("color_type") != "grayscale":
        raise refusal("does not turn it upright")
    try:
        loader = LoadImageFromFile(**{key: value for key, value in step.items() if key not in ("type", "_scope_")})
        pixels = loader({"img_path": str(image.path)})["img"]
    except (AssertionError, KeyError, OSError, TypeError, ValueError, cv2.error):
        raise refusal("cannot read it") from None
    if pixels.shape[:2] != (image.height, image.width):
        raise refusal(f"reads it in the shape {pixels.shape}")
    if bands not in (None, found := np.atleast_3d(pixels).shape[2]):
        raise refusal(f"gives {found} band{'s' * (found > 1)} to a model that takes {bands}")
    if pixels.dtype not in (np.uint8, np.float32):  # torch has no 16-bit unsigned numbers to compute with
        step["to_float32"] = True
