import json
import os
import subprocess
import sys

import pytest

CIOU = [sys.executable, "-m", "ciou_plugin"]


@pytest.mark.host("detectron2")
def test_a_run_outlives_the_reader_of_its_output(shapes, tmp_path):
    command = [*CIOU, "train", "detectron2/small_ciou", "--data", shapes, "--work-dir", tmp_path]
    short = ["--cfg-options", "SOLVER.MAX_ITER=2"]
    with subprocess.Popen([*command, *short], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.readline()
        process.stdout.close()
    assert process.returncode == 0 and (tmp_path / "metrics.json").exists()


@pytest.mark.parametrize("closing", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_a_command_runs_with_closed_streams(closing, shapes, tmp_path):
    truth = json.loads((shapes / "val.json").read_text())["annotations"]
    (tmp_path / "results.json").write_text(json.dumps([{**each, "score": 1} for each in truth]))
    command = [*CIOU, "eval", shapes / "val.json", tmp_path / "results.json"]
    done = subprocess.run(["sh", "-c", f'"$@" {closing}', "sh", *command], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_each_task_of_a_launcher_reports_work_that_it_does_not_share(ciou):
    second_task = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "1"}
    assert json.loads(ciou("recipes", "--json", env=os.environ | second_task).stdout)["recipes"]
