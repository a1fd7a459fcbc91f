import pytest

from ciou_plugin.data.layout import DataSpec
from ciou_plugin.experiments.compare.plan import Design
from ciou_plugin.experiments.compare.run import train_and_compare
from ciou_plugin.hosts.checkpoints import find_last
from tests.engine import conftest as runs

small = runs.small  # each host's small recipe, on this folder's shapes
SHORT = {"steps": 12, "save_every": 6, "validate_every": 6}


@pytest.fixture(scope="session")
def compared(small, tmp_path_factory):
    """The findings of two short seeds, all trained in one worker."""
    folder = tmp_path_factory.mktemp("compared")
    return train_and_compare([small.job(**SHORT)], DataSpec(small.folder), Design(seeds=2), folder, at_once=1)


@pytest.fixture(scope="session")
def checkpoint(compared):
    return find_last(next(compared.folder.glob("runs/ciou-seed0-*")))
