"""Which edits of the user's code change a row's digest."""

import importlib

import pytest

from ciou_plugin.experiments.compare.user_code import file_digests, files_of

FILES = {
    "lab/__init__.py": "from .losses import *\nfrom . import transforms\nimport numpy\n",
    "lab/losses.py": """
import spaced.geometry
from helpers import shift
@term
def size_term():  # a remark
    return 2.0
Scaled = MODELS.register_module(name=NAME, module=make(3.0))
_done = patch(4.0)
def forward():
    from late import factor
    importlib.import_module("by_name")
""",
    "lab/transforms.py": "size = 11\n",
    "lab/unused.py": "size = 12\n",
    "spaced/geometry.py": "size = 13\n",
    "helpers.py": "shift = 14\n",
    "late.py": "factor = 15\n",
    "by_name.py": "factor = 16\n",
}


@pytest.mark.parametrize("old", ["2.0", "3.0", "4.0", "11", "12", "13", "14", "15", "16", "a remark"])
def test_any_edit_of_the_code_in_an_imported_file_counts(tmp_path, monkeypatch, old):
    def digests(edit):
        for name, text in FILES.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(edit(text))
        importlib.invalidate_caches()
        return file_digests(files_of("lab"))

    monkeypatch.syspath_prepend(tmp_path)
    before, after = digests(str), digests(lambda text: text.replace(old, "0"))
    assert len(before) == len(FILES) - 1
    assert (before == after) == (old in ("12", "a remark"))


def test_a_config_that_is_code_counts_with_its_neighbours(tmp_path):
    (tmp_path / "config.py").write_text("from .common import model\nimport numpy\nmodel.size = numpy.pi\n")
    (tmp_path / "common.py").write_text("model = lambda: 1\n")
    assert {path.name for path in file_digests([tmp_path / "config.py"])} == {"config.py", "common.py"}
