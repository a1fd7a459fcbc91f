"""Reading checkpoints, with a check that they fit the model."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.error import URLError

import torch
from mmengine import Config
from mmengine.runner import CheckpointLoader

from ciou_plugin.errors import UserError
from ciou_plugin.hosts.checkpoints import (
    Fit,
    check_initial_weights,
    other_architecture,
    path_or_address,
)
from ciou_plugin.mmdet.config.reading import settings
from ciou_plugin.ops.loss_table import RUNNING_MEAN
from ciou_plugin.progress import note


def initial_weights(cfg: Config) -> tuple[Path | str, ...]:
    """Those of the whole model, of its pretrained parts, and of a teacher."""
    endings = ("load_from", ".checkpoint", ".pretrained", "_ckpt")
    named = [value for key, value in settings(cfg).items() if key.endswith(endings) and isinstance(value, str)]
    return tuple(path_or_address(name) for name in named if name)


def reshaped_keys(model: torch.nn.Module, weights: Mapping[str, Any]) -> list[str]:
    return [key for key, tensor in model.state_dict().items() if key in weights and weights[key].shape != tensor.shape]


def _load(model: torch.nn.Module, weights: Mapping[str, Any], path: Path) -> tuple[list[str], list[str]]:
    """The keys that are missing, and those that go unused. Some heads rename old keys, so shapes can still clash."""
    try:
        return model.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        if not (clash := re.search(r"size mismatch for (\S+):", str(error))):
            raise
        raise other_architecture(path.name, f"its {clash[1]} has another shape") from None


def load_initial_weights(model: torch.nn.Module, name: str) -> None:
    """MMEngine would list each tensor that does not fit, and then train all the same."""
    weights, _ = read(name)
    reshaped = reshaped_keys(model, weights)
    for key in reshaped:
        del weights[key]
    missing, unused = _load(model, weights, Path(name))
    check_initial_weights(Path(name).name, Fit(dict(model.named_parameters()), missing, unused, reshaped), "backbone.")


def read(name: str) -> tuple[dict[str, Any], Sequence[str] | None]:
    """The weights, and the names of their classes if the file has them."""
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
    names = about.get("classes") or about.get("CLASSES")
    bare = OrderedDict((key.removeprefix("module."), value) for key, value in weights.items())
    bare._metadata = getattr(weights, "_metadata", None)  # type: ignore[attr-defined]
    return bare, (names,) if isinstance(names, str) else names


def load_exactly(model: torch.nn.Module, weights: Mapping[str, Any], path: Path, classes: int) -> None:
    """MMEngine only warns of weights that do not fit, and then scores a partly random model."""
    for key in reshaped_keys(model, weights):
        sizes = f"{key} is {list(weights[key].shape)}, not {list(model.state_dict()[key].shape)}"
        if "cls" in key or "conv_logits" in key:
            raise UserError(
                f"{path} was trained on other classes than these {classes} ({sizes}): "
                "give the data that it was trained for, or train on these classes first."
            )
        raise _other_model(path, sizes)
    missing, unused = _load(model, weights, path)
    if missing:
        raise _other_model(path, f"it lacks {len(missing)} weights, such as {missing[0]}")
    if deeper := [key for key in unused if key.startswith(("backbone.", "neck."))]:
        raise _other_model(path, f"the model has no place for {deeper[0]}")
    if unused := [key for key in unused if not key.endswith(RUNNING_MEAN)]:
        note(f"The model does not use {len(unused)} of the weights in {path}, such as {unused[0]}.")


def _other_model(path: Path, evidence: str) -> UserError:
    return UserError(f"{path} belongs to another model ({evidence}): give the config that it was trained with.")
