"""The parts that we put into Detectron2's trainers: reports to the monitor."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from detectron2.engine import AMPTrainer, SimpleTrainer
from torch import Tensor, nn

from ciou_plugin.errors import Diverged
from ciou_plugin.hosts import distributed
from ciou_plugin.hosts.protocol import Monitor, reset_overflowed_statistics


class _Monitored:
    """Reports each step's losses. It comes before Detectron2's trainer among the bases."""

    monitor: Monitor
    model: nn.Module
    iter: int
    max_iter: int

    def _write_metrics(self, loss_dict: Mapping[str, Tensor], *rest: Any, **keywords: Any) -> None:
        losses = {name: loss.item() for name, loss in loss_dict.items()}
        if self.monitor.step(self.iter + 1, self.max_iter, losses, isinstance(self, AMPTrainer)):
            super()._write_metrics(loss_dict, *rest, **keywords)  # type: ignore[misc]
        else:
            reset_overflowed_statistics(self.model)

    def run_step(self) -> None:
        try:
            super().run_step()  # type: ignore[misc]
        except (FloatingPointError, AssertionError) as error:
            # The RPN and the stock GIoU stop at a NaN box before there is a loss to report.
            if isinstance(error, AssertionError) and "bad box" not in str(error):
                raise
            if isinstance(self, AMPTrainer) and distributed.count() == 1:  # others would wait for this one's gradients
                self._write_metrics({"the predicted boxes": torch.tensor(math.nan)})
                return
            raise Diverged(
                f"Training stopped at iteration {self.iter + 1}, where the predicted boxes became NaN or infinite: "
                "the learning rate is likely too high, so lower it, lengthen its warm-up or clip the gradients."
            ) from None


class MonitoredTrainer(_Monitored, SimpleTrainer):
    pass


class MonitoredAMPTrainer(_Monitored, AMPTrainer):
    pass
