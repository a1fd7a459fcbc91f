import pytest

from ciou_plugin.cli import main
from ciou_plugin.coco.layout import DataSpec
from ciou_plugin.coco.shapes import generate
from ciou_plugin.experiments.compare.plan import Design
from ciou_plugin.experiments.compare.run import train_and_compare
from ciou_plugin.runs.checkpoints import find_last
from tests.runs import conftest as runs

small = runs.small  # each host's small recipe, on this folder's shapes
SHORT = {"steps": 12, "save_every": 6, "validate_every": 6}


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    generate(folder, train=24, val=12)
    return folder


@pytest.fixture(scope="session")
def compared(small, tmp_path_factory):
    """The findings of two short seeds, all trained in one worker."""
    folder = tmp_path_factory.mktemp("compared")
    return train_and_compare(small.job(**SHORT), DataSpec(small.folder), Design(seeds=2), folder, at_once=1)


@pytest.fixture(scope="session")
def checkpoint(compared):
    return find_last(next(compared.folder.glob("runs/ciou-seed0-*")))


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
