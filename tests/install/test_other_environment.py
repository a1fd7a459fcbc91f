import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ciou_plugin.data.shapes import generate

RUN = Path(__file__).resolve().parents[2] / "tools" / "run.py"


def steps_in(checkpoint):
    stored = torch.load(checkpoint, weights_only=False)
    return stored["meta"]["iter"] if "meta" in stored else stored["iteration"] + 1


@pytest.mark.parametrize(
    ("recent", "recipe", "length"),
    [
        pytest.param("onedl", "mmdet/small_ciou", "train_cfg.max_iters", marks=pytest.mark.host("mmdet")),
        pytest.param("detectron2", "detectron2/small_ciou", "SOLVER.MAX_ITER", marks=pytest.mark.host("detectron2")),
    ],
)
def test_training_resumes_from_the_default_environment_in_a_recent_one_and_back(tmp_path, recent, recipe, length):
    if not Path(sys.prefix).name.startswith(recent):
        pytest.skip(f"runs in the {recent} environment, against the default one")
    generate(tmp_path / "data", train=8, val=2)

    def train(environment, steps, *more):
        folder, short = tmp_path / str(steps), f"{length}={steps}"
        command = ["ciou", "train", recipe, "--data", tmp_path / "data", "--work-dir", folder, "--json", *more]
        printed = subprocess.check_output([sys.executable, RUN, "--env", environment, *command, "--cfg-options", short])
        return json.loads(printed)["checkpoint"]

    first = train("default", 2)
    second = train(recent, 4, "--resume", first)
    third = train("default", 6, "--resume", second)
    assert [steps_in(each) for each in (first, second, third)] == [2, 4, 6]
