import os
import resource
import signal
import subprocess
import sys
import time

import pytest
import torch

from ciou_plugin.cli.failures import explain
from ciou_plugin.hosts.checkpoints import find_last
from ciou_plugin.hosts.training import Training
from tests.configs import read_history

RUN = {"steps": 12, "save_every": 2, "validate_every": 12}


def stop_while_writing(process, folder):
    """Freeze the process at a moment when one checkpoint is whole and the next is being written."""
    deadline = time.monotonic() + 600
    while process.poll() is None and time.monotonic() < deadline:
        if not (folder / "last_checkpoint").exists():
            time.sleep(0.01)
        elif any(folder.glob(".*.pth.partial")):
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            if any(folder.glob(".*.pth.partial")):
                return True
            process.send_signal(signal.SIGCONT)
    return False


def test_a_run_killed_while_it_writes_a_checkpoint_resumes_from_the_last_whole_one(small, tmp_path, capfd):
    run = {"steps": 40, "save_every": 1, "validate_every": 40}
    command = [sys.executable, "-m", "ciou_plugin", "train", *small.arguments(**run), "--work-dir", tmp_path]
    with subprocess.Popen(command) as process:
        caught = stop_while_writing(process, tmp_path)
        process.kill()
    assert caught
    last = find_last(tmp_path)
    for checkpoint in tmp_path.glob("*.pth"):
        assert torch.load(checkpoint, weights_only=False)
    outcome = small.train(tmp_path, resume=True, **run)
    assert f"Resuming from {last}" in capfd.readouterr().err
    assert outcome.checkpoint != last and read_history(tmp_path)[-1]["iteration"] == 40
    assert not list(tmp_path.glob(".*.partial"))


def test_a_full_disk_leaves_the_last_checkpoint_whole(small, tmp_path, monkeypatch):
    """After the first checkpoint, the system refuses to let any file grow to the size of one."""
    limits, step = resource.getrlimit(resource.RLIMIT_FSIZE), Training.step

    def fill_disk(monitor, iteration, *rest):
        if iteration == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (find_last(tmp_path).stat().st_size // 2, limits[1]))
        return step(monitor, iteration, *rest)

    with monkeypatch.context() as patch, pytest.raises(OSError) as caught:
        patch.setattr(Training, "step", fill_disk)
        try:
            small.train(tmp_path, **RUN)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "disk is full" in explain(caught.value)
    assert list(tmp_path.glob("*.pth*")) == [find_last(tmp_path)]
    assert torch.load(find_last(tmp_path), weights_only=False)
    small.train(tmp_path, resume=True, **RUN)
    assert read_history(tmp_path)[-1]["iteration"] == 12
