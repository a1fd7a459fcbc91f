import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import pytest

from ciou_plugin.data.shapes import generate

RUN = Path(__file__).resolve().parents[2] / "tools" / "run.py"
IS_FORK = any(importlib.metadata.distributions(name="onedl-mmdetection"))


@pytest.mark.skipif(not IS_FORK, reason="runs in the onedl environment, against the default one")
def test_checkpoints_pass_between_the_two_mmdetection_environments(tmp_path):
    generate(tmp_path / "data", train=8, val=2)

    def train(environment, steps, *more):
        folder, short = tmp_path / str(steps), f"train_cfg.max_iters={steps}"
        command = ["ciou", "train", "small_ciou", "--data", tmp_path / "data", "--work-dir", folder, "--json", *more]
        printed = subprocess.check_output([sys.executable, RUN, "--env", environment, *command, "--cfg-options", short])
        return json.loads(printed)["checkpoint"]

    first = train("default", 2)
    second = train("onedl", 4, "--resume", first)
    third = train("default", 6, "--resume", second)
    assert [Path(each).name for each in (first, second, third)] == ["iter_2.pth", "iter_4.pth", "iter_6.pth"]
