"""Two real processes, over gloo on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import ciou_plugin
from ciou_plugin.engine import processes
from ciou_plugin.errors import UserError
from ciou_plugin.hosts import distributed


def under_slurm(command, **variables):
    """Start two tasks with the variables that srun gives them."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    shared = {**os.environ, **meeting, **variables, "SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "2"}
    tasks = [
        subprocess.Popen(command, env={**shared, "SLURM_PROCID": n, "SLURM_LOCALID": n}, stdout=subprocess.PIPE)
        for n in "01"
    ]
    try:
        printed = [task.communicate(timeout=600)[0] for task in tasks]
    finally:
        for task in tasks:
            task.kill()
    assert [task.returncode for task in tasks] == [0, 0]
    return printed


def test_ranks_stay_equal_when_one_has_no_object(small, tmp_path):
    folder = shutil.copytree(small.folder, tmp_path / "data")
    labels = json.loads((folder / "train.json").read_text())
    labels["images"] = labels["images"][:2]  # each step gives one process the image with objects, and one the other
    labels["annotations"] = [each for each in labels["annotations"] if each["image_id"] == labels["images"][0]["id"]]
    (folder / "train.json").write_text(json.dumps(labels))
    options = small.options(batch=1 if small.host == "mmdet" else 2, drop_empty=False, validate_every=2)
    arguments = [
        f"{small.host}/small_ciou",
        "--data",
        folder,
        "--work-dir",
        tmp_path / "run",
        "--cfg-options",
        *options,
    ]
    spy = Path(__file__).with_name("rank_spy.py")

    first, second = under_slurm([sys.executable, spy, "train", *arguments, "--json"], RANK_WEIGHTS=str(tmp_path))

    assert torch.equal(torch.load(tmp_path / "0.pt"), torch.load(tmp_path / "1.pt"))
    assert second == b""
    reported = json.loads(first)
    assert reported["bbox"] == pytest.approx(small.test(Path(reported["checkpoint"]))["bbox"], abs=1e-9)


def test_two_processes_score_an_odd_number_of_images_as_one_does(small, trained, ciou, tmp_path):
    config, *rest = small.arguments()
    done = ciou(
        "test", config, trained.checkpoint, *rest, "--gpus", 2, "--device", "cpu", "--json", "--work-dir", tmp_path
    )
    assert len(trained.detections) == 5 and trained.scores["bbox"].summary["AP"] > 0
    assert json.loads(done.stdout)["bbox"] == pytest.approx(trained.scores["bbox"].summary, abs=1e-9)
    assert len(json.loads((tmp_path / "results.json").read_text())) == len(trained.results)


def test_the_script_of_a_slurm_batch_job_is_one_process(monkeypatch):
    for name, value in {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "8"}.items():
        monkeypatch.setenv(name, value)
    assert processes.in_each(distributed.count) == 1


def test_a_script_under_srun_may_name_its_launcher_in_every_call(monkeypatch):
    """The first call has joined the others, and has set torchrun's variables for the hosts."""
    for name, value in zip(processes.LAUNCHERS["slurm"] + processes.LAUNCHERS["pytorch"], "020020", strict=True):
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(distributed, "count", lambda: 2)
    assert processes.in_each(lambda: "done", expected="slurm") == "done"


def test_the_manuals_srun_line_ends_the_job_with_its_first_dead_rank():
    page = (Path(__file__).parents[2] / "docs" / "training.md").read_text(encoding="utf-8")
    (line,) = (line for line in page.splitlines() if line.startswith("srun "))
    assert "--kill-on-bad-exit=1" in line and "--cpus-per-task" in line


def test_one_dead_process_ends_the_others():
    def work():
        if distributed.rank() == 1:
            os._exit(1)
        time.sleep(600)

    with pytest.raises(UserError, match="A process was killed"):
        processes.in_each(work, gpus=2, device="cpu")


@pytest.mark.slow
def test_nan_boxes_in_one_process_end_a_detectron2_run_with_their_cause(shapes, tmp_path):
    pytest.importorskip("detectron2")

    def fail_as_the_rpn_does(module, inputs):
        if distributed.rank() == 1:
            raise FloatingPointError

    def work():
        with torch.nn.modules.module.register_module_forward_pre_hook(fail_as_the_rpn_does):
            ciou_plugin.train("detectron2/small_ciou", shapes, work_dir=tmp_path, device="cpu")

    with pytest.raises(UserError, match=r"iteration 1, where the predicted boxes .* no weight has been updated"):
        processes.in_each(work, gpus=2, device="cpu")
