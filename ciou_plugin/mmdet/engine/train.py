"""Training through MMEngine's runner. What we add stays out of the config, whose dump runs in the stock tools."""

import io
import itertools
import logging
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any
from urllib.error import URLError

import torch
from mmengine import HOOKS, OPTIMIZERS, Config, MMLogger
from mmengine.device import get_device
from mmengine.device import utils as device_utils
from mmengine.dist import master_only
from mmengine.hooks import CheckpointHook
from mmengine.model import MMDistributedDataParallel, is_model_wrapper, revert_sync_batchnorm
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner

from ciou_plugin.errors import UserError, as_user_error
from ciou_plugin.files import replacing, write_text
from ciou_plugin.hosts import distributed
from ciou_plugin.hosts.checkpoints import check_initial_weights, find_last
from ciou_plugin.hosts.config import Config as LoadedConfig
from ciou_plugin.hosts.keys import value_at
from ciou_plugin.hosts.training import CLEAN_TRAIN, CLEAN_VAL, Training
from ciou_plugin.mmdet.config.parts import lookup
from ciou_plugin.mmdet.engine import data
from ciou_plugin.mmdet.engine.checkpoints import Checkpoint
from ciou_plugin.mmdet.engine.hooks import CarefulCheckpointHook, MonitoredValLoop, MonitorHook, watched_metrics
from ciou_plugin.mmdet.engine.images import set_images
from ciou_plugin.mmdet.engine.schedule import fit_schedule
from ciou_plugin.progress import note

_RUN_NUMBERS = itertools.count(1)
_NOISE = (
    "will be deprecated in future",
    "metainfo from the resumed checkpoint",
    "Advance dataloader",
    "No pre-trained weights",  # for a backbone, whose weights then come with the whole model's
)


class CpuAmpOptimWrapper(OptimWrapper):
    """Mixed precision on the CPU, where MMEngine has none. bfloat16 needs no loss scaling."""

    @contextmanager
    def optim_context(self, model: torch.nn.Module) -> Iterator[None]:
        with super().optim_context(model), torch.autocast("cpu", torch.bfloat16):
            yield

    def step(self, **keywords: Any) -> None:
        """An update that is not finite is skipped, as the GPU's gradient scaler does."""
        grads = [each.grad for group in self.optimizer.param_groups for each in group["params"]]
        if all(grad is None or grad.isfinite().all() for grad in grads):
            super().step(**keywords)


class PluginRunner(Runner):
    training: Training

    def build_logger(self, log_level: int | str = "INFO", log_file: str | None = None, **keywords: Any) -> MMLogger:
        """The log goes to its file, and only warnings reach the terminal. Loggers are shared by name."""
        self._experiment_name = f"{self._experiment_name}_{next(_RUN_NUMBERS)}"  # type: ignore[has-type]
        logger = super().build_logger(log_level, log_file, **keywords)
        for handler in logger.handlers:
            if type(handler) is logging.StreamHandler:
                handler.setStream(sys.stderr)
                handler.setLevel(max(handler.level, logging.WARNING))
                handler.addFilter(lambda record: not any(noise in record.getMessage() for noise in _NOISE))
        return logger

    def close(self) -> None:
        """MMEngine goes on using the latest logger, whose file belongs to this run alone."""
        for handler in [each for each in self.logger.handlers if isinstance(each, logging.FileHandler)]:
            self.logger.removeHandler(handler)
            handler.close()
        self.visualizer.close()

    def load_checkpoint(self, filename: str, *arguments: Any, **keywords: Any) -> Any:
        if self._resume:
            with redirect_stdout(io.StringIO()):  # MMEngine names the file, as we already have
                return super().load_checkpoint(filename, *arguments, **keywords)
        model = self.model.module if is_model_wrapper(self.model) else self.model
        check_initial_weights(Path(filename).name, Checkpoint(filename).load_into(model), "backbone.")
        self.call_hook("after_load_checkpoint", checkpoint={"state_dict": model.state_dict()})  # for averaged weights
        self.logger.info(f"Load checkpoint from {filename}")
        return None

    def build_visualizer(self, visualizer: Any = None) -> Any:
        """Visualizers are shared by name too, and an earlier run's would write into that run's folder."""
        return super().build_visualizer(visualizer and {**visualizer, "name": self.experiment_name})

    @master_only
    def dump_config(self) -> None:
        """Not under the config's own name, which may be the user's file in this very folder."""
        write_text(Path(self.work_dir) / "resolved_config.py", self.cfg.pretty_text)

    def wrap_model(self, model_wrapper_cfg: dict | None, model: torch.nn.Module) -> torch.nn.Module:
        if not self.distributed or get_device() != "cpu" or model_wrapper_cfg:
            return super().wrap_model(model_wrapper_cfg, model)
        unused = self.cfg.get("find_unused_parameters", False)
        return MMDistributedDataParallel(
            revert_sync_batchnorm(model), broadcast_buffers=False, find_unused_parameters=unused
        )

    def register_default_hooks(self, hooks: dict[str, Any] | None = None) -> None:
        hooks = hooks or {}
        saving = {"type": "CheckpointHook", **(hooks.get("checkpoint", {"interval": 1}) or {})}
        if saving.get("out_dir") or not saving.get("save_last", True):
            raise UserError("The last checkpoint must go to the work folder: drop its hook's out_dir and save_last.")
        if saving.get("save_best") and not saving.get("rule"):
            saving["rule"] = "greater"  # of all our metrics, though MMEngine knows it of few names
        if lookup(saving["type"], HOOKS) is CheckpointHook:
            saving["type"] = CarefulCheckpointHook
        super().register_default_hooks({**hooks, "checkpoint": saving})

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        if value_at(optim_wrapper, "type") == "AmpOptimWrapper" and get_device() == "cpu":
            plain = {key: value for key, value in optim_wrapper.items() if key not in ("loss_scale", "dtype")}
            optim_wrapper = {**plain, "type": CpuAmpOptimWrapper}
        name = value_at(optim_wrapper, "optimizer.type")
        if isinstance(name, str) and OPTIMIZERS.get(name) is None:
            raise UserError(f"MMEngine has no optimizer called {name}: choose another, such as SGD or AdamW.")
        return super().build_optim_wrapper(optim_wrapper)

    def build_val_loop(self, loop: Any) -> Any:
        return MonitoredValLoop(self) if isinstance(loop, dict) else loop

    @master_only
    def save_checkpoint(self, out_dir: str, filename: str, *arguments: Any, **keywords: Any) -> None:
        with replacing(Path(out_dir) / filename) as draft:
            super().save_checkpoint(out_dir, draft.name, *arguments, **keywords)


def _configure(config: LoadedConfig, training: Training) -> Config:
    cfg = config.cfg
    if cfg.get("runner_type", "Runner") != "Runner":
        raise UserError(
            f"The config asks for the runner {cfg.runner_type}: train it with MMDetection's tools/train.py."
        )
    data.set_data(cfg, training.work_dir / CLEAN_TRAIN, training.work_dir / CLEAN_VAL, training.classes)
    for leaf in data.leaves_of(cfg, "train_dataloader") if training.pixel_range else ():
        leaf.metainfo["pixel_range"] = training.pixel_range  # which goes into every checkpoint
    set_images(cfg, [*training.train_set.images, *training.val_set.images], training.pixel_range)
    for step in () if training.has_only_polygons() else data.mask_loaders(cfg):
        step.poly2mask = True  # or MMDetection drops every object whose mask is not a polygon
    cfg.default_scope = cfg.get("default_scope") or "mmdet"  # a config that imports its classes has none
    for line in fit_schedule(config):
        note(line)
    _add_outputs(cfg, training)
    watched_metrics(cfg, training.classes)
    cfg.work_dir = str(training.work_dir)
    cfg.launcher = "pytorch" if distributed.count() > 1 else "none"
    cfg.randomness = {**value_at(cfg, "randomness", {}), "seed": training.seed}
    if training.amp:
        cfg.optim_wrapper.type = "AmpOptimWrapper"
    training.amp = data.type_name(cfg.get("optim_wrapper") or {}) == "AmpOptimWrapper"
    if value_at(cfg, "auto_scale_lr.enable") and "base_batch_size" not in cfg.auto_scale_lr:
        raise UserError("The learning rate cannot be scaled: add auto_scale_lr.base_batch_size to the config.")
    if training.resume and (last := find_last(training.work_dir)):
        cfg.resume, cfg.load_from = True, str(last)
    elif cfg.get("resume") and not cfg.get("load_from") and not training.resume:
        raise UserError("The config sets resume=True and names no checkpoint: add `resume`.")
    if cfg.get("load_from") and value_at(cfg, "model.backbone.init_cfg.type") == "Pretrained":
        cfg.model.backbone.init_cfg = None  # or it is downloaded, only to be replaced
    return Config(cfg._cfg_dict, filename=cfg.filename, format_python_code=False)  # yapf would run at every checkpoint


def _add_outputs(cfg: Config, training: Training) -> None:
    if training.save_best:
        if not cfg.get("val_cfg"):
            raise UserError("`save_best` needs validation, and the config has none: give it a val_cfg.")
        cfg.default_hooks = cfg.get("default_hooks") or {}
        saving = cfg.default_hooks.get("checkpoint") or {"interval": 1}
        cfg.default_hooks["checkpoint"] = {**saving, "save_best": saving.get("save_best") or "coco/bbox_mAP"}
    if training.tensorboard:
        visualizer = cfg.get("visualizer") or {"type": "Visualizer"}
        backends = [each for each in visualizer.get("vis_backends") or () if "Tensorboard" not in data.type_name(each)]
        cfg.visualizer = {**visualizer, "vis_backends": [*backends, {"type": "TensorboardVisBackend"}]}


def train(config: LoadedConfig, training: Training) -> None:
    """Changes `config`, which must be a copy."""
    usual_device, monitor = get_device(), MonitorHook()
    try:
        device_utils.DEVICE = torch.device(training.device).type  # the runner has no other setting for it
        with closing(PluginRunner.from_cfg(_configure(config, training))) as runner:
            runner.training = training
            runner.register_hook(monitor)
            with redirect_stdout(io.StringIO()):  # pycocotools reports each file that it opens
                _ = runner.train_loop, runner.val_loop
            runner.train()
    except URLError as error:
        raise UserError(
            f"The config's pretrained weights cannot be downloaded ({error.reason}): check the network, or name a "
            "local file with `weights`, or the backbone's with the option model.backbone.init_cfg.checkpoint."
        ) from error
    except Exception as error:
        if "not implemented for 'BFloat16'" in str(error):
            raise UserError(f"This model has no mixed precision on the CPU ({error}): drop `amp`.") from error
        if monitor.started:
            raise
        with as_user_error("The config cannot be trained", "fix that setting"):
            raise
    finally:
        device_utils.DEVICE = usual_device
