"""Reading an MMDetection config's file."""

import functools
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mmdet
from mmengine import Config
from mmengine.config import utils as config_utils
from mmengine.runner import Runner

from ciou_plugin.errors import UserError, did_you_mean
from ciou_plugin.hosts.keys import flatten

ZOO = Path(mmdet.__file__).parent / ".mim" / "configs"

# For each `mmdet::` base, MMEngine parses a hundred YAML files of the installed model index, and nothing else this way.
if hasattr(config_utils, "load"):
    config_utils.load = functools.cache(config_utils.load)

# The top-level keys that MMEngine reads. Any other is a variable that did its work when the file was read.
SETTINGS = {
    *inspect.signature(Runner).parameters,
    *("activation_checkpointing", "compile", "efficient_conv_bn_eval", "find_unused_parameters", "model_wrapper_cfg"),
    *("sync_bn", "tta_model", "tta_pipeline", "custom_imports"),
} - {"cfg"}


def config_path(config: str) -> Path:
    """The file behind a path or an `mmdet::` name."""
    if not config.startswith("mmdet::"):
        return Path(config)
    name = config.removeprefix("mmdet::").removesuffix(".py") + ".py"
    if not (ZOO / name).is_file():
        fix = did_you_mean(config, (f"mmdet::{path.relative_to(ZOO)}" for path in ZOO.rglob("*.py")), f"look in {ZOO}.")
        raise UserError(f"MMDetection ships no config {name}: {fix}")
    return ZOO / name


def base_files(path: Path | str) -> Iterator[Path]:
    """Those that this file names as its `_base_`."""
    for name in Config._get_base_files(str(path)):
        yield config_path(name if name.startswith("mmdet::") else Config._get_cfg_path(name, str(path))[0])


def read_file(config: str) -> Config:
    path = config_path(config)
    try:
        cfg = Config.fromfile(path)
    except Exception as error:  # a config is the user's code, and can raise anything
        fix = "install that module, or add its folder to PYTHONPATH" if isinstance(error, ImportError) else "fix it"
        cause = error.__cause__ or error
        text = " ".join(str(cause).split())[:300]
        raise UserError(f"{config} does not load ({type(cause).__name__}: {text}): {fix}.") from error
    if "model" not in cfg:
        raise UserError(f"{config} defines no model: give a whole detector's config.")
    is_old = {"lr_config", "runner", "total_epochs"} & set(cfg) or "samples_per_gpu" in (cfg.get("data") or ())
    if is_old and not {"train_dataloader", "test_dataloader"} & set(cfg):
        raise UserError(
            f"{config} is a config of MMDetection 2.x, which 3.x cannot run: start from the 3.x config of the same "
            'detector, as the host\'s guide "Migrate Configuration File from MMDetection 2.x to 3.x" describes.'
        )
    return cfg


def settings(cfg: Config) -> dict[str, Any]:
    """Each setting that decides a run's result, by its dotted key."""
    read = {key: value for key, value in cfg.to_dict().items() if key in SETTINGS - {"work_dir"}}
    return {key: value for key, value in flatten(read) if not key.endswith("_scope_")}
