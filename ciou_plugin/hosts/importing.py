"""Importing a host, which makes a million lasting objects that the garbage collector would visit again and again."""

import gc
from functools import cache
from importlib import import_module
from types import ModuleType

may_freeze = False  # true in a process that runs nothing but our code


@cache
def import_host(module: str) -> ModuleType:
    if not may_freeze:
        return import_module(module)
    gc.disable()
    try:
        return import_module(module)
    finally:
        gc.freeze()
        gc.enable()
