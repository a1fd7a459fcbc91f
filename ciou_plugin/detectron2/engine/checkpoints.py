"""Reading checkpoints with a check that they fit, and writing them whole or not at all."""

from __future__ import annotations

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.utils.file_io import PathManager
from torch import nn

from ciou_plugin.errors import UserError, as_user_error
from ciou_plugin.files import replacing
from ciou_plugin.hosts.checkpoints import BEST, Fit, check_initial_weights, mark_last
from ciou_plugin.ops.loss_table import RUNNING_MEAN

FORMAT = 1
OURS = "ciou_plugin"  # the entry that we add to Detectron2's checkpoints
OPTIONAL_HEADS = ("roi_heads.mask_head.", "roi_heads.keypoint_head.")  # boxes are right without them
BY_ENDINGS = "?matching_heuristics=True"  # after a name of weights: match their keys to the model's by their endings


class WholeCheckpointer(DetectionCheckpointer):
    """Saves what Detectron2's does, and the class names."""

    def __init__(self, model: nn.Module, work_dir: Path, classes: Sequence[str], **checkpointables: Any) -> None:
        super().__init__(model, str(work_dir), **checkpointables)
        self._ours = {"format": FORMAT, "classes": list(classes)}

    def save(self, name: str, **extra: Any) -> None:
        if not self.save_to_disk:
            return
        states = {key: each.state_dict() for key, each in {"model": self.model, **self.checkpointables}.items()}
        content = io.BytesIO()  # writing a file, torch.save reports a full disk as a RuntimeError
        torch.save({**states, **extra, OURS: self._ours}, content)
        path = Path(self.save_dir, f"{name}.pth")
        with replacing(path) as draft:
            draft.write_bytes(content.getbuffer())
        if name != BEST:
            mark_last(path.parent, path)
        self.logger.info("Saved %s", path)


def _read(path: Path) -> dict[str, Any]:
    """The file's whole content, in any of the formats that Detectron2 knows."""
    reader = DetectionCheckpointer(nn.Module())
    if path.suffix in (".pkl", ".pyth"):
        content = reader._load_file(str(path))
    else:  # Detectron2 leaves `weights_only` to torch, whose default since 2.6 refuses many a trainer's state
        content = torch.load(path, map_location="cpu", weights_only=False)
        content = content if "model" in content else {"model": content}
    reader._convert_ndarray_to_tensor(content["model"])
    return content


class Checkpoint:
    """A checkpoint's content. It is read before the model is built, as it says how many classes there are."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with as_user_error(f"{path} is not a whole Detectron2 checkpoint", "give one that was made for this config"):
            self.content = _read(path)
        ours = self.content.get(OURS, {"format": FORMAT, "classes": ()})
        if ours["format"] != FORMAT:
            raise UserError(f"{path} was written by a newer ciou-plugin: upgrade this one.")
        self.classes: tuple[str, ...] = tuple(ours["classes"])

    def _load(self, model: nn.Module) -> Any:
        return DetectionCheckpointer(model)._load_model(self.content)

    def _misfit(self, cause: str) -> UserError:
        return UserError(
            f"{self.path} does not fit the model, as {cause}: give the config and the classes it was made for."
        )

    def load_exactly(self, model: nn.Module) -> None:
        """For predicting and resuming, where a layer that is missing or left over would give wrong results."""
        report = self._load(model)
        parts = tuple(f"{name}." for name, _ in model.named_children())
        extra = [key for key in report.unexpected_keys if key.startswith(parts) and not key.startswith(OPTIONAL_HEADS)]
        extra = [key for key in extra if not key.endswith(RUNNING_MEAN)]
        if report.incorrect_shapes:
            key, theirs, ours = report.incorrect_shapes[0]
            raise self._misfit(f"its {key} has the shape {theirs} and the model's {ours}")
        if report.missing_keys:
            raise self._misfit(f"it lacks {len(report.missing_keys)} of its tensors, such as {report.missing_keys[0]}")
        if extra:
            raise self._misfit(f"it has {len(extra)} tensors too many, such as {extra[0]}")

    def load_as_start(self, model: nn.Module) -> None:
        report, parameters = self._load(model), dict(model.named_parameters())
        fit = Fit(parameters, report.missing_keys, report.unexpected_keys, [key for key, *_ in report.incorrect_shapes])
        inner = ("backbone.bottom_up.", "backbone.net.")  # under a feature pyramid, which ImageNet's weights lack
        backbone = next((name for name in inner if any(key.startswith(name) for key in parameters)), "backbone.")
        check_initial_weights(self.path.name, fit, backbone)


def load_initial_weights(model: nn.Module, weights: str, key: str) -> None:
    """Detectron2 downloads them if they are not on this disk."""
    fix = f"set {key} to a file on this disk, or to '' to train from scratch"
    with as_user_error(f"The initial weights {weights} cannot be downloaded", fix):
        path = Path(PathManager.get_local_path(weights.removesuffix(BY_ENDINGS)))
    if not path.is_file():
        raise UserError(f"The initial weights {weights} do not exist: {fix}.")
    checkpoint = Checkpoint(path)
    if weights.endswith(BY_ENDINGS):
        checkpoint.content["matching_heuristics"] = True
    checkpoint.load_as_start(model)
