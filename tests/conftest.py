import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

import ciou_plugin  # noqa: F401  (sets OpenCV's variable before any test imports OpenCV)
from ciou_plugin.cli import main
from ciou_plugin.data.shapes import generate

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

HOSTS = [name for name in ("mmdet", "detectron2") if importlib.util.find_spec(name)]
collect_ignore = [name for name in ("mmdet", "detectron2") if name not in HOSTS]


def pytest_runtest_setup(item):
    for mark in item.iter_markers("host"):
        if mark.args[0] not in HOSTS:
            pytest.skip(f"{mark.args[0]} is not installed in this environment")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keeps what the commands remember of images out of the user's cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def data():
    """The folder of real test data. Its sibling `cases` holds small faulty files."""
    if not os.environ.get("CIOU_TEST_DATA"):
        pytest.skip("set CIOU_TEST_DATA to the folder of real test data")
    return Path(os.environ["CIOU_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def ciou():
    """Run the real command in a new process. It must end with `status`, and never with a traceback."""

    def run(*arguments, status=0, **keywords):
        command = [sys.executable, "-m", "ciou_plugin", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=900, **keywords)
        assert done.returncode == status, done.stderr[-4000:]
        assert "Traceback" not in done.stderr, done.stderr[-4000:]
        return done

    return run


@pytest.fixture
def command(capfd):
    """Run `ciou` in this process, which saves importing a host. Returns what it printed, or its error sentence."""

    def run(*arguments, refused=False):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        assert bool(stop.value.code) == refused, stop.value.code
        return stop.value.code or capfd.readouterr().out

    return run


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    generate(folder, train=24, val=12)
    return folder
