"""How a config's pipelines read image files.

Saved configs import this module by name, so that they read the same pixels in MMDetection's own tools.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.registry import TRANSFORMS
from mmengine import Config, LocalBackend, register_backend

from ciou_plugin.data.pixels import plain_bytes, read_image
from ciou_plugin.data.records import Image, PixelRange
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.keys import value_at
from ciou_plugin.mmdet.config.parts import add_import, lookup
from ciou_plugin.mmdet.engine.data import LOADERS, nested_dicts, type_name

BACKEND = "ciou"


@register_backend(BACKEND, force=True)
@dataclass
class PlainImages(LocalBackend):
    pixel_range: PixelRange | None = None

    def get(self, filepath: str | Path) -> bytes:
        is_plain = read_image(Path(filepath)).storage.plain
        return super().get(filepath) if is_plain else plain_bytes(filepath, self.pixel_range)


class Loading:
    """What a config's loading steps ask for. By default that is upright 8-bit colour."""

    def __init__(self, cfg: Config) -> None:
        steps = nested_dicts([cfg.get(key) for key in (*LOADERS, "custom_hooks", "tta_pipeline")])
        self.raw_steps = [
            step
            for step in steps
            if step.get("color_type") == "unchanged" or step.get("imdecode_backend") == "tifffile"
        ]
        self._turns = not self.raw_steps and not any("ignore" in str(step.get("color_type")) for step in steps)
        classes = (lookup(step.get("type"), TRANSFORMS) for step in steps)
        stock = all(cls.__module__.startswith("mm") for cls in classes if cls)  # a user's own step may add bands
        unusual = any(step.get("color_type", "color") != "color" for step in steps)
        self._bands = value_at(cfg, "model.backbone.in_channels", 3) if stock and unusual else None

    def check_upright(self, image: Image) -> None:
        if image.storage.orientation > 1 and not self._turns:
            raise _refusal(image, "does not turn it upright")

    def checked(self, record: dict[str, Any], image: Image) -> dict[str, Any]:
        """`record` is what a pipeline's first step has made of `image`."""
        self.check_upright(image)
        if (pixels := record.get("img")) is not None:
            if self._bands not in (None, bands := np.atleast_3d(pixels).shape[2]):
                raise _refusal(image, f"gives {bands} band{'s' * (bands > 1)} to a model that takes {self._bands}")
            record["img"] = pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32)
        return record


def _refusal(image: Image, outcome: str) -> UserError:
    return UserError(
        f"{image.path} is {image.storage}, and the config's loading step {outcome}: "
        "drop color_type from every pipeline, and the image is read as upright 8-bit colour."
    )


def set_images(cfg: Config, images: Sequence[Image], pixel_range: PixelRange | None) -> None:
    """Before training. For ordinary JPEG and PNG files nothing changes."""
    loading = Loading(cfg)
    for image in images:
        loading.check_upright(image)
    for step in loading.raw_steps if any(image.storage.bits > 8 for image in images) else ():
        if type_name(step) == "LoadImageFromFile":
            step["to_float32"] = True  # torch has no 16-bit unsigned numbers to compute with
    if not loading.raw_steps and not all(image.storage.plain for image in images):
        add_import(cfg, __name__)
        for step in nested_dicts(cfg.get("test_dataloader")):
            if type_name(step) == "LoadImageFromFile":
                step.pop("file_client_args", None)
                step["backend_args"] = {"backend": BACKEND, "pixel_range": pixel_range}
