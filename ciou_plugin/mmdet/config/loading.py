"""Loading an MMDetection config, with the command line's changes."""

from __future__ import annotations

import difflib
import functools
import inspect
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import mmdet
from mmengine import Config, DictAction
from mmengine.config import utils as config_utils
from mmengine.runner import Runner

from ciou_plugin.errors import UserError
from ciou_plugin.hosts.keys import flatten
from ciou_plugin.mmdet.config.migration import migrate
from ciou_plugin.mmdet.config.parts import parts_of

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
        close = difflib.get_close_matches(name, [str(path.relative_to(ZOO)) for path in ZOO.rglob("*.py")], n=1)
        fix = f"did you mean mmdet::{close[0]}?" if close else f"look in {ZOO}."
        raise UserError(f"MMDetection ships no config {name}: {fix}")
    return ZOO / name


def load_config(config: str, options: Sequence[str] = ()) -> Config:
    path = config_path(config)
    try:
        cfg = Config.fromfile(path)
    except Exception as error:  # a config is the user's code, and can raise anything
        fix = "install that module, or add its folder to PYTHONPATH" if isinstance(error, ImportError) else "fix it"
        raise UserError(f"{config} does not load ({one_line(error.__cause__ or error)}): {fix}.") from error
    if "model" not in cfg:
        raise UserError(f"{config} defines no model: give a whole detector's config.")
    is_old = {"lr_config", "runner", "total_epochs"} & set(cfg) or "samples_per_gpu" in (cfg.get("data") or ())
    if is_old and not {"train_dataloader", "test_dataloader"} & set(cfg):
        raise UserError(
            f"{config} is a config of MMDetection 2.x, which 3.x cannot run: start from the 3.x config of the same "
            'detector, as the host\'s guide "Migrate Configuration File from MMDetection 2.x to 3.x" describes.'
        )
    migrate(cfg, path)
    for option in options:
        key, _, text = option.partition("=")
        _check_key(cfg, key)
        _check_test_setting(cfg, key)
        try:
            value = DictAction._parse_iterable(text)
            if isinstance(value, str) and type(dict(flatten(cfg.to_dict())).get(key)) is float:
                raise UserError(f"--cfg-options {option} puts text in place of a number: give a number.")
            cfg.merge_from_dict({key: value})
        except (AssertionError, KeyError, TypeError) as error:
            raise UserError(f"--cfg-options {option} does not fit the config ({one_line(error)}): fix it.") from error
    return cfg


def _check_key(cfg: Config, key: str) -> None:
    """Refuse the keys that MMDetection would take, and never read."""
    first, *rest = key.split(".")
    if first == "custom_imports":
        raise UserError("--cfg-options comes too late for custom_imports: put that in the config file.")
    if first not in SETTINGS:
        raise _unread(cfg, key, key, difflib.get_close_matches(first, sorted(SETTINGS), n=1))
    if key.startswith(("model.test_cfg.", "model.train_cfg.")):  # plain dicts, which no constructor checks
        node: Any = cfg.model
        for depth, part in enumerate(rest):
            if not isinstance(node, Mapping):
                return
            if part not in node and (close := difflib.get_close_matches(part, list(node), n=1, cutoff=0.8)):
                raise UserError(f"--cfg-options {key} names no setting: did you mean {close[0]} in place of {part}?")
            if part not in node and "rcnn" in node:  # two-stage detectors keep every setting under a stage
                raise _unread(cfg, key, ".".join(["rcnn", *rest[depth:]]), [])
            if part not in node and part in ("rpn", "rcnn"):
                raise _unread(cfg, key, ".".join(rest[depth + 1 :]), [])
            node = node.get(part)


def _check_test_setting(cfg: Config, key: str) -> None:
    """A key that is new to the final `test_cfg` must at least be named in the code of the parts that could read it."""
    path, _, name = key.rpartition(".")
    parts = parts_of(cfg) if path.endswith(("test_cfg", "test_cfg.rcnn")) and path.startswith("model.") else None
    if not (parts and parts.heads and parts.test_cfg) or path != parts.test_cfg.path:
        return
    if name == "max_per_img" and not parts.heads[-1].family.capped:
        raise UserError(f"--cfg-options {key} would have no effect, as this head has no cap: set {path}.nms.max_num.")
    if name in parts.test_cfg.settings or name in ("nms", "stock_nms"):
        return
    classes = [base for part in (*parts.owners, *parts.heads) for base in part.cls.__mro__]
    if all(base.__module__.startswith(("mm", "torch", "abc", "builtins", "ciou_plugin")) for base in classes):
        code = "".join(inspect.getsource(inspect.getmodule(base)) for base in classes if "mmdet" in base.__module__)  # type: ignore[arg-type]
        if not re.search(rf"""cfg(\.|\.get\(\s*['"]|\[['"]){re.escape(name)}\b""", code) and "mask" not in name:
            raise _unread(cfg, key, f"nms.{name}", [f"{path}.score_thr"] if name.startswith("score") else [])


def _unread(cfg: Config, key: str, ending: str, similar: list[str]) -> UserError:
    paths = (path for path, _ in flatten(cfg.to_dict()) if path.split(".")[0] in SETTINGS)
    close = [path for path in paths if path.endswith(f".{ending}")] or similar
    fix = f"did you mean {close[0]}?" if close else "give the setting's whole path, as the config nests it."
    return UserError(f"--cfg-options {key} would have no effect, as nothing reads that key: {fix}")


def settings(cfg: Config) -> dict[str, Any]:
    """Each setting that decides a run's result, by its dotted key."""
    read = {key: value for key, value in cfg.to_dict().items() if key in SETTINGS - {"work_dir"}}
    return {key: value for key, value in flatten(read) if not key.endswith("_scope_")}


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
