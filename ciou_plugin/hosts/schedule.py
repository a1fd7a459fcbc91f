"""What `epochs` and `batch_size` do to a schedule, for either host."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ciou_plugin.errors import UserError

SAFE_WARM_UP = 500  # iterations, as in MMDetection's schedules
LONGEST_WARM_UP = 1 / 5  # of the run


@dataclass(frozen=True)
class Rescaling:
    """From the iterations of a config's schedule to those of one with another length."""

    old: float
    epochs: int
    epoch: int  # the iterations in one
    old_warm_up: float = 0
    closing: tuple[float, int] | None = None  # where a closing stage of whole epochs began, and where it now begins

    @property
    def new(self) -> int:
        return self.epochs * self.epoch

    @property
    def warm_up(self) -> int:
        """It guards the first updates however long the run is, so it shrinks less than the rest, and never grows."""
        shrunken = max(self.in_proportion(self.old_warm_up), SAFE_WARM_UP)
        longest = max(LONGEST_WARM_UP * self.new, 2)  # a ramp of one iteration would never leave its start
        return round(min(self.old_warm_up, shrunken, longest))

    def in_proportion(self, time: float) -> int:
        """The same share of the new run, in epochs or in iterations as it was given."""
        return round(time * self.new / self.old)

    def point(self, iteration: float) -> int:
        if iteration <= self.old_warm_up:
            return round(iteration and iteration * self.warm_up / self.old_warm_up)
        old, new = self.closing or (self.old, self.new)
        if iteration <= old:
            return max(round(iteration * new / old), self.warm_up + 1)
        stretch = (self.new - new) / (self.old - old) if self.closing else self.new / self.old
        return max(round(new + (iteration - old) * stretch), self.warm_up + 1)

    def milestones(self, iterations: Iterable[float]) -> list[int]:
        """Those that still fall within the run, each on an iteration of its own."""
        points: list[int] = []
        for iteration in sorted(iterations):
            points.append(max(self.point(iteration), points[-1] + 1 if points else 1))
        return [point for point in points if point < self.new]

    def interval(self, iterations: int) -> int:
        """Between validations or checkpoints. It does not shrink below an epoch, and 0 still means never."""
        return max(self.in_proportion(iterations), min(iterations, self.epoch)) if iterations > 0 else iterations

    def __str__(self) -> str:
        return f"`epochs` {self.epochs} makes {self.new:,} iterations, {self.epoch:,} in each pass over the images."


def new_rate(rate: float, optimizer: str, batch: int, usual: Sequence[int]) -> tuple[float, str]:
    """The learning rate for another total batch size, and the reason. `rate` holds for, and between, the `usual` ones.

    It scales linearly for SGD (arXiv 1706.02677), and by the square root for Adam (arXiv 2205.10287).
    """
    reference = min(max(batch, min(usual)), max(usual))
    if reference == batch:
        reason = f"`batch_size` {batch} keeps the config's learning rate of {rate:g}."
        hint = f" It was published for a batch of {max(usual)}: `auto_scale_lr` lowers it in proportion."
        return rate, reason + hint * (batch < max(usual))
    adaptive = "adam" in optimizer.lower()
    scaled = rate * (math.sqrt(batch / reference) if adaptive else batch / reference)
    rule = f"{'the square root of ' * adaptive}{batch}/{reference}"
    return scaled, f"`batch_size` {batch} takes the learning rate from {rate:g} to {scaled:.3g}, by {rule}."


def check_shared(batch: int, processes: int) -> None:
    if batch % processes:
        raise UserError(
            f"A batch of {batch} images cannot be shared by {processes} processes: "
            "set `batch_size` to a multiple of their number."
        )
