"""Digests of the user's own code that a config runs, found from its source without running it.

Several rows often import one module, and each uses a class of its own from it. So a module counts statement by
statement: the classes and functions that the config names, whatever acts when the module is imported, and all that
those refer to in turn. Where a reference cannot be followed, the whole module counts. Comments and layout do not.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import importlib.util
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import NamedTuple

from ciou_plugin.errors import UserError

KNOWN_BY_VERSION = {"ciou_plugin", "torch"}
ANY_NAME = {"globals", "vars", "eval", "exec", "sys.modules"}  # with these, code can reach all of its module
IMPORTS_BY_NAME = {"import_module", "__import__"}
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class Target(NamedTuple):
    """What an import refers to: a dotted name, which is absolute or else starts in `folder`."""

    name: str
    folder: Path | None = None


class Module:
    """One source file, as its top-level statements."""

    def __init__(self, path: Path) -> None:
        self.path, self.source = path, path.read_bytes()
        try:
            self.statements = ast.parse(self.source).body if path.suffix == ".py" else []
        except SyntaxError as error:
            raise UserError(f"{path} is not valid Python: fix line {error.lineno} ({error.msg}).") from None
        self.imported: dict[str, list[Target]] = defaultdict(list)  # a star import is under "*"
        self.bound: dict[str, list[ast.stmt]] = defaultdict(list)
        self.registered: dict[str, list[str]] = defaultdict(list)  # a name that a config could use -> definitions
        self.acting: list[ast.stmt] = []
        for statement in self.statements:
            self._file(statement)

    def _file(self, statement: ast.stmt) -> None:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for name, target in self.imports(statement):
                self.imported[name].append(target)
        elif isinstance(statement, Definition):
            self.bound[statement.name].append(statement)
            decorating = [node for decorator in statement.decorator_list for node in ast.walk(decorator)]
            for name in (statement.name, *_strings(decorating)):
                self.registered[name].append(statement.name)
            if any(isinstance(node, ast.keyword) and node.arg == "force" for node in decorating):
                self.acting.append(statement)  # it takes the place of one of the host's
        elif names := _assigned(statement):
            for name in names:
                self.bound[name].append(statement)
        elif not _is_inert(statement):
            self.acting.append(statement)

    def imports(self, statement: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Target]]:
        """Each dotted name that the statement makes usable, and what it stands for."""
        for alias in statement.names:
            if isinstance(statement, ast.Import):
                yield alias.asname or alias.name, Target(alias.name)
            else:
                name = ".".join(part for part in (statement.module, alias.name) if part and part != "*")
                folder = self.path.parents[statement.level - 1] if statement.level else None
                yield alias.asname or alias.name, Target(name, folder)


def _strings(nodes: Iterable[ast.AST]) -> list[str]:
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def _assigned(statement: ast.stmt) -> list[str]:
    """The names that a plain assignment binds. One that changes an object, as a patch does, has none."""
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return []
    stored = [node for node in ast.walk(statement) if isinstance(getattr(node, "ctx", None), ast.Store)]
    if any(isinstance(node, ast.Attribute | ast.Subscript) for node in stored):
        return []
    return [node.id for node in stored if isinstance(node, ast.Name)]


def _is_inert(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        return ast.unparse(statement.test) == "__name__ == '__main__'" and not statement.orelse
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _references(node: ast.AST) -> Iterator[str]:
    """The dotted names in a piece of code, each at its full length."""
    start = node
    while isinstance(start, ast.Attribute):
        start = start.value
    if isinstance(start, ast.Name):
        yield ast.unparse(node)
    else:
        for child in ast.iter_child_nodes(start):
            yield from _references(child)


def is_library(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or path.is_relative_to(
        sysconfig.get_path("stdlib")
    )


def find_package(name: str) -> list[Path]:
    """The file of a top-level module, or the folders of a package."""
    try:
        spec = importlib.util.find_spec(name) if name.isidentifier() and name not in KNOWN_BY_VERSION else None
    except ValueError:  # a module that was made at run time
        return []
    if spec and spec.submodule_search_locations:
        return [Path(folder) for folder in spec.submodule_search_locations]
    return [Path(spec.origin)] if spec and spec.origin and spec.has_location else []


class Sources:
    """Reads each file once, so that all that is asked of it is answered from one state of the code."""

    def __init__(self) -> None:
        self.module = functools.cache(Module)

    def digests(
        self, imports: Iterable[str], imported: Iterable[Path], scripts: Iterable[Path], names: Iterable[str]
    ) -> dict[Path, str]:
        """For a config that imports those modules and files, is the code in `scripts`, and holds the strings `names`.

        An installed library counts only where the config imports it by name.
        """
        imports = list(imports)
        walk = _Walk(self, {name.partition(".")[0] for name in imports})
        for name in imports:
            walk.load(Target(name))
        for file in imported:
            walk.enter(file)
        for file in scripts:
            walk.use_all(walk.enter(file))
        for name in names:
            walk.want(name)
        return walk.finish()


class _Walk:
    def __init__(self, sources: Sources, packages: set[str]) -> None:
        self._sources, self._packages = sources, packages
        self._used: dict[Module, set[ast.stmt]] = {}
        self._waiting: list[tuple[Module, ast.stmt]] = []
        self._followed: set[tuple[Module, str | None]] = set()
        self._wanted: set[str] = set()
        self._targets: dict[Module, set[str]] = defaultdict(set)  # the imports that are used, in words

    def finish(self) -> dict[Path, str]:
        while True:
            for module in list(self._used):
                for name in self._wanted & module.registered.keys():
                    for definition in module.registered[name]:
                        self._use(module, definition)
            if not self._waiting:
                break
            while self._waiting:
                self._read(*self._waiting.pop())
        digests = {}
        for module, used in self._used.items():
            parts = [ast.dump(each) for each in module.statements if each in used] + sorted(self._targets[module])
            if contents := "\n".join(parts).encode() if module.path.suffix == ".py" else module.source:
                digests[module.path] = hashlib.sha256(contents).hexdigest()
        return digests

    def want(self, text: str) -> None:
        """A string that may name a class or function: "MyLoss", "scope.MyLoss" or "package.module.MyLoss"."""
        self._wanted.add(text.rpartition(".")[2])
        if "." in text and all(part.isidentifier() for part in text.split(".")):
            module, rest = self.load(Target(text), only_if_defined=True)
            if module and rest:
                self._use(module, rest)

    def enter(self, path: Path) -> Module:
        """Take in what importing the file does."""
        module = self._sources.module(path)
        if module not in self._used:
            self._used[module] = set()
            self._waiting += [(module, statement) for statement in module.acting]
            for targets in module.imported.values():
                for target in targets:
                    self.load(target)
        return module

    def load(self, target: Target, only_if_defined: bool = False) -> tuple[Module | None, str]:
        """The user's module that holds the target, and the target's name within it."""
        parts = target.name.split(".") if target.name else []
        places = [target.folder] if target.folder else find_package(top := parts.pop(0))
        if not target.folder and top not in self._packages:
            places = [place for place in places if not is_library(place)]
        files = []
        while places:
            files += [
                file for place in places if (file := place / "__init__.py" if place.is_dir() else place).is_file()
            ]
            inner = (place / f"{parts[0]}{ending}" for place in places for ending in ("", *all_suffixes()) if parts)
            if places := [path for path in inner if (path.is_file() if path.suffix else path.is_dir())]:
                parts.pop(0)
        if only_if_defined and not (files and parts and self._defines(files[-1], parts[0])):
            return None, ""
        modules = [self.enter(file) for file in files]
        return modules[-1] if modules else None, ".".join(parts)

    def _defines(self, file: Path, name: str) -> bool:
        module = self._sources.module(file)
        return name in module.bound or (file.stem == "__init__" and name in module.imported)

    def _reach(self, target: Target) -> None:
        module, rest = self.load(target)
        if module and rest:
            self._use(module, rest)
        elif module:
            self.use_all(module)

    def use_all(self, module: Module) -> None:
        if (module, None) not in self._followed:
            self._followed.add((module, None))
            self._waiting += [(module, statement) for statement in module.statements]

    def _use(self, module: Module, reference: str) -> None:
        if (module, reference) in self._followed:
            return
        self._followed.add((module, reference))
        parts = reference.split(".")
        self._waiting += [(module, statement) for statement in module.bound.get(parts[0], ())]
        for length in range(1, len(parts) + 1):
            for target in module.imported.get(name := ".".join(parts[:length]), ()):
                self._targets[module].add(f"{name} = {target.name}")
                self._reach(target._replace(name=".".join([target.name, *parts[length:]])))
        for target in module.imported.get("*", ()):
            if other := self.load(target)[0]:
                self._use(other, reference)

    def _read(self, module: Module, statement: ast.stmt) -> None:
        if statement in self._used[module]:
            return
        self._used[module].add(statement)
        nodes, references = list(ast.walk(statement)), set(_references(statement))
        for reference in references:
            self._use(module, reference)
        by_name = any(reference.rpartition(".")[2] in IMPORTS_BY_NAME for reference in references)
        for text in _strings(nodes):
            self.want(text)
            if by_name:
                self._reach(Target(text.lstrip("."), module.path.parent if text.startswith(".") else None))
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                for _, target in module.imports(node):
                    self._reach(target)
        if references & ANY_NAME:
            self.use_all(module)
