"""The two sides of every comparison of NMS: the host's, and ours."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Literal

from ciou_plugin.engine.jobs import describe
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.protocol import Job
from ciou_plugin.ops.options import RECIPE_NMS, NMSOptions


def with_nms(job: Job, nms: NMSOptions | Literal["stock"]) -> Job:
    return replace(job, swap=replace(job.swap, nms=nms))


def with_our_nms(job: Job) -> Job:
    """The config's own settings of our NMS where it has them, or else those of the recipes."""
    has_ours = describe(with_nms(job, "stock")).text != describe(job).text
    return job if has_ours else with_nms(job, RECIPE_NMS)


def stock_threshold(job: Job) -> float:
    threshold = describe(job).nms_threshold
    if threshold is None:
        raise UserError(f"{Path(job.config).name} has no final NMS that ours can replace: use a detector that has one.")
    return threshold
