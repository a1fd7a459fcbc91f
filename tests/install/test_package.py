"""The package as users install it: outside the checkout, beside their own packages, and read-only."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ciou_plugin.data.shapes import generate
from ciou_plugin.hosts.recipes import HOSTS, installed, shipped

ROOT = Path(__file__).resolve().parents[2]
# root ignores permissions unless it gives that power up
OBEY_PERMISSIONS = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []


class Installed:
    """A read-only venv on top of this environment, which stands for the user's own."""

    def __init__(self, folder, requirement):
        self.venv, self.work = folder / "venv", folder / "work"
        self.work.mkdir()
        subprocess.run([sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", self.venv], check=True)
        pip = [self.venv / "bin" / "python", "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, "--ignore-installed", "--no-deps", requirement], check=True)  # over the editable one
        subprocess.run([*pip, "ciou-plugin", "--no-index"], check=True)  # its requirements are met as things stand
        subprocess.run(["chmod", "-R", "a-w", self.venv], check=True)

    def run(self, program, *arguments, status=0):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [*OBEY_PERMISSIONS, self.venv / "bin" / program, *map(str, arguments)]
        done = subprocess.run(command, cwd=self.work, env=variables, capture_output=True, text=True, timeout=1200)
        assert done.returncode == status, done.stderr[-4000:]
        return done

    def check_recipes(self):
        listed = json.loads(self.run("ciou", "recipes", "--json").stdout)["recipes"]
        assert [recipe["name"] for recipe in listed] == list(shipped())
        assert all(Path(recipe["path"]).is_relative_to(self.venv) for recipe in listed)


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT], check=True)
    return Installed(folder, next(folder.glob("*.whl")))


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    return Installed(tmp_path_factory.mktemp("git"), f"git+{ROOT.as_uri()}")


def test_the_wheel_is_read_only_and_adds_only_itself(from_wheel):
    packages = next(from_wheel.venv.glob("lib/python*/site-packages"))
    assert {path.name.partition("-")[0] for path in packages.iterdir()} == {"ciou_plugin"}
    probe = "import ciou_plugin; open(ciou_plugin.__path__[0] + '/probe', 'w')"
    assert "PermissionError" in from_wheel.run("python", "-c", probe, status=1).stderr


@pytest.mark.parametrize("install", ["from_wheel", "from_git"])
def test_the_recipes_are_installed(install, request):
    request.getfixturevalue(install).check_recipes()


@pytest.mark.parametrize(
    ("recipe", "short"),
    [
        pytest.param("mmdet/small_ciou", "train_cfg.max_iters=3", marks=pytest.mark.host("mmdet")),
        pytest.param("detectron2/small_ciou", "SOLVER.MAX_ITER=3", marks=pytest.mark.host("detectron2")),
    ],
)
def test_a_recipe_trains_by_name(from_wheel, recipe, short, tmp_path):
    generate(tmp_path, train=8, val=2)
    done = from_wheel.run("ciou", "train", recipe, "--data", tmp_path, "--json", "--cfg-options", short)
    assert Path(json.loads(done.stdout)["checkpoint"]).is_relative_to(from_wheel.work)


@pytest.mark.slow
@pytest.mark.host("mmdet")
@pytest.mark.parametrize("install", ["from_wheel", "from_git"])
def test_the_demo_runs(install, request):
    package = request.getfixturevalue(install)
    package.run("ciou", "demo", "--seeds", 1, "--work-dir", "demo")
    assert (package.work / "demo" / "report.html").exists()


@pytest.mark.skipif(any(map(installed, HOSTS)), reason="needs an environment with no host, such as core")
def test_with_no_host_all_but_training_works(from_wheel, data):
    program = (
        "import torch, ciou_plugin as c; b = torch.tensor([[0., 0, 10, 10], [1, 0, 11, 10]]);"
        "print(c.ciou_loss(b, b).tolist(), c.cluster_nms(b, torch.tensor([.5, .9])).keep.tolist())"
    )
    assert from_wheel.run("python", "-c", program).stdout == "[0.0, 0.0] [1]\n"
    files = [data.parent / "cases" / "exports" / name for name in ("clean.json", "results.json")]
    assert json.loads(from_wheel.run("ciou", "eval", *files, "--json").stdout)["bbox"]["AP"] == pytest.approx(1)
    errors = json.loads(from_wheel.run("ciou", "simulate", "--points", 20, "--json").stdout)["total_error"]
    assert errors["ciou"] < errors["iou"]
    assert "conda install" in from_wheel.run("ciou", "train", "small_ciou", status=1).stderr
