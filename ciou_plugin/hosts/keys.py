"""A config's settings under the dotted keys that options name, for either host."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any


def value_at(node: Any, key: str, default: Any = None) -> Any:
    """The value under a dotted key in nested mappings and lists. `default` stands for a missing one, and for None."""
    try:
        for name in key.split("."):
            node = node[int(name) if isinstance(node, list | tuple) else name]
    except (LookupError, TypeError, ValueError):
        return default
    return default if node is None else node


def sections(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each mapping in nested mappings and lists, parents first, with its dotted key. `key` is that of `node`."""
    if isinstance(node, Mapping):
        yield key, node
    if isinstance(node, Mapping | list | tuple):
        for name, item in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from sections(item, f"{key}.{name}")


def flatten(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each plain value with its dotted key. A list that holds no mapping is one value."""
    if any(sections(node)) and node:
        for name, item in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from flatten(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, node


def is_under(key: str, section: str) -> bool:
    """Whether `key` is that section's own key, or the key of anything in it."""
    return f"{key}.".startswith(f"{section}.")


def differences(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """From two sets of values by their dotted keys, a line for each section that differs."""
    changed = defaultdict(list)
    for key, value in {**dict.fromkeys(before, "unset"), **after}.items():
        if value != before.get(key):
            section, _, name = key.rpartition(".")
            changed[section].append(f"{name}={value} (was {before[key]})" if key in before else f"{name}={value}")
    return [f"{section}: {', '.join(items)}" for section, items in changed.items()]


def defaults_of(component: Any) -> dict[str, Any]:
    """The keys that a config may give a function or a class, also for its bases, each with its default or None."""
    constructors = [base.__init__ for base in getattr(component, "__mro__", ()) if "__init__" in vars(base)]
    defaults: dict[str, Any] = {}
    for function in constructors or [component]:
        parameters = inspect.signature(function).parameters.values()
        defaults = {each.name: None if each.default is each.empty else each.default for each in parameters} | defaults
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            break  # it passes nothing on to its base class
    return defaults
