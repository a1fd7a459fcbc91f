"""tools/run.py and the environments that it builds."""

import asyncio
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from packaging.version import Version

from tools import run as runner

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
    [("", "cpu", None), ("12.0", "cuda120", None), ("11.8", "cpu", "mmcv=2"), ("12.9", "cpu", "pytorch=2")],
)
def test_a_driver_gets_cuda_builds_or_the_name_of_the_package_that_has_none(installer, tmp_path, cuda, build, blocking):
    builds = [
        ("python", "only", []),
        ("pytorch", "cpu", []),
        ("pytorch", "cuda118", ["__cuda"]),
        ("pytorch", "cuda120", ["__cuda"]),
        ("mmcv", "cpu", ["pytorch * cpu*"]),
        ("mmcv", "cuda120", ["pytorch * cuda120*", "__cuda >=12"]),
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
    assert f"on the CPU, as {blocking} " in notice if blocking else not notice


def test_every_environment_lists_its_cuda_builds():
    assert set(runner.CUDA_BUILDS) == {spec.stem for spec in runner.SPECS.glob("*.yml")}


def test_the_core_environment_lists_the_gpus_that_its_torch_is_compiled_for():
    import torch

    if not Path(sys.prefix).name.startswith("core") or platform.machine() != "x86_64":
        pytest.skip("runs in the core environment, on x86-64")
    compiled = [int(each) for each in re.findall(r"sm_(\d+)", torch._C._cuda_getArchFlags())]
    served = [gpu for gpu in range(30, 200) if runner.cuda_build("core", torch.version.cuda, [gpu])]
    assert served == [gpu for gpu in range(30, 200) if any(gpu // 10 == sm // 10 and gpu >= sm for sm in compiled)]
    assert list(runner.CUDA_BUILDS["core"]) == [torch.version.cuda]


@pytest.fixture(scope="module")
def with_driver(tmp_path_factory):
    """Makes the variables of a machine whose libcuda reports this driver and these GPUs."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("libcuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", source], check=True)
    variables = {name: value for name, value in os.environ.items() if "CUDA" not in name}
    return lambda driver, gpus: {**variables, "LD_LIBRARY_PATH": str(folder), "DRIVER": str(driver), "GPUS": gpus}


@pytest.fixture
def script(tmp_path):
    """run.py, in a checkout that holds only tools/ and an empty project."""
    shutil.copytree(TOOLS, tmp_path / "tools")
    (tmp_path / "pyproject.toml").write_text(PROJECT)
    return tmp_path / "tools" / "run.py"


RECENT = "use --env onedl (MMDetection) or --env detectron2 (Detectron2)"


@pytest.mark.parametrize(
    ("name", "driver", "gpus", "folder", "advice"),
    [
        pytest.param("default", 12040, "90 90", "default-cuda12.0", None, id="H100"),
        pytest.param("default", 12040, "", "default-cuda12.0", None, id="login node"),
        pytest.param("default", 11080, "89", "default-cuda11.8", None, id="RTX 40 on an old driver"),
        pytest.param("default", 12080, "120", "default", f"{RECENT}.", id="RTX 50"),
        pytest.param("default", 13000, "100", "default", f"{RECENT} or --env core (no host).", id="B200"),
        pytest.param("default", 12080, "86 120", "default", "with CUDA_VISIBLE_DEVICES.", id="two kinds"),
        pytest.param("default", 11080, "90", "default", "update the driver and use --env default", id="old driver"),
        pytest.param("default", 14000, "140", "default", "No other environment", id="a future GPU"),
        pytest.param("detectron2", 12080, "120", "detectron2-cuda12.9", None, id="RTX 50, as advised"),
        pytest.param("onedl", 13000, "103", "onedl-cuda12.9", None, id="B300"),
        pytest.param("onedl", 11080, "80", "onedl", "use --env default (both hosts).", id="A100 on an old driver"),
        pytest.param("core", 13000, "70", "core", "use --env default (both hosts) or --env onedl", id="V100"),
    ],
)
def test_a_gpu_gets_a_build_with_code_for_it_or_the_environments_that_have_one(
    script, with_driver, monkeypatch, name, driver, gpus, folder, advice
):
    root = script.parents[1]
    prefix = root / ".envs" / folder  # marked as built, so that nothing is downloaded
    (prefix / "bin").mkdir(parents=True)
    (prefix / "bin" / "python").touch()
    monkeypatch.setattr(runner, "ROOT", root)
    for source in (runner.SPECS / f"{name}.yml", root / "pyproject.toml"):
        runner.stamp_for(prefix, source).write_text('{"variables": {}}')
    (script.parent / "environments" / "install.py").unlink()  # the wrong build fails instead of downloading

    command = [sys.executable, script, "--env", name, "printenv", "CONDA_PREFIX", "CUDA_VISIBLE_DEVICES"]
    done = subprocess.run(command, env=with_driver(driver, gpus), capture_output=True, text=True)
    if advice:
        assert done.stdout.splitlines() == [str(prefix), ""]
        assert "runs on the CPU" in done.stderr and advice in done.stderr
    else:
        assert (done.stdout.splitlines(), done.stderr) == ([str(prefix)], "")


def test_the_environments_for_a_new_gpu_are_named_before_anything_is_built(script, with_driver):
    command, variables = [sys.executable, script, "true"], with_driver(12080, "120")
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True, start_new_session=True) as run:
        first, second = run.stderr.readline(), run.stderr.readline()
        os.killpg(run.pid, signal.SIGKILL)
    assert "compute capability 12.0" in first and RECENT in first
    assert "Building the 'default' environment" in second


@pytest.mark.slow
def test_an_environment_is_built_again_if_interrupted_or_outdated_and_for_a_new_driver(script, tmp_path):
    """The environment holds only Python."""
    spec = tmp_path / "tools" / "environments" / "default.yml"
    command = [sys.executable, script, "printenv", "COLOUR"]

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
