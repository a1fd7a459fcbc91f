"""tools/run.py, on a copy of itself whose environment holds only Python."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

TOOLS = Path(__file__).resolve().parents[2] / "tools"
SPEC = "channels: [conda-forge]\ndependencies: [python=3.10, pip]\nvariables: {{COLOUR: {}}}\n"
PROJECT = '[project]\nname = "empty"\nversion = "1"\noptional-dependencies.dev = []\n[tool.setuptools]\npackages = []\n'


@pytest.mark.slow
def test_an_interrupted_or_outdated_environment_is_built_again(tmp_path):
    shutil.copytree(TOOLS, tmp_path / "tools")
    (tmp_path / "pyproject.toml").write_text(PROJECT)
    spec = tmp_path / "tools" / "environments" / "default.yml"
    command = [sys.executable, tmp_path / "tools" / "run.py", "printenv", "COLOUR"]

    def run():
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        return done.stdout, "Building" in done.stderr

    spec.write_text(SPEC.format("red"))
    with subprocess.Popen(command, start_new_session=True) as first:
        while first.poll() is None and not (tmp_path / ".envs" / "default" / "pip.unfinished").exists():
            time.sleep(0.05)
        subprocess.run(["kill", "-9", "--", f"-{first.pid}"], check=True)
    assert run() == ("red\n", True)
    assert run() == ("red\n", False)
    spec.write_text(SPEC.format("blue"))
    assert run() == ("blue\n", True)
