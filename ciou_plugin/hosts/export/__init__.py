"""ONNX files: the steps around a network for both hosts, their tracing, the check, and running the file.

A trace keeps the example's answer to each `if`, `len` and `min`, so sizes and counts stay tensors in the steps.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from ciou_plugin.errors import UserError

MOST_CANDIDATES = 3839  # in a file with fixed shapes, as TensorRT's TopK takes no more


class Agreement(NamedTuple):
    """What the check of a file against its host found."""

    images: int
    boxes: int  # for each image the longer of the two lists, summed
    alike: int
    score_threshold: float | None


def refusal(reason: str, fix: str = "choose a detector that docs/export.md lists") -> UserError:
    return UserError(f"This model cannot be exported, as {reason}: {fix}.")


def known_base(part: Any, methods: Collection[str], known: Collection[type]) -> type:
    """The class that last defines one of `methods` for `part`. A graph that replaces those must know that class."""
    base = next((each for each in type(part).__mro__ if vars(each).keys() & methods), type(part))
    if base not in known:
        raise refusal(f"{type(part).__name__} predicts by steps of its own, which have no graph")
    return base
