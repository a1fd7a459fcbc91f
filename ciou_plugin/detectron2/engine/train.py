"""One training run, on Detectron2's trainers and hooks."""

from __future__ import annotations

import weakref
from collections.abc import Generator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.engine import AMPTrainer, SimpleTrainer, create_ddp_model, hooks
from detectron2.modeling import PanopticFPN
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import CommonMetricPrinter, TensorboardXWriter
from torch import Tensor, nn

from ciou_plugin.detectron2.config.base import Config, Settings, derives
from ciou_plugin.detectron2.config.loading import open_config
from ciou_plugin.detectron2.config.paths import config_path
from ciou_plugin.detectron2.engine.checkpoints import Checkpoint, WholeCheckpointer, fetch
from ciou_plugin.detectron2.engine.data import choose_mask_format, read_records
from ciou_plugin.detectron2.engine.images import mapper_for
from ciou_plugin.detectron2.engine.predict import ModelDetector, build_model
from ciou_plugin.errors import Diverged, UserError, as_user_error
from ciou_plugin.files import write_text
from ciou_plugin.hosts import distributed
from ciou_plugin.hosts.checkpoints import find_last
from ciou_plugin.hosts.protocol import Job, Monitor, Training
from ciou_plugin.progress import note

FINAL = "model_final"
HEADING = "# The config as `ciou train` ran it\n"  # a file without this line is the user's, and is left alone
NEW_RUN = "start a new run from its weights with --cfg-options {0.key_of_weights}=FILE"


class _Monitored:
    """Reports each step's losses. It comes before Detectron2's trainer among the bases."""

    monitor: Monitor
    iter: int
    max_iter: int

    def _write_metrics(self, loss_dict: Mapping[str, Tensor], *rest: Any, **keywords: Any) -> None:
        self.monitor.step(self.iter + 1, self.max_iter, {name: loss.item() for name, loss in loss_dict.items()})
        super()._write_metrics(loss_dict, *rest, **keywords)  # type: ignore[misc]

    def run_step(self) -> None:
        try:
            super().run_step()  # type: ignore[misc]
        except (FloatingPointError, AssertionError) as error:
            # The RPN and the stock GIoU stop at a NaN box before there is a loss to report.
            if isinstance(error, AssertionError) and "bad box" not in str(error):
                raise
            raise Diverged(
                f"Training stopped at iteration {self.iter + 1}, where the predicted boxes became NaN or infinite: "
                "the learning rate is likely too high, so lower it, lengthen its warm-up or clip the gradients."
            ) from None


class _Trainer(_Monitored, SimpleTrainer):
    pass


class _MixedPrecisionTrainer(_Monitored, AMPTrainer):
    pass


def train(job: Job, training: Training) -> Path:
    config = open_config(job)
    _check_task(config)
    _seed(training.seed)
    model = build_model(config, len(training.classes))
    settings, device = config.settings(), next(model.parameters()).device
    _check_schedule(settings)
    amp = _uses_amp(training.amp, settings.amp, device)
    torch.backends.cudnn.benchmark = settings.cudnn_benchmark
    resumed = _load_weights(config, model, training)
    start = resumed.content["iteration"] + 1 if resumed else 0
    with as_user_error("Detectron2 cannot build the optimizer", "fix the config or its options"):
        optimizer, scheduler = config.build_optimizer(model)
    wrapped = create_ddp_model(model, device_ids=[device.index] if device.type == "cuda" else None, **settings.ddp)
    detector = ModelDetector(job, config, model, training.classes)
    distributed.on_first(lambda: _save_config(config, training.work_dir))

    # A resumed run draws a new data order: with the first seed it would see its first images again.
    _seed(training.seed, start, comm.get_rank(), 1)
    with closing(_batches(config, training)) as batches:
        trainer = (_MixedPrecisionTrainer if amp else _Trainer)(wrapped, batches, optimizer)
        trainer.monitor = training.monitor
        checkpointer = WholeCheckpointer(model, training.work_dir, training.classes, trainer=weakref.proxy(trainer))

        def validate(iteration: int) -> None:
            _share_statistics(model)
            training.monitor.validate(iteration, detector)

        def validate_at_intervals(_: Any) -> None:
            done = trainer.iter + 1
            if settings.eval_period > 0 and done % settings.eval_period == 0 and done < settings.max_iter:
                validate(done)

        precise_bn = settings.precise_bn_iters and hooks.PreciseBN(
            settings.eval_period, wrapped, batches, settings.precise_bn_iters
        )
        first = [hooks.PeriodicCheckpointer(checkpointer, **settings.checkpointing), _log_writer(settings, training)]
        trainer.register_hooks([hooks.IterationTimer(), hooks.LRScheduler(optimizer, scheduler), precise_bn or None])
        trainer.register_hooks(first if comm.is_main_process() else [])
        trainer.register_hooks([hooks.CallbackHook(after_step=validate_at_intervals)])
        if resumed:
            with as_user_error(f"{resumed.path} holds no state that this run can go on from", NEW_RUN.format(config)):
                trainer.load_state_dict(resumed.content["trainer"])
        if start < settings.max_iter:
            # TorchScript rewrites the focal loss after a few calls, so a process's first run would round differently.
            with torch.jit.optimized_execution(device.type == "cuda"):
                trainer.train(start, settings.max_iter)
        else:
            checkpointer.save(FINAL, iteration=start - 1)  # the run may have ended between its last two checkpoints
    validate(max(start, settings.max_iter))
    return training.work_dir / f"{FINAL}.pth"


def _seed(*keys: int) -> None:
    """Unlike seed + rank, this never gives one run's second process the numbers of the next run's first."""
    seed_all_rng(int(np.random.SeedSequence([key % 2**64 for key in keys]).generate_state(1)[0]))


def _check_task(config: Config) -> None:
    settings = config.settings()
    if settings.keypoints or derives(settings.architecture, PanopticFPN):
        raise UserError(
            f"{Path(config.source).name} needs more labels than boxes and masks: "
            "write its CIoU config with `ciou adapt`, and train that with Detectron2's train_net.py."
        )


def _check_schedule(settings: Settings) -> None:
    counts = {
        "number of iterations": settings.max_iter,
        "checkpoint period": settings.checkpointing["period"],
        "batch size": settings.batch_size,
    }
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise UserError(f"The config's {name} is {count!r}: set it to a whole number of 1 or more.")
    if settings.batch_size % comm.get_world_size():
        raise UserError(
            f"A batch of {settings.batch_size} images cannot be shared by {comm.get_world_size()} processes: "
            "set the config's batch size to a multiple of their number."
        )


def _uses_amp(asked: bool, in_config: bool, device: torch.device) -> bool:
    if device.type == "cuda":
        return asked or in_config
    if asked:
        raise UserError(
            f"Detectron2's mixed precision needs a CUDA GPU, and this run is on the {device.type}: drop --amp."
        )
    if in_config:
        note("The config asks for mixed precision, which in Detectron2 needs a CUDA GPU: training in float32.")
    return False


def _load_weights(config: Config, model: nn.Module, training: Training) -> Checkpoint | None:
    """Load the checkpoint to resume from and return it, or else load the config's initial weights."""
    if training.resume and (last := find_last(training.work_dir)):
        checkpoint = Checkpoint(last)
        if "trainer" not in checkpoint.content or checkpoint.classes not in ((), training.classes):
            raise UserError(f"{last} is not from a run on these classes: {NEW_RUN.format(config)}.")
        checkpoint.load_exactly(model)
        return checkpoint
    if weights := config.settings().weights:
        Checkpoint(fetch(weights, config.key_of_weights)).load_as_start(model)
    return None


def _save_config(config: Config, work_dir: Path) -> None:
    """The config as it runs, with the data's number of classes: what Detectron2's own tools need beside the weights."""
    path = work_dir / f"config{config.suffixes[0]}"
    if not path.exists() or (
        path.read_bytes().startswith(HEADING.encode()) and not path.samefile(config_path(config.source))
    ):
        write_text(path, HEADING + config.saved_text(path))


def _batches(config: Config, training: Training) -> Generator[Any, None, None]:
    """A generator, so that closing it ends the loader's processes."""
    records = read_records(training.train, config.settings().filter_empty)
    with as_user_error("Detectron2 cannot build the data loader", "fix the config or its options"):
        mapper = config.build_mapper(training=True)
        choose_mask_format(mapper, records)
        loader = config.build_train_loader(records, mapper_for(mapper, training.images))
    del records  # the loader has a packed copy, which its processes share
    yield from loader


def _share_statistics(model: nn.Module) -> None:
    """Each process keeps batch-norm statistics of its own. All score the first one's, which the checkpoint holds."""
    for buffer in model.buffers() if distributed.count() > 1 else ():
        torch.distributed.broadcast(buffer, src=0)


def _log_writer(settings: Settings, training: Training) -> hooks.PeriodicWriter:
    pictures = [TensorboardXWriter(str(training.work_dir))] if settings.draws_pictures else []
    return hooks.PeriodicWriter([CommonMetricPrinter(settings.max_iter), *pictures], settings.log_period)
