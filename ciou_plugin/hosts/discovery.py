"""From what the user typed to a config, and from a config to its host."""

from __future__ import annotations

import ast
import functools
import gc
import importlib
import importlib.util
import warnings
from pathlib import Path
from typing import cast

from ciou_plugin.errors import UserError
from ciou_plugin.hosts import recipes
from ciou_plugin.hosts.protocol import Host

_HOW_TO_INSTALL = {
    "mmdet": "MMDetection, which is not installed: get it with `conda install -c conda-forge mmdet=3.3 mmcv=2.1`",
    "detectron2": "Detectron2, which is not installed: get it with `conda install -c conda-forge detectron2`",
}
# Warnings about the hosts' own code, on which a user can do nothing.
_HOST_NOISE = "pkg_resources is deprecated|torch.meshgrid: in an upcoming|This DataLoader will create"


def installed(host: str) -> bool:
    spec = importlib.util.find_spec(host)
    return spec is not None and spec.origin is not None  # a mere folder of that name has no origin


def resolve(config: str) -> str:
    """An absolute path, or a model-zoo name. A recipe that both hosts have is MMDetection's, if that is installed."""
    if config.partition("::")[0] in recipes.HOSTS and "::" in config:
        return config
    path = Path(config).expanduser()
    if not path.is_file():
        return str(min(recipes.named(config), key=lambda recipe: not installed(recipe.host)).path)
    if path.suffix not in (".py", ".yaml", ".yml"):
        raise UserError(f"{config} is not a config: give a .py or .yaml file, before any checkpoint.")
    return str(path.absolute())


def host_name(config: str) -> str:
    """Which host a resolved config is for."""
    if not Path(config).is_file():
        return config.partition("::")[0]
    return "detectron2" if Path(config).suffix != ".py" or _is_lazy_config(Path(config)) else "mmdet"


def _is_lazy_config(path: Path) -> bool:
    """Detectron2's Python configs import it, or their neighbours. MMDetection's do the latter only in a `with`."""
    try:
        statements = ast.parse(path.read_bytes()).body
    except SyntaxError as error:
        raise UserError(f"{path} is not valid Python: fix line {error.lineno} ({error.msg}).") from None
    return any(
        getattr(node, "level", 0) > 0 or "detectron2" in ast.unparse(node)
        for node in statements
        if isinstance(node, ast.Import | ast.ImportFrom)
    )


def open_host(config: str) -> Host:
    name = host_name(config)
    if not installed(name):
        raise UserError(
            f"{Path(config).name} needs {_HOW_TO_INSTALL[name]}, "
            "or put `python tools/run.py` before this command in a checkout of ciou-plugin."
        )
    return _import_host(name)


@functools.cache
def _import_host(name: str) -> Host:
    warnings.filterwarnings("ignore", _HOST_NOISE)
    gc.disable()  # a host's import makes a million lasting objects, which each collection would visit again
    try:
        return cast(Host, importlib.import_module(f"ciou_plugin.{name}.host"))
    finally:
        gc.freeze()
        gc.enable()
