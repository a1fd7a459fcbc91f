"""Reading checkpoints, with a check that they fit the model."""

from pathlib import Path

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.utils.file_io import PathManager
from torch import nn

from ciou_plugin.errors import UserError, as_user_error
from ciou_plugin.hosts.checkpoints import Fit, check_initial_weights, check_whole

FORMAT = 1
OURS = "ciou_plugin"  # the entry that we add to Detectron2's checkpoints
BY_ENDINGS = "?matching_heuristics=True"  # after a name of weights: match their keys to the model's by their endings


class Checkpoint:
    """A checkpoint's content. It is read before the model is built, as it says how many classes there are."""

    def __init__(self, path: Path) -> None:
        self.path, reader = path, DetectionCheckpointer(nn.Module())
        with as_user_error(f"{path} is not a whole Detectron2 checkpoint", "give one that was made for this config"):
            if path.suffix in (".pkl", ".pyth"):
                content = reader._load_file(str(path))
            else:  # Detectron2 leaves `weights_only` to torch, which since 2.6 refuses many a trainer's state
                content = torch.load(path, map_location="cpu", weights_only=False)
            self.content = content if "model" in content else {"model": content}
            reader._convert_ndarray_to_tensor(self.content["model"])
        ours = self.content.get(OURS, {"format": FORMAT, "classes": ()})
        if ours["format"] != FORMAT:
            raise UserError(f"{path} was written by a newer ciou-plugin: upgrade this one.")
        self.classes: tuple[str, ...] = tuple(ours["classes"])
        self.pixel_range = ours.get("pixel_range")

    def load_into(self, model: nn.Module) -> Fit:
        report = DetectionCheckpointer(model)._load_model(self.content)
        reshaped = [key for key, *_ in report.incorrect_shapes]
        return Fit(dict(model.named_parameters()), report.missing_keys, report.unexpected_keys, reshaped)

    def load_exactly(self, model: nn.Module) -> None:
        check_whole(self.path, self.load_into(model), tuple(f"{name}." for name, _ in model.named_children()))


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
    fit = checkpoint.load_into(model)
    inner = ("backbone.bottom_up.", "backbone.net.")  # under a feature pyramid, which ImageNet's weights lack
    backbone = next((name for name in inner if any(key.startswith(name) for key in fit.parameters)), "backbone.")
    check_initial_weights(path.name, fit, backbone)
