"""The shipped recipes, by name."""

import importlib.util
from pathlib import Path

from ciou_plugin.errors import UserError, did_you_mean

HOSTS = ("mmdet", "detectron2")
_PACKAGE = Path(__file__).resolve().parent.parent
FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel, or checkout
PREFIX = "ciou::"  # before a recipe's name, where a config of Detectron2 builds on it


def shipped() -> dict[str, Path]:
    """Each recipe's file, by its name HOST/NAME."""
    return {f"{host}/{path.stem}": path for host in HOSTS for path in sorted((FOLDER / host).glob("[!_.]*.*"))}


def installed(host: str) -> bool:
    spec = importlib.util.find_spec(host)
    return spec is not None and spec.origin is not None  # a mere folder of that name has no origin


def name_of(path: Path) -> str | None:
    return next((name for name, file in shipped().items() if file == path.resolve()), None)


def recipe(name: str) -> str:
    """The path of the recipe HOST/NAME. A NAME that both hosts have is MMDetection's, if that is installed.

    A config of MMDetection builds on a recipe with `_base_ = __import__("ciou_plugin").recipe("small_ciou")`.
    """
    host, _, file = name.rpartition("/")
    paths = shipped().values()
    found = [path for path in paths if host in ("", path.parent.name) and file in (path.stem, path.name)]
    if found:
        return str(min(found, key=lambda path: not installed(path.parent.name)))
    fix = did_you_mean(Path(name).stem, [path.stem for path in paths], "check the path, or see `ciou recipes`.")
    raise UserError(f"The config {name} is neither a file nor a shipped recipe: {fix}")
