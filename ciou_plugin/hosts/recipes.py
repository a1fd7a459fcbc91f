"""The shipped recipes, by name."""

from __future__ import annotations

import difflib
from pathlib import Path
from typing import NamedTuple

from ciou_plugin.errors import UserError

HOSTS = ("mmdet", "detectron2")
_PACKAGE = Path(__file__).resolve().parent.parent
FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel, or checkout

FORMAT_1_NMS = {"decay": "distance", "merge_threshold": 0.8}  # what configs written by 0.1.0 took from a recipe


class Recipe(NamedTuple):
    host: str
    path: Path

    @property
    def name(self) -> str:
        return f"{self.host}/{self.path.stem}"

    @property
    def summary(self) -> str:
        """The comment on its first line."""
        return self.path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")


def shipped() -> list[Recipe]:
    return [Recipe(host, path) for host in HOSTS for path in sorted((FOLDER / host).glob("[!_.]*.*"))]


def named(name: str) -> list[Recipe]:
    """The recipes called HOST/NAME, or those of either host called NAME."""
    spellings = [
        (recipe, spelling)
        for recipe in shipped()
        for spelling in (recipe.name, recipe.path.stem, recipe.path.name, f"{recipe.host}/{recipe.path.name}")
    ]
    if found := [recipe for recipe, spelling in spellings if spelling == name]:
        return found
    close = difflib.get_close_matches(Path(name).stem, [recipe.path.stem for recipe in shipped()], n=1, cutoff=0.7)
    fix = f"did you mean {close[0]}?" if close else "check the path, or see `ciou recipes`."
    raise UserError(f"The config {name} is neither a file nor a shipped recipe: {fix}")
