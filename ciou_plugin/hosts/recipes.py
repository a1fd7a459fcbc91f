"""The shipped recipes, by name."""

import importlib.util
from pathlib import Path
from typing import NamedTuple

from ciou_plugin.errors import UserError, did_you_mean

HOSTS = ("mmdet", "detectron2")
_PACKAGE = Path(__file__).resolve().parent.parent
FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel, or checkout
PREFIX = "ciou::"  # before a recipe's name, where a config of Detectron2 builds on it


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


def installed(host: str) -> bool:
    spec = importlib.util.find_spec(host)
    return spec is not None and spec.origin is not None  # a mere folder of that name has no origin


def name_of(path: Path) -> str | None:
    return next((recipe.name for recipe in shipped() if recipe.path == path.resolve()), None)


def recipe(name: str) -> str:
    """The path of the recipe HOST/NAME. A NAME that both hosts have is MMDetection's, if that is installed.

    A config of MMDetection builds on a recipe with `_base_ = __import__("ciou_plugin").recipe("small_ciou")`.
    """
    host, _, file = name.rpartition("/")
    found = [each for each in shipped() if host in ("", each.host) and file in (each.path.stem, each.path.name)]
    if found:
        return str(min(found, key=lambda recipe: not installed(recipe.host)).path)
    fix = did_you_mean(
        Path(name).stem, [each.path.stem for each in shipped()], "check the path, or see `ciou recipes`."
    )
    raise UserError(f"The config {name} is neither a file nor a shipped recipe: {fix}")
