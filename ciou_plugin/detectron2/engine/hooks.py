"""The parts that we put into Detectron2's trainers: reports to the monitor."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from detectron2.engine import AMPTrainer, SimpleTrainer
from torch import Tensor

from ciou_plugin.errors import Diverged
from ciou_plugin.hosts import distributed
from ciou_plugin.hosts.protocol import Monitor, reset_overflowed_statistics


def monitored_trainer(monitor: Monitor, amp: bool) -> type:
    """Detectron2's class of trainer for that precision, made to report each step's losses."""
    stock: Any = AMPTrainer if amp else SimpleTrainer

    class MonitoredTrainer(stock):
        def _write_metrics(self, loss_dict: Mapping[str, Tensor], *rest: Any, **keywords: Any) -> None:
            losses = {name: loss.item() for name, loss in loss_dict.items()}
            if monitor.step(self.iter + 1, self.max_iter, losses, amp):
                super()._write_metrics(loss_dict, *rest, **keywords)
            else:
                reset_overflowed_statistics(self.model)

        def run_step(self) -> None:
            try:
                super().run_step()
            except (FloatingPointError, AssertionError) as error:
                # The RPN and the stock GIoU stop at a NaN box before there is a loss to report.
                if isinstance(error, AssertionError) and "bad box" not in str(error):
                    raise
                if amp and distributed.count() == 1:  # others would wait for this one's gradients
                    self._write_metrics({"the predicted boxes": torch.tensor(math.nan)})
                    return
                raise Diverged(
                    f"Training stopped at iteration {self.iter + 1}, where the predicted boxes became NaN or "
                    "infinite: the learning rate is likely too high, so lower it, lengthen its warm-up or "
                    "clip the gradients."
                ) from None

    return MonitoredTrainer
