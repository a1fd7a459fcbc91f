"""The two sides of every comparison of NMS: the host's, and ours."""

from __future__ import annotations

from dataclasses import replace

from ciou_plugin.engine.jobs import describe
from ciou_plugin.hosts.protocol import Job
from ciou_plugin.hosts.swap import paired


def nms_pair(job: Job) -> tuple[Job, Job]:
    """The job with the stock NMS and with ours, under one threshold and cap. Ours keeps the config's settings."""
    stock, ours = paired(describe(job).detector, job.swap)
    return replace(job, swap=stock), replace(job, swap=ours)
