"""Which edits of the user's code change a row's digest."""

import importlib

import pytest

from ciou_plugin.experiments.compare.user_code import Sources

FILES = {
    "lab/__init__.py": "from .losses import *\nfrom . import transforms\n",
    "lab/losses.py": """
import lab.geometry
from helpers import shift as moved
SCALE = 2.0
@MODELS.register_module()
class First:
    def forward(self):  # a remark
        return SCALE * lab.geometry.area(1)
@MODELS.register_module(name="Alias")
class Second:
    def forward(self):
        from late import factor
        return moved(factor) + MODELS.build(dict(type="Third"))
if __name__ == "__main__":
    print("trial")
""",
    "lab/geometry.py": "def area(x):\n    return x * 11\ndef unused():\n    return 12\n",
    "lab/transforms.py": "class Third:\n    size = 13\n"
    "@MODELS.register_module(force=True)\nclass Resize:\n    size = 14\n",
    "helpers.py": "import json\njson.patched = 15\ndef shift(x):\n    return x + 16\n",
    "late.py": "factor = 17\n",
}
ROWS = {"stock": "GIoULoss", "first": "First", "second": "Alias", "dotted": "lab.losses.First"}


@pytest.mark.parametrize(
    ("old", "new", "touched"),
    [
        ("2.0", "3.0", {"first", "dotted"}),
        ("11", "0", {"first", "dotted"}),
        ("16", "0", {"second"}),
        ("17", "0", {"second"}),
        ("13", "0", {"second"}),
        ("import shift as", "import other as", {"second"}),
        ("14", "0", set(ROWS)),
        ("15", "0", set(ROWS)),
        ("12", "0", set()),
        ("a remark", "another\n", set()),
        ("trial", "test", set()),
    ],
)
def test_an_edit_touches_the_rows_that_run_that_code(tmp_path, monkeypatch, old, new, touched):
    def digests(edit):
        for name, text in FILES.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(edit(text))
        importlib.invalidate_caches()
        return {row: Sources().digests(["lab"], [], [], [name, "train.json"]) for row, name in ROWS.items()}

    monkeypatch.syspath_prepend(tmp_path)
    before, after = digests(str), digests(lambda text: text.replace(old, new))
    assert {row for row in ROWS if before[row] != after[row]} == touched


def test_a_config_that_is_code_counts_with_its_neighbours(tmp_path):
    (tmp_path / "config.py").write_text("from .common import model\nimport numpy\nmodel.size = numpy.pi\n")
    found = []
    for size in (1, 2):
        (tmp_path / "common.py").write_text(f"model = lambda: {size}\n")
        found.append(Sources().digests([], [], [tmp_path / "config.py"], []))
    assert {path.name for path in found[0]} == {"config.py", "common.py"}
    assert found[0] != found[1]
