import pytest

from ciou_plugin import compare
from ciou_plugin.hosts.checkpoints import find_last
from tests.engine import conftest as runs

small = runs.small  # each host's small recipe, on this folder's shapes
SHORT = {"steps": 12, "save_every": 6, "validate_every": 6}


@pytest.fixture(scope="session")
def compared(small, tmp_path_factory):
    """The findings of two short seeds, all trained in one worker."""
    folder = tmp_path_factory.mktemp("compared")
    return compare(small.config(**SHORT), small.folder, seeds=2, work_dir=folder, jobs=1)


@pytest.fixture(scope="session")
def checkpoint(compared):
    return find_last(next(compared.folder.glob("runs/ciou-seed0-*")))
