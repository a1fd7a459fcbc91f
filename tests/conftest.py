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
from ciou_plugin.ops import registry

# On a busy machine, torch's threads wait for each other, and take several times as long as one thread would.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

HOSTS = ("mmdet", "detectron2")
collect_ignore = ABSENT_HOSTS = [name for name in HOSTS if not importlib.util.find_spec(name)]
NO_DATA = "set CIOU_TEST_DATA to the folder of real test data"


def pytest_itemcollected(item):
    """Marks the tests in an adapter's folder, so that `-m host` selects every test that needs a host."""
    for name in HOSTS:
        if item.path.is_relative_to(Path(__file__).with_name(name)):
            item.add_marker(pytest.mark.host(name))


def pytest_runtest_setup(item):
    for mark in item.iter_markers("host"):
        if mark.args[0] in ABSENT_HOSTS:
            pytest.skip(f"{mark.args[0]} is not installed in this environment")


def pytest_terminal_summary(terminalreporter, config):
    """Counts the tests that lacked the real data. .ci/run collects their names from all of its runs."""
    skipped = [each.nodeid for each in terminalreporter.getreports("skipped") if NO_DATA in str(each.longrepr)]
    if skipped:
        terminalreporter.write_line(f"Tests skipped for lack of data: {len(skipped)}. To run them, {NO_DATA}.")
    if (listing := os.environ.get("CIOU_SKIPPED_LIST")) and not hasattr(config, "workerinput"):
        with Path(listing).open("a", encoding="utf-8") as file:
            file.writelines(f"{name}\n" for name in skipped)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keeps what the commands remember of images out of the user's cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def own_losses(monkeypatch):
    """Forgets the losses that a test registers, and the folders that it imports them from."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    registry.REGISTERED.clear()


@pytest.fixture(scope="session")
def data():
    """The folder of real test data. Its sibling `cases` holds small faulty files."""
    if not os.environ.get("CIOU_TEST_DATA"):
        pytest.skip(NO_DATA)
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
