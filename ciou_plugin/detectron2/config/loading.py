"""From a job to its config: loading it, applying the command line's options, and then its swap."""

from __future__ import annotations

import difflib
from dataclasses import replace
from pathlib import Path

import yaml  # type: ignore[import-untyped, unused-ignore]

from ciou_plugin.detectron2.config.base import Config
from ciou_plugin.detectron2.config.lazy import PythonConfig
from ciou_plugin.detectron2.config.paths import config_path
from ciou_plugin.detectron2.config.report import report
from ciou_plugin.detectron2.config.swap import apply_swap
from ciou_plugin.detectron2.config.yacs import YamlConfig
from ciou_plugin.errors import UserError, as_user_error
from ciou_plugin.hosts.keys import flatten, lost_options
from ciou_plugin.hosts.protocol import Job
from ciou_plugin.hosts.swap import Swap


def load_config(name: str) -> Config:
    path = config_path(name)
    with as_user_error(f"Detectron2 cannot load {name}", "fix the config"):
        return PythonConfig(name) if path.suffix == ".py" or _is_lazy_dump(path) else YamlConfig(name)


def _is_lazy_dump(path: Path) -> bool:
    """`LazyConfig.save` writes YAML too. This loader builds no object that a tag asks for."""
    return any("_target_" in key.split(".") for key, _ in flatten(yaml.load(path.read_bytes(), yaml.BaseLoader)))


def open_config(job: Job) -> Config:
    config = load_config(job.config)
    for option in job.options:
        _apply_option(config, option)
    with as_user_error(f"Detectron2 cannot use {job.config}", "fix the config or its options"):
        config.sites()
        config.settings()
    before = config.values() if job.options else {}
    config.changes.clear()
    _honour_thresholds(config, job.option_keys)
    apply_swap(config, job.swap, job.option_keys)
    detector = report(config)
    detector.refuse_unread()
    config.lost_options = lost_options(job.option_keys, before, config.values()) if job.options else []
    if final := detector.final:  # the options for one NMS, where the swap has put in the other
        follows = final.ours is None or final.ours.iou_threshold == final.stock_threshold
        is_ours_named = any(key.lower().startswith(f"{final.key}.iou_threshold".lower()) for key in job.option_keys)
        for key in job.option_keys if job.swap != Swap() else ():
            for_stock = key.lower().endswith(("nms_thresh_test", "test_nms_thresh")) and not is_ours_named
            for_ours = key.startswith(f"{final.key}.") and not key.lower().endswith(("max_num", "enabled"))
            if (for_stock and not follows) or (for_ours and final.ours is None):
                config.lost_options.append(key)
    return config


def _honour_thresholds(config: Config, keys: list[str]) -> None:
    """Detectron2's own keys for the two thresholds must not go unread when an option sets them."""
    sites = [site for site in config.sites() if site.score_threshold_key] if keys else []
    if not sites:
        return
    site = sites[-1]
    section = (site.score_threshold_key or "").rpartition(".")[0]
    for parent, _, name in (key.rpartition(".") for key in keys):
        if name in ("SCORE_THRESH_TEST", "NMS_THRESH_TEST") and f"{section}.{name}" not in keys:
            raise UserError(f"--cfg-options {parent}.{name} would have no effect on this model: set {section}.{name}.")
    is_ours_named = f"{site.nms_key}.iou_threshold".lower() in map(str.lower, keys)
    is_named = {f"{section}.NMS_THRESH_TEST", f"{section}.test_nms_thresh"} & set(keys)
    if is_named and site.nms and site.nms_threshold is not None and not is_ours_named:
        site.set_nms(replace(site.nms, iou_threshold=site.nms_threshold))


def _apply_option(config: Config, option: str) -> None:
    key, _, text = option.partition("=")
    with as_user_error(f"The option {option} cannot be applied", "give a value of the type that the key has"):
        try:
            config.apply_option(key, text)
        except KeyError:
            keys = {name.lower(): name for name in config.values()}
            close = difflib.get_close_matches(key.lower(), keys, n=1, cutoff=0.75)
            fix = f"did you mean {keys[close[0]]}?" if close else "check its spelling."
            raise UserError(f"{Path(config.source).name} has no key {key}: {fix}") from None
