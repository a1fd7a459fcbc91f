"""The user's own files that a config imports, found from their source without running it. Each counts whole."""

import ast
import hashlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

from ciou_plugin.errors import as_user_error

KNOWN_BY_VERSION = {"ciou_plugin", "torch"}


def is_library(path: Path) -> bool:
    is_installed = "site-packages" in path.parts or "dist-packages" in path.parts
    return is_installed or path.is_relative_to(sysconfig.get_path("stdlib"))


def files_of(name: str, folders: list[str] | None = None) -> Iterator[Path]:
    """Those that importing a dotted name runs. It is absolute, or else starts in `folders`."""
    for part in name.split("."):
        if not folders and (part in KNOWN_BY_VERSION or not getattr(sys.modules.get(part), "__spec__", part)):
            return  # a module with no spec was made at run time
        spec = PathFinder.find_spec(part, folders) if folders else importlib.util.find_spec(part)
        if spec and spec.origin and spec.has_location:
            yield Path(spec.origin).resolve()
        if not (spec and (folders := list(spec.submodule_search_locations or ()))):
            return


def own_files(names: Iterable[str]) -> list[Path]:
    """The same for several names, without the files of installed libraries."""
    return [path for name in names for path in files_of(name) if not is_library(path)]


@cache
def _read(path: Path, source: bytes) -> tuple[bytes, list[str]]:
    """A file's code without comments and layout, and the names that it imports, with dots before relative ones."""
    with as_user_error(f"{path} is not valid Python", "fix that line"):
        module, names = ast.parse(source, path.name), []
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += ["." * node.level + f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            names += [str(each.value) for each in node.args[:1] if isinstance(each, ast.Constant)]
    return ast.dump(module).encode(), names


def file_digests(files: Iterable[Path]) -> dict[Path, str]:
    """Of these files and all that they import. An installed library counts only if it is among them."""
    digests, waiting = {}, list(files)
    packages = {path.parent for path in waiting if path.stem == "__init__"}
    while waiting:
        if (path := waiting.pop()) not in digests:
            code, names = _read(path, path.read_bytes()) if path.suffix == ".py" else (path.read_bytes(), [])
            digests[path] = hashlib.sha256(code).hexdigest()
            for name in names:
                level = len(name) - len(name.lstrip("."))
                found = files_of(name[level:], [str(path.parents[level - 1])] if level else None)
                waiting += [each for each in found if not is_library(each) or packages & set(each.parents)]
    return digests
