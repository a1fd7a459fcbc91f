"""Reading checkpoints, with a check that they fit the model."""

import re
from collections import OrderedDict
from pathlib import Path
from urllib.error import URLError

import torch
from mmengine import Config
from mmengine.runner import CheckpointLoader

from ciou_plugin.errors import UserError
from ciou_plugin.hosts.checkpoints import Fit, other_model, path_or_address
from ciou_plugin.mmdet.config.parts import as_names
from ciou_plugin.mmdet.config.reading import settings


def initial_weights(cfg: Config) -> tuple[Path | str, ...]:
    """Those of the whole model, of its pretrained parts, and of a teacher."""
    endings = ("load_from", ".checkpoint", ".pretrained", "_ckpt")
    named = [value for key, value in settings(cfg).items() if key.endswith(endings) and isinstance(value, str)]
    return tuple(path_or_address(name) for name in named if name)


class Checkpoint:
    """The content of a file or an address: the weights, and any class names and range of pixel values."""

    def __init__(self, path: Path | str) -> None:
        self.path = path
        is_address = "://" in str(path)
        if not is_address and not Path(path).is_file():
            raise UserError(f"The initial weights {path} do not exist: name a file with `weights`.")
        try:
            if is_address:
                stored = CheckpointLoader.load_checkpoint(path, "cpu")
            else:
                stored = torch.load(path, map_location="cpu", weights_only=False)
            weights, meta = stored.get("state_dict", stored), stored.get("meta") or {}
        except URLError:
            raise
        except Exception as error:  # unpickling raises almost anything
            raise UserError(
                f"{path} is damaged or not an MMDetection checkpoint: copy it again, or give another."
            ) from error
        about = meta.get("dataset_meta") or meta
        self.classes = as_names(about.get("classes") or about.get("CLASSES") or ())
        self.pixel_range = about.get("pixel_range")
        self.weights = OrderedDict((key.removeprefix("module."), value) for key, value in weights.items())
        self.weights._metadata = getattr(weights, "_metadata", None)  # type: ignore[attr-defined]

    def reshaped_keys(self, model: torch.nn.Module) -> list[str]:
        """Those that the model has too, in another shape."""
        own = model.state_dict()
        return [key for key in own if key in self.weights and self.weights[key].shape != own[key].shape]

    def load_into(self, model: torch.nn.Module) -> Fit:
        """Drops the weights of another shape. Some heads rename old keys, so shapes can still clash."""
        for key in (reshaped := self.reshaped_keys(model)):
            del self.weights[key]
        try:
            missing, unused = model.load_state_dict(self.weights, strict=False)
        except RuntimeError as error:
            if not (clash := re.search(r"size mismatch for (\S+):", str(error))):
                raise
            raise other_model(self.path, f"its {clash[1]} has another shape") from None
        return Fit(dict(model.named_parameters()), missing, unused, reshaped)
