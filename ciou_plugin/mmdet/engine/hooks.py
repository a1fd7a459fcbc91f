"""The parts that we put into MMEngine's runner: reports to the run, and checkpoints that survive a crash."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

from mmengine import Config, LocalBackend
from mmengine.dist import is_main_process
from mmengine.hooks import CheckpointHook, Hook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner, ValLoop

from ciou_plugin.data.records import IouType
from ciou_plugin.errors import UserError, did_you_mean
from ciou_plugin.hosts.checkpoints import mark_last
from ciou_plugin.hosts.keys import flatten
from ciou_plugin.mmdet.engine.data import iou_types
from ciou_plugin.mmdet.engine.predict import MMDetPredictor

# MMDetection's names, which `save_best` and schedulers refer to.
_METRIC_NAMES = {"AP": "mAP", "AP50": "mAP_50", "AP75": "mAP_75", "APs": "mAP_s", "APm": "mAP_m", "APl": "mAP_l"}
_SUMMARY = (*_METRIC_NAMES, "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")


class MonitorHook(Hook):
    priority = "HIGH"
    started = False

    def before_train_epoch(self, runner: Runner) -> None:
        self.started = True

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        losses = {name: value.item() for name, value in outputs.items() if "loss" in name}
        runner.training.step(runner.iter + 1, runner.max_iters, losses, runner.model)


def _hosts_name(iou_type: str, name: str) -> str:
    return f"coco/{iou_type}_{_METRIC_NAMES.get(name, name)}"


def watched_metrics(cfg: Config, classes: Sequence[str]) -> dict[str, tuple[IouType, str, str | None]]:
    """The metrics that the config's hooks and schedulers follow, each as its IoU type, its name and any class.

    They may have MMDetection's names or those that we print.
    """
    known: dict[str, tuple[IouType, str, str | None]] = {}
    for iou_type in iou_types(cfg):
        for name in _SUMMARY:
            known[f"{iou_type}/{name}"] = known[_hosts_name(iou_type, name)] = (iou_type, name, None)
        known |= {f"coco/{each}_precision": (iou_type, "AP", each) for each in classes}
    watched = {}
    for key, value in flatten({key: cfg.get(key) for key in ("default_hooks", "custom_hooks", "param_scheduler")}):
        if not key.endswith((".save_best", ".monitor")) or value in (None, "auto"):
            continue
        for name in value if isinstance(value, list | tuple) else [value]:
            if name not in known:
                fix = did_you_mean(str(name), known, "did you mean bbox/AP?", 0.5)
                raise UserError(f"{key} is {name!r}, and no validation gives that metric: {fix}")
            watched[name] = known[name]
    return watched


class MonitoredValLoop(ValLoop):
    """Our validation, between the usual hooks, which swap in averaged weights and keep the best model."""

    def __init__(self, runner: Runner) -> None:
        loader, classes = runner.cfg.val_dataloader, runner.training.classes
        super().__init__(runner, loader, evaluator=[])
        model = runner.model.module if is_model_wrapper(runner.model) else runner.model
        self._predictor = MMDetPredictor(model, runner.cfg, loader, classes, runner.cfg.val_cfg.get("fp16", False))
        runner.training.check(self._predictor)
        self._watched = watched_metrics(runner.cfg, classes)

    def run(self) -> dict[str, float]:
        self.runner.call_hook("before_val")
        self.runner.call_hook("before_val_epoch")
        scores = self.runner.training.validate(self.runner.iter, self._predictor)
        metrics = {
            _hosts_name(iou_type, name): float(value)
            for iou_type, each in scores.items()
            for name, value in each.summary.items()
            if value is not None
        }
        for key, (iou_type, name, of_class) in self._watched.items():
            value = (scores[iou_type].summary if of_class is None else scores[iou_type].per_class[of_class])[name]
            metrics[key] = -1.0 if value is None else float(value)  # as in MMDetection, where there is no such object
        self.runner.call_hook("after_val_epoch", metrics=metrics)
        self.runner.call_hook("after_val")
        return metrics


class CarefulCheckpointHook(CheckpointHook):
    """MMEngine removes an old checkpoint before it writes the new one, and rewrites `last_checkpoint` in place."""

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        # The log's averages and time estimate are pickled classes and NumPy values, which other versions may refuse.
        hub = checkpoint["message_hub"]
        hub["log_scalars"] = {}
        hub["runtime_info"].pop("eta", None)
        hub["resumed_keys"] = dict.fromkeys(hub["runtime_info"], True)

    def after_train(self, runner: Runner) -> None:
        """A run that a hook stops early may end between checkpoints, and is scored as it stands then."""
        if getattr(runner.train_loop, "stop_training", False):
            step = runner.epoch if self.by_epoch else runner.iter
            self._save_checkpoint_with_step(runner, step, {"epoch": runner.epoch, "iter": runner.iter})
        super().after_train(runner)

    @contextmanager
    def _removing_afterwards(self, runner: Runner) -> Iterator[None]:
        backend = self.file_backend  # type: ignore[has-type]
        self.file_backend, outdated = LocalBackend(), list[str]()
        self.file_backend.remove = outdated.append
        yield
        self.file_backend = backend
        # The new checkpoint may have taken an old one's name. Those of a run that we resumed from stay too.
        in_use = [name for key, name in runner.message_hub.runtime_info.items() if "ckpt" in key]
        for name in outdated:
            if name not in in_use and Path(name).parent == Path(self.out_dir):
                Path(name).unlink(missing_ok=True)

    def _save_best_checkpoint(self, runner: Runner, metrics: dict[str, float]) -> None:
        with self._removing_afterwards(runner):
            super()._save_best_checkpoint(runner, metrics)

    def _save_checkpoint_with_step(self, runner: Runner, step: int, meta: dict[str, Any]) -> None:
        """MMEngine's `last_checkpoint` goes to a scratch folder, and ours to the work folder."""
        with self._removing_afterwards(runner), TemporaryDirectory() as scratch:
            stand_in = SimpleNamespace(
                message_hub=runner.message_hub, save_checkpoint=runner.save_checkpoint, work_dir=scratch
            )
            super()._save_checkpoint_with_step(stand_in, step, meta)
            if is_main_process():
                mark_last(Path(self.out_dir), Path(self.last_ckpt))
