"""One training run, on Detectron2's trainers and hooks."""

import math
import weakref
from collections.abc import Generator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.engine import create_ddp_model, hooks
from detectron2.modeling import PanopticFPN
from detectron2.modeling.roi_heads import BaseKeypointRCNNHead
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import CommonMetricPrinter, EventStorage, TensorboardXWriter
from torch import nn

from ciou_plugin.data.records import IouType
from ciou_plugin.detectron2.config.loading import AnyConfig
from ciou_plugin.detectron2.engine.checkpoints import Checkpoint, load_initial_weights
from ciou_plugin.detectron2.engine.data import Record, read_records, training_mapper
from ciou_plugin.detectron2.engine.hooks import WholeCheckpointer, monitored_trainer
from ciou_plugin.detectron2.engine.logs import logging_to
from ciou_plugin.detectron2.engine.predict import Detectron2Predictor, build_model
from ciou_plugin.errors import UserError, as_user_error
from ciou_plugin.evaluation.metrics import Scores
from ciou_plugin.files import write_text
from ciou_plugin.hosts import distributed
from ciou_plugin.hosts.checkpoints import BEST, find_last
from ciou_plugin.hosts.schedule import check_shared
from ciou_plugin.hosts.training import CLEAN_TRAIN, Training
from ciou_plugin.progress import note

HEADING = "# The config as `ciou train` ran it\n"  # a file without this line is the user's, and is left alone
COUNTS = {"max_iter": "number of iterations", "checkpoint_period": "checkpoint period", "batch_size": "batch size"}


def train(config: AnyConfig, training: Training) -> None:
    """Changes `config`, which must be a copy."""
    rank = distributed.rank()
    with logging_to(training.work_dir / (f"log.txt.rank{rank}" if rank else "log.txt")):  # as Detectron2 names them
        _train(config, training)


def _train(config: AnyConfig, training: Training) -> None:
    _seed(training.seed)
    model, setting = build_model(config, training.classes, training.device), config.setting
    if any(isinstance(part, PanopticFPN | BaseKeypointRCNNHead) for part in model.modules()):
        raise UserError(
            f"{config.path.name} needs more labels than boxes and masks: "
            "write its CIoU config with `ciou adapt`, and train that with Detectron2's train_net.py."
        )
    for name, words in COUNTS.items():
        if not isinstance(count := setting(name), int) or count < 1:
            raise UserError(f"The config's {words} is {count!r}: set it to a whole number of 1 or more.")
    records = read_records(training.work_dir / CLEAN_TRAIN, setting("filter_empty", True))
    config.fit_schedule(len(records))
    max_iter, batch_size, device = setting("max_iter"), setting("batch_size"), next(model.parameters()).device
    check_shared(batch_size, distributed.count())
    eval_period = setting("eval_period") or (math.ceil(len(records) / batch_size) if training.save_best else 0)
    training.amp = _uses_amp(training.amp, setting("amp", False), device)
    torch.backends.cudnn.benchmark = setting("cudnn_benchmark", False)
    last = find_last(training.work_dir) if training.resume else None
    if not last and (weights := setting("weights")):
        load_initial_weights(model, weights, config.keys["weights"])
    with as_user_error("Detectron2 cannot build the optimizer", "fix the config or its options"):
        optimizer, scheduler = config.build_optimizer(model)
    ddp = setting("ddp", {"broadcast_buffers": False})
    wrapped = create_ddp_model(model, device_ids=[device.index] if device.type == "cuda" else None, **ddp)
    predictor = Detectron2Predictor(config, model, training.classes)
    training.check(predictor)
    distributed.on_first(lambda: _save_config(config, training.work_dir))

    with closing(_batches(config, records, training)) as batches:
        trainer = monitored_trainer(training)(wrapped, batches, optimizer)
        checkpointer = WholeCheckpointer(model, training, trainer=weakref.proxy(trainer))

        def validate(iteration: int) -> None:
            # Each process has batch-norm statistics of its own. All score the first's, as in the checkpoint.
            for buffer in model.buffers() if distributed.count() > 1 else ():
                torch.distributed.broadcast(buffer, src=0)
            scores = training.validate(iteration, predictor, final=iteration >= max_iter and not setting("tta"))
            if training.save_best and not training.earlier_best():
                checkpointer.save(BEST, iteration=iteration - 1)
            if training.tensorboard and distributed.rank() == 0:
                _write_scores(scores, iteration, training.work_dir)

        def validate_at_intervals(_: Any) -> None:
            done = trainer.iter + 1
            if eval_period > 0 and done % eval_period == 0 and done < max_iter:
                validate(done)

        trainer.register_hooks([hooks.IterationTimer(), hooks.LRScheduler(optimizer, scheduler)])
        if setting("precise_bn") and (steps := setting("precise_bn_iters")):
            trainer.register_hooks([hooks.PreciseBN(setting("eval_period"), wrapped, batches, steps)])
        if distributed.rank() == 0:
            writers = [CommonMetricPrinter(max_iter)]
            if training.tensorboard or getattr(model, "vis_period", 0) > 0:  # the model draws pictures
                writers.append(TensorboardXWriter(str(training.work_dir)))
            periods = setting("checkpointer", {"period": setting("checkpoint_period")})
            saving = hooks.PeriodicCheckpointer(checkpointer, **periods)
            trainer.register_hooks([saving, hooks.PeriodicWriter(writers, setting("log_period", 20))])
        trainer.register_hooks([hooks.CallbackHook(after_step=validate_at_intervals)])
        start = _resume(last, model, trainer) if last else 0
        # A resumed run draws a new data order: with the first seed it would see its first images again.
        _seed(training.seed, start, distributed.rank(), 1)
        if start < max_iter:
            # TorchScript rewrites the focal loss after a few calls, so a process's first run would round differently.
            with torch.jit.optimized_execution(device.type == "cuda"):
                trainer.train(start, max_iter)
        else:
            checkpointer.save("model_final", iteration=start - 1)  # the run may have ended just before it
    validate(max(start, max_iter))


def _seed(*keys: int) -> None:
    """Unlike seed + rank, this never gives one run's second process the numbers of the next run's first."""
    seed_all_rng(int(np.random.SeedSequence([key % 2**64 for key in keys]).generate_state(1)[0]))


def _uses_amp(asked: bool, in_config: bool, device: torch.device) -> bool:
    if device.type == "cuda":
        return asked or in_config
    if asked:
        raise UserError(
            f"Detectron2's mixed precision needs a CUDA GPU, and this run is on the {device.type}: drop `amp`."
        )
    if in_config:
        note("The config asks for mixed precision, which in Detectron2 needs a CUDA GPU: training in float32.")
    return False


def _resume(path: Path, model: nn.Module, trainer: Any) -> int:
    """Returns the number of iterations that have been done."""
    checkpoint, fix = Checkpoint(path), "start a new run from its weights with `weights`"
    if "trainer" not in checkpoint.content:
        raise UserError(f"{path} holds no state that a run can go on from: {fix}.")
    checkpoint.load_exactly(model)
    with as_user_error(f"{path} holds no state that this run can go on from", fix):
        trainer.load_state_dict(checkpoint.content["trainer"])
    return checkpoint.content["iteration"] + 1


def _save_config(config: AnyConfig, work_dir: Path) -> None:
    """The config as it runs, with the data's number of classes: what Detectron2's own tools need beside the weights."""
    path = work_dir / f"config{config.suffixes[0]}"
    if not path.exists() or (path.read_bytes().startswith(HEADING.encode()) and not path.samefile(config.path)):
        write_text(path, HEADING + (config.short_text(path) if path.suffix == ".py" else config.cfg.dump()))


def _batches(config: AnyConfig, records: list[Record], training: Training) -> Generator[Any, None, None]:
    """A generator, so that closing it ends the loader's processes."""
    with as_user_error("Detectron2 cannot build the data loader", "fix the config or its options"):
        mapper = training_mapper(config.build_mapper(training=True), records, training.has_only_polygons())
        loader = config.build_train_loader(list(records), mapper)
    records.clear()  # the loader has a packed copy, which its processes share
    with as_user_error("Detectron2 cannot prepare a training image", "fix the mapper, or remove a very thin image"):
        yield from loader


def _write_scores(scores: Mapping[IouType, Scores], iteration: int, work_dir: Path) -> None:
    """To TensorBoard, in percent and under the names that Detectron2's evaluator gives them."""
    with EventStorage(iteration) as storage, closing(TensorboardXWriter(str(work_dir))) as writer:
        for iou_type, each in scores.items():
            known = {f"{iou_type}/{name}": 100 * value for name, value in each.summary.items() if value is not None}
            storage.put_scalars(**known, smoothing_hint=False)
        writer.write()
