"""Reading checkpoints, with a check that they fit the model."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.error import URLError

import torch
from mmengine import Config
from mmengine.runner import CheckpointLoader

from ciou_plugin.data.records import PixelRange
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.checkpoints import Fit, check_initial_weights, check_whole, other_model, path_or_address
from ciou_plugin.mmdet.config.reading import settings


def initial_weights(cfg: Config) -> tuple[Path | str, ...]:
    """Those of the whole model, of its pretrained parts, and of a teacher."""
    endings = ("load_from", ".checkpoint", ".pretrained", "_ckpt")
    named = [value for key, value in settings(cfg).items() if key.endswith(endings) and isinstance(value, str)]
    return tuple(path_or_address(name) for name in named if name)


def reshaped_keys(model: torch.nn.Module, weights: Mapping[str, Any]) -> list[str]:
    return [key for key, tensor in model.state_dict().items() if key in weights and weights[key].shape != tensor.shape]


def _load(model: torch.nn.Module, weights: dict[str, Any], name: object) -> Fit:
    """Takes those of another shape out of `weights`. Some heads rename old keys, so shapes can still clash."""
    for key in (reshaped := reshaped_keys(model, weights)):
        del weights[key]
    try:
        missing, unused = model.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        if not (clash := re.search(r"size mismatch for (\S+):", str(error))):
            raise
        raise other_model(name, f"its {clash[1]} has another shape") from None
    return Fit(dict(model.named_parameters()), missing, unused, reshaped)


def load_initial_weights(model: torch.nn.Module, name: str) -> None:
    check_initial_weights(Path(name).name, _load(model, read(name)[0], name), "backbone.")


def load_exactly(model: torch.nn.Module, weights: dict[str, Any], path: Path) -> None:
    check_whole(path, _load(model, weights, path), ("backbone.", "neck."))


def read(name: str) -> tuple[dict[str, Any], tuple[str, ...], PixelRange | None]:
    """The weights, and the names of their classes and the range of pixel values if the file has them."""
    if "://" not in name and not Path(name).is_file():
        raise UserError(f"The initial weights {name} do not exist: name a file with `weights`.")
    try:
        if "://" in name:
            stored = CheckpointLoader.load_checkpoint(name, "cpu")
        else:
            stored = torch.load(name, map_location="cpu", weights_only=False)
        weights, meta = stored.get("state_dict", stored), stored.get("meta") or {}
    except URLError:
        raise
    except Exception as error:  # unpickling raises almost anything
        raise UserError(
            f"{name} is damaged or not an MMDetection checkpoint: copy it again, or give another."
        ) from error
    about = meta.get("dataset_meta") or meta
    names = about.get("classes") or about.get("CLASSES") or ()
    bare = OrderedDict((key.removeprefix("module."), value) for key, value in weights.items())
    bare._metadata = getattr(weights, "_metadata", None)  # type: ignore[attr-defined]
    return bare, (names,) if isinstance(names, str) else tuple(names), about.get("pixel_range")
