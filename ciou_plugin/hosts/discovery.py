"""From what the user typed to a loaded config of the right host."""

import ast
import gc
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

from ciou_plugin.errors import UserError
from ciou_plugin.hosts.config import Config, Imports, Options, PathLike
from ciou_plugin.hosts.recipes import HOSTS, installed, recipe
from ciou_plugin.ops.registry import import_code

may_freeze = False  # true in a process that runs nothing but our code
_HOW_TO_INSTALL = {
    "mmdet": "MMDetection, which is not installed: get it with `conda install -c conda-forge mmdet=3.3 mmcv=2.1`",
    "detectron2": "Detectron2, which is not installed: get it with `conda install -c conda-forge detectron2`",
}


def load_config(config: PathLike | Config, options: Options | None = None, imports: Imports = None) -> Config:
    """Read a config of either host.

    Args:
        config: A file, a recipe such as "yolox_nano_ciou", or a zoo name that starts with mmdet:: or detectron2::.
        options: Other values for its settings, by their dotted keys. A key that nothing reads is refused.
        imports: Python files or modules of yours to import first, which register losses or other parts.

    >>> config = load_config("yolox_nano_ciou", options={"model.test_cfg.score_thr": 0.05})
    """
    named = [imports] if isinstance(imports, str | os.PathLike) else imports or ()
    sources = [import_code(str(each)) for each in named]
    if sources or not isinstance(config, Config):
        start = config if isinstance(config, Config) else resolve(str(config))
        config = start.copy() if isinstance(start, Config) else _read(start)
        config.imports = tuple(dict.fromkeys([*config.imports, *sources]))
        config._origin = load_config, (start, None, sources)  # another process, too, imports the user's code first
    return config.with_options(options or {})


def _read(source: str) -> Config:
    if not installed(host := host_name(source)):
        raise UserError(
            f"{Path(source).name} needs {_HOW_TO_INSTALL[host]}, "
            "or put `python tools/run.py` before this command in a checkout of ciou-plugin."
        )
    with without_host_warnings():
        return _import_host(f"ciou_plugin.{host}.config.loading").read_config(source)


@cache
def _import_host(module: str) -> ModuleType:
    """A host has a million lasting objects, which the garbage collector would visit again and again."""
    if not may_freeze:
        return import_module(module)
    gc.disable()
    try:
        return import_module(module)
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def without_host_warnings() -> Iterator[None]:
    """Hide the warnings about the hosts' own code, on which a user can do nothing."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "pkg_resources is deprecated|torch.meshgrid: in an|This DataLoader will")
        warnings.filterwarnings("ignore", category=FutureWarning, module=r"mm\w+\.|detectron2\.|fairscale\.|timm\.")
        yield


def resolve(config: str) -> str:
    """An absolute path, or a model-zoo name."""
    if config.partition("::")[0] in HOSTS and "::" in config:
        return config
    path = Path(config).expanduser()
    if not path.is_file():
        return recipe(config)
    if path.suffix not in (".py", ".yaml", ".yml"):
        raise UserError(f"{config} is not a config: give a .py or .yaml file, in lower case, before any checkpoint.")
    return str(path.absolute())


def host_name(source: str) -> str:
    """Which host a resolved config is for."""
    path = Path(source)
    if not path.is_file():
        return source.partition("::")[0]
    return "detectron2" if path.suffix != ".py" or _is_lazy_config(path) else "mmdet"


def _is_lazy_config(path: Path) -> bool:
    """Detectron2's Python configs define `lr_multiplier`, or import it in ways that MMDetection's keep to a `with`."""
    try:
        module = ast.parse(path.read_bytes())
        names = compile(module, path, "exec").co_names
    except SyntaxError as error:
        raise UserError(f"{path} is not valid Python: fix line {error.lineno} ({error.msg}).") from None
    imports = [ast.unparse(node) for node in module.body if isinstance(node, ast.Import | ast.ImportFrom)]
    is_detectron2s = (line.startswith("from .") or line.endswith("*") or "detectron2" in line for line in imports)
    return any(is_detectron2s) or {"lr_multiplier", "dataloader"} <= set(names)
