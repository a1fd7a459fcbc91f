"""Fitting a config's schedule to `epochs` and `batch_size`."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

from mmengine import Config, ConfigDict
from mmengine.registry import DATASETS, init_default_scope

from ciou_plugin.errors import UserError
from ciou_plugin.hosts import distributed
from ciou_plugin.hosts.config import Config as LoadedConfig
from ciou_plugin.hosts.schedule import Rescaling, check_shared, new_rate
from ciou_plugin.mmdet.engine.data import type_name

TIMES = ("begin", "end", "milestones", "T_max", "step_size", "periods", "total_steps", "by_epoch")  # of a scheduler
LONGEST_AVERAGE = 1 / 50  # of the run, as in YOLOX on COCO. Averaged weights would otherwise stay near the initial ones
OWN_WARM_UPS = {"BoxInstMaskHead": 10_000, "DropBlock": 2000}  # their defaults

Edit = tuple[str, ConfigDict, dict[str, Any]]  # a section's key, the section, and its new values


def fit_schedule(config: LoadedConfig) -> list[str]:
    """Change a config that already names its data. Returns what was set."""
    cfg = config.cfg
    if (config.epochs or config.batch_size) and not (cfg.get("train_cfg") and cfg.get("train_dataloader")):
        raise UserError("The config has no schedule to change: give it a train_cfg and a train_dataloader.")
    lines = [_set_batch_size(cfg, config, config.batch_size)] if config.batch_size else []
    scaling = cfg.get("auto_scale_lr") or {}
    if not (config.batch_size or scaling.get("enable") or config.has_option(config.keys.rate)):
        batch = (cfg.get("train_dataloader") or {}).get("batch_size", 1) * distributed.count()
        if (published := scaling.get("base_batch_size", batch)) != batch:
            lines.append(
                f"The learning rate is for {published} images in a step, not {batch}: `auto_scale_lr` scales it."
            )
    if config.epochs:
        lines += _apply(config, list(_single_passes(cfg.train_dataloader.dataset, "train_dataloader.dataset")))
        epoch, loop = _iterations_in_epoch(cfg), cfg.train_cfg
        scale = Rescaling(loop.max_epochs * epoch if "max_epochs" in loop else loop.max_iters, config.epochs, epoch)
        scale = _with_closing_stage(cfg, scale)
        lines += [
            str(scale),
            *_apply(
                config,
                [
                    *_loop(cfg, scale),
                    *_schedulers(cfg, config, scale),
                    *_hooks(cfg, scale),
                    *_warm_ups(cfg.model, "model", scale),
                ],
            ),
        ]
    return lines


def _apply(config: LoadedConfig, edits: list[Edit]) -> Iterator[str]:
    for path, section, values in edits:
        values = {
            k: value for k, value in values.items() if section.get(k) != value and not config.has_option(f"{path}.{k}")
        }
        section.update(values)
        if shown := [f"{key}={value}" for key, value in values.items() if key != "convert_to_iter_based"]:
            yield f"  {path}: {', '.join(shown)}"


def _set_batch_size(cfg: Config, config: LoadedConfig, batch: int) -> str:
    """A config's rate goes with its own batch size, and with the total of the GPUs that it was published for."""
    check_shared(batch, distributed.count())
    scaling, own = cfg.get("auto_scale_lr") or {}, cfg.train_dataloader.get("batch_size", 1)
    cfg.train_dataloader.batch_size = batch // distributed.count()
    optimizer = cfg.optim_wrapper.get("optimizer") or {}
    if scaling.get("enable"):
        return f"`batch_size` {batch} leaves the learning rate to MMDetection's auto_scale_lr."
    if config.has_option(config.keys.rate) or "lr" not in optimizer:
        return f"`batch_size` {batch} leaves the learning rate as it is given."
    usual = own, scaling.get("base_batch_size", own)
    old = optimizer["lr"]
    optimizer["lr"], reason = new_rate(old, type_name(optimizer), batch, usual)
    for path, scheduler in _sections("param_scheduler", cfg.get("param_scheduler")):
        for key in ("eta_min", "eta_max", "min_value") if old and type_name(scheduler).endswith("LR") else ():
            if isinstance(scheduler.get(key), float) and not config.has_option(
                f"{path}.{key}"
            ):  # rates, not shares of one
                scheduler[key] *= optimizer["lr"] / old
    return reason


def _single_passes(dataset: ConfigDict, path: str) -> Iterator[Edit]:
    """Some configs make an epoch of several passes over the images."""
    if type_name(dataset) == "RepeatDataset":
        yield path, dataset, {"times": 1}
    if "dataset" in dataset:
        yield from _single_passes(dataset.dataset, f"{path}.dataset")


def _iterations_in_epoch(cfg: Config) -> int:
    """Only the built data set knows how many images its filters leave."""
    init_default_scope(cfg.default_scope)
    loader = cfg.train_dataloader
    with redirect_stdout(io.StringIO()):
        images = math.ceil(len(DATASETS.build(loader.dataset)) / distributed.count())
    whole = math.floor if (loader.get("batch_sampler") or loader).get("drop_last") else math.ceil
    return loader.get("num_batch_per_epoch") or max(whole(images / loader.get("batch_size", 1)), 1)


def _in_epochs(scale: Rescaling, epochs: float) -> int:
    return round(epochs * scale.new / scale.old)


def _last_epochs(hook: Mapping[str, Any], scale: Rescaling) -> tuple[int, int]:
    """YOLOX's, before and after. Its hook switches one epoch earlier than they say, so one is kept for mosaics."""
    old = hook.get("num_last_epochs", 15 if type_name(hook) == "YOLOXModeSwitchHook" else 0)
    return old, min(max(_in_epochs(scale, old), 1), max(scale.epochs - 2, 0), old * scale.epochs)


def _with_closing_stage(cfg: Config, scale: Rescaling) -> Rescaling:
    """YOLOX holds its lowest rate through its last epochs, in which the batch-norm statistics converge."""
    for _, hook in _sections("custom_hooks", cfg.get("custom_hooks")):
        old, new = _last_epochs(hook, scale)
        if new and old * scale.epoch < scale.old:
            return replace(scale, closing=(scale.old - old * scale.epoch, scale.new - new * scale.epoch))
    return scale


def _interval(scale: Rescaling, interval: int, by_epoch: bool) -> int:
    return round(scale.interval(interval * scale.epoch) / scale.epoch) if by_epoch else scale.interval(interval)


def _loop(cfg: Config, scale: Rescaling) -> Iterator[Edit]:
    loop = cfg.train_cfg
    by_epoch = "max_epochs" in loop
    values: dict[str, Any] = {"max_epochs": scale.epochs} if by_epoch else {"max_iters": scale.new}
    last = scale.epochs if by_epoch else scale.new
    values["val_interval"] = min(_interval(scale, loop.get("val_interval", 1 if by_epoch else 1000), by_epoch), last)
    if "val_begin" in loop:
        values["val_begin"] = min(_in_epochs(scale, loop.val_begin), last)
    if loop.get("dynamic_intervals"):
        values["dynamic_intervals"] = [
            (_in_epochs(scale, start), _interval(scale, interval, by_epoch))
            for start, interval in loop.dynamic_intervals
        ]
    yield "train_cfg", loop, values


def _sections(key: str, node: Any) -> Iterator[tuple[str, ConfigDict]]:
    """The parts with a type, in a section that holds one, a list of them, or named ones."""
    if isinstance(node, Mapping) and ("type" in node or key == "default_hooks.checkpoint"):
        yield key, node
    elif isinstance(node, Mapping | list | tuple):
        for name, item in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _sections(f"{key}.{name}", item)


def _is_warm_up(scheduler: ConfigDict) -> bool:
    name = type_name(scheduler)
    rises = name == "LinearLR" and scheduler.get("start_factor", 1 / 3) < scheduler.get("end_factor", 1)
    return "end" in scheduler and not scheduler.get("begin") and (rises or "Warmup" in name or name == "ConstantLR")


def _schedulers(cfg: Config, config: LoadedConfig, scale: Rescaling) -> Iterator[Edit]:
    """All come to count iterations, as a few epochs are too coarse for a warm-up and two decay steps."""
    schedulers = list(_sections("param_scheduler", cfg.get("param_scheduler")))
    for path, scheduler in schedulers:
        if "Plateau" in type_name(scheduler) or any(config.has_option(f"{path}.{key}") for key in TIMES):
            continue
        by_epoch = scheduler.get("by_epoch", True)
        unit = scale.epoch if by_epoch else 1
        # On few images, a warm-up that is counted in iterations may outlast those that are counted in epochs.
        alike = [each for _, each in schedulers if each.get("by_epoch", True) == by_epoch]
        ends = [each.end * unit for each in alike if _is_warm_up(each)]
        counts_as_loop = by_epoch == ("max_epochs" in cfg.train_cfg)
        warm_up = max((end for end in ends if end < scale.old or not counts_as_loop), default=0)
        yield path, scheduler, _rescaled(scheduler, replace(scale, old_warm_up=warm_up), unit)


def _rescaled(scheduler: ConfigDict, scale: Rescaling, unit: int) -> dict[str, Any]:
    old_begin = scheduler.get("begin", 0) * unit
    begin = scale.point(old_begin)
    values: dict[str, Any] = {"by_epoch": False, "begin": begin}
    if scheduler.get("convert_to_iter_based"):
        values["convert_to_iter_based"] = False
    if "end" in scheduler or begin >= scale.new:
        values["end"] = max(scale.point(scheduler.get("end", 0) * unit), begin + 1)
    old_end = scheduler["end"] * unit if "end" in scheduler else scale.old
    stretch = unit * max(scale.point(old_end) - begin, 1) / max(old_end - old_begin, 1)
    for key in scheduler.keys() & {"T_max", "total_steps", "step_size"}:
        values[key] = scheduler[key] and max(round(scheduler[key] * stretch), 1)
    if "milestones" in scheduler:
        points = scale.milestones(old_begin + each * unit for each in scheduler.milestones)
        values["milestones"] = [point - begin for point in points]
    if "periods" in scheduler:
        values["periods"] = [math.ceil(period * stretch) for period in scheduler.periods]
    if type_name(scheduler).startswith("Exponential"):
        values["gamma"] = scheduler.gamma ** (1 / stretch)
    return values


def _hooks(cfg: Config, scale: Rescaling) -> Iterator[Edit]:
    """Known by their arguments' names, which the hooks of projects such as MMYOLO share."""
    hooks = [*_sections("default_hooks", cfg.get("default_hooks")), *_sections("custom_hooks", cfg.get("custom_hooks"))]
    for path, hook in [*hooks, ("model.train_cfg", cfg.model.get("train_cfg"))]:
        if not isinstance(hook, Mapping):
            continue
        values: dict[str, Any] = {key: scale.epochs for key in ("max_epochs", "total_epochs") if key in hook}
        for key in hook.keys() & {"switch_epoch", "begin_epoch", "initial_epoch", "warmup_epochs"}:
            values[key] = min(_in_epochs(scale, hook[key]), scale.epochs - 1)
        for key in hook.keys() & {"begin_iter", "save_begin"}:
            values[key] = _in_epochs(scale, hook[key])
        if (last := _last_epochs(hook, scale))[0]:
            values["num_last_epochs"] = last[1]
        if path == "default_hooks.checkpoint" and "interval" in hook:
            values["interval"] = _interval(scale, hook["interval"], hook.get("by_epoch", True))
        if type_name(hook) == "EMAHook" and hook.get("ema_type") != "StochasticWeightAverage":
            values |= _shorter_average(hook, scale)
        yield path, hook, values


def _warm_ups(node: Any, path: str, scale: Rescaling) -> Iterator[Edit]:
    """Parts of a model that count iterations themselves, such as BoxInst's mask head and DropBlock."""
    if isinstance(node, Mapping) and (old := node.get("warmup_iters", OWN_WARM_UPS.get(type_name(node)))):
        yield path, node, {"warmup_iters": max(round(min(old / scale.old, 1) * scale.new), 1)}
    if isinstance(node, Mapping | list):
        for name, item in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _warm_ups(item, f"{path}.{name}", scale)


def _shorter_average(hook: Mapping[str, Any], scale: Rescaling) -> dict[str, Any]:
    own, least = hook.get("momentum", 0.0002), min(hook.get("interval", 1) / (LONGEST_AVERAGE * scale.new), 0.5)
    if own >= least:
        return {}
    ramp = hook.get("gamma", 2000 if "ExpMomentum" in str(hook.get("ema_type")) else None)
    return {"momentum": float(f"{least:.2g}"), **({"gamma": math.ceil(ramp * own / least)} if ramp else {})}
