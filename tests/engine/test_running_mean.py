"""WIoU's running mean, through the hosts' own training loops and checkpoints."""

import json
import sys
from pathlib import Path

import pytest
import torch

from ciou_plugin.ops.loss_table import RUNNING_MEAN
from tests.engine.test_processes import under_slurm

WIOU = {"mmdet": "model.bbox_head.loss_bbox.kind=wiou", "detectron2": "MODEL.RETINANET.BBOX_REG_LOSS_TYPE=wiou"}
# `ciou`, but each process ends by printing the running mean of its model's loss.
SPY = """
import atexit
from ciou_plugin.cli import main
from ciou_plugin.ops.loss_module import BoxLoss
losses, build = [], BoxLoss.__init__
BoxLoss.__init__ = lambda self, *arguments, **keywords: losses.append(self) or build(self, *arguments, **keywords)
atexit.register(lambda: print("", min(loss.wiou_mean.item() for loss in losses if hasattr(loss, "wiou_mean"))))
main()
"""


def running_mean(checkpoint):
    stored = torch.load(checkpoint, weights_only=False)
    (mean,) = (value for key, value in (stored.get("state_dict") or stored["model"]).items() if RUNNING_MEAN in key)
    return mean.item()


def test_running_mean_survives_a_resume_and_checkpoints_pass_between_losses(small, trained, command, tmp_path):
    def train(folder, steps, *more):
        arguments = "--work-dir", tmp_path / folder, "--loss", "wiou", "--json", *more, *small.arguments(steps=steps)
        return Path(json.loads(command("train", *arguments))["checkpoint"])

    def test(checkpoint, recipe, *more):
        return command("test", f"{small.host}/{recipe}", checkpoint, "--data", small.folder, "--json", *more)

    half = train("half", 2)
    resumed = train("resumed", 4, "--resume", half)
    assert running_mean(half) < 0.99999
    assert 1 - running_mean(resumed) == pytest.approx(2 * (1 - running_mean(half)), rel=0.25)
    assert "bbox" in test(resumed, "small_giou")
    assert "bbox" in test(trained.checkpoint, "small_ciou", "--cfg-options", WIOU[small.host])


@pytest.mark.slow
@pytest.mark.guard
def test_two_processes_end_with_the_running_mean_that_the_checkpoint_holds(small, tmp_path):
    arguments = "train", "--work-dir", tmp_path, "--loss", "wiou", "--json", *small.arguments()
    first, second = under_slurm([sys.executable, "-c", SPY, *arguments])
    summary, mean = first.rsplit(maxsplit=1)
    assert float(mean) == float(second) == running_mean(json.loads(summary)["checkpoint"]) < 1
