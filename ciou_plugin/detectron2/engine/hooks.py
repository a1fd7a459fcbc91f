"""The parts that we put into Detectron2's trainers: reports to the run, and checkpoints that survive a crash."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import AMPTrainer, SimpleTrainer
from torch import Tensor, nn

from ciou_plugin.detectron2.engine.checkpoints import FORMAT, OURS
from ciou_plugin.errors import UserError
from ciou_plugin.files import replacing
from ciou_plugin.hosts import distributed
from ciou_plugin.hosts.checkpoints import BEST, mark_last
from ciou_plugin.hosts.training import Training


def monitored_trainer(training: Training) -> type:
    """Detectron2's class of trainer for the run's precision, made to report each step's losses."""
    stock: Any = AMPTrainer if training.amp else SimpleTrainer

    class MonitoredTrainer(stock):
        def _write_metrics(self, loss_dict: Mapping[str, Tensor], *rest: Any, **keywords: Any) -> None:
            losses = {name: loss.item() for name, loss in loss_dict.items()}
            if training.step(self.iter + 1, self.max_iter, losses, self.model):
                super()._write_metrics(loss_dict, *rest, **keywords)

        def run_step(self) -> None:
            try:
                super().run_step()
            except (FloatingPointError, AssertionError) as error:
                # The RPN and the stock GIoU stop at a NaN box before there is a loss to report.
                if isinstance(error, AssertionError) and "bad box" not in str(error):
                    raise
                # Other processes are waiting for this one's gradients, so all cannot stop together as Diverged.
                if distributed.count() > 1:
                    raise UserError(training.why_stopped(self.iter + 1, "the predicted boxes", self.iter)) from None
                training.step(self.iter + 1, self.max_iter, {"the predicted boxes": torch.nan}, self.model)

    return MonitoredTrainer


class WholeCheckpointer(DetectionCheckpointer):
    """Saves what Detectron2's does, the class names and the range of pixel values."""

    def __init__(self, model: nn.Module, training: Training, **checkpointables: Any) -> None:
        super().__init__(model, str(training.work_dir), **checkpointables)
        self._ours = {"format": FORMAT, "classes": list(training.classes), "pixel_range": training.pixel_range}

    def save(self, name: str, **extra: Any) -> None:
        if not self.save_to_disk:
            return
        states = {key: each.state_dict() for key, each in {"model": self.model, **self.checkpointables}.items()}
        content = io.BytesIO()  # writing a file, torch.save reports a full disk as a RuntimeError
        torch.save({**states, **extra, OURS: self._ours}, content)
        path = Path(self.save_dir, f"{name}.pth")
        with replacing(path) as draft:
            draft.write_bytes(content.getbuffer())
        if name != BEST:
            mark_last(path.parent, path)
        self.logger.info("Saved %s", path)
