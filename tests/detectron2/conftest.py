import pytest

from ciou_plugin.data import shapes


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A few generated images with masks."""
    folder = tmp_path_factory.mktemp("scenes")
    shapes.generate(folder, train=6, val=3, size=64)
    return folder
