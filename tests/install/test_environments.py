"""tools/run.py and the environments that it builds."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from packaging.version import Version

TOOLS = Path(__file__).resolve().parents[2] / "tools"
SPEC = "channels: [conda-forge]\ndependencies: [python=3.10, pip]\nvariables: {{COLOUR: {}}}\n"
PROJECT = '[project]\nname = "empty"\nversion = "1"\noptional-dependencies.dev = []\n[tool.setuptools]\npackages = []\n'


def test_the_lowest_environment_pins_every_lower_bound():
    project = (TOOLS.parent / "pyproject.toml").read_text("utf-8")
    allowed = re.findall(r'"([\w-]+)>=([\d.]+)', project[project.index("[project]") : project.index("\ndev = ")])
    *conda, pip = yaml.safe_load((TOOLS / "environments" / "lowest.yml").read_bytes())["dependencies"]
    pinned = dict(re.findall(r"([\w-]+)==?([\d.]+)", " ".join([*conda, *pip["pip"]]).replace("pytorch", "torch")))
    assert f'requires-python = ">={pinned.pop("python")}"' in project
    assert {name: Version(each) for name, each in pinned.items()} == {name: Version(each) for name, each in allowed}


@pytest.fixture
def installer():
    pytest.importorskip("rattler", reason="py-rattler is in the core environment")
    from tools.environments import install

    return install


@pytest.mark.parametrize("spec", sorted((TOOLS / "environments").glob("*.yml")), ids=lambda path: path.stem)
def test_the_installer_can_read_every_package_of_an_environment(installer, spec):
    packages = [each for each in yaml.safe_load(spec.read_bytes())["dependencies"] if isinstance(each, str)]
    assert all(installer.rattler.MatchSpec(each).name for each in packages)


@pytest.mark.parametrize(
    ("cuda", "build", "blocking"),
    [("", "cpu", None), ("12.4", "cuda", None), ("11.8", "cpu", "mmcv=2"), ("10.2", "cpu", "pytorch=2")],
)
def test_a_driver_gets_cuda_builds_or_the_name_of_the_package_that_has_none(installer, tmp_path, cuda, build, blocking):
    builds = [
        ("python", "only", []),
        ("pytorch", "cpu", []),
        ("pytorch", "cuda", ["__cuda >=11"]),
        ("mmcv", "cpu", ["pytorch * cpu*"]),
        ("mmcv", "cuda", ["pytorch * cuda*", "__cuda >=12"]),
        ("numba", "only", []),
    ]
    packages = {
        f"{name}-2-{build}.tar.bz2": {"name": name, "version": "2", "build": build, "build_number": 0, "depends": needs}
        for name, build, needs in builds
    }
    (tmp_path / "noarch").mkdir()
    (tmp_path / "noarch" / "repodata.json").write_text(json.dumps({"info": {"subdir": "noarch"}, "packages": packages}))
    wanted = ["python", "pytorch=2", "mmcv=2", "numba"]
    records, notice = asyncio.run(installer.solve([tmp_path.as_uri()], wanted, cuda))
    assert {str(record.build) for record in records} == {"only", build}
    assert f"CPU only, as {blocking} " in notice if blocking else not notice


@pytest.mark.slow
def test_an_environment_is_built_again_if_interrupted_or_outdated_and_for_a_new_driver(tmp_path):
    """On a copy of tools/ whose environment holds only Python."""
    shutil.copytree(TOOLS, tmp_path / "tools")
    (tmp_path / "pyproject.toml").write_text(PROJECT)
    spec = tmp_path / "tools" / "environments" / "default.yml"
    command = [sys.executable, tmp_path / "tools" / "run.py", "printenv", "COLOUR"]

    def run(cuda=""):
        variables = {**os.environ, "CONDA_OVERRIDE_CUDA": cuda}
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
        return done.stdout, "Building" in done.stderr

    spec.write_text(SPEC.format("red"))
    with subprocess.Popen(command, start_new_session=True, env={**os.environ, "CONDA_OVERRIDE_CUDA": ""}) as first:
        while first.poll() is None and not (tmp_path / ".envs" / "default" / "pip.unfinished").exists():
            time.sleep(0.05)
        subprocess.run(["kill", "-9", "--", f"-{first.pid}"], check=True)
    assert run() == ("red\n", True)
    assert run() == ("red\n", False)
    spec.write_text(SPEC.format("blue"))
    assert run() == ("blue\n", True)
    assert [run("12.4"), run("12.4"), run()] == [("blue\n", True), ("blue\n", False), ("blue\n", False)]
