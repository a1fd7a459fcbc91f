"""How functions are compiled and cached, and the geometry as Numba sees it."""

import hashlib
import math
import operator
import re
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic

from ciou_plugin.jit import cached_njit
from ciou_plugin.ops.backends.binding import bind
from ciou_plugin.ops.backends.cpu import lanes

_SOURCES = sorted(Path(__file__).parents[2].rglob("*.py"))  # all of ops
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]

# Callable from kernels only, which halves the time to compile. They count no references, so they allocate no array.
helper: Any = partial(numba.njit, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)
inlined: Any = partial(helper, forceinline=True)

NUMPY_TYPES = {torch.float32: np.float32, torch.float64: np.float64}


def kernel(function: Any, *variant: object, **names: Any) -> Any:
    """Compile on first use, and keep the result on disk under a name that holds `variant`.

    `names` become globals of the function. Compiled functions must come this way, as in a closure they would
    give the kernel another cache key in every process.
    """
    function = FunctionType(function.__code__, function.__globals__ | names, closure=function.__closure__)
    # This names the cache's files. Numba itself would notice a change in the kernel's own source file only.
    function.__qualname__ += "_" + re.sub(r"\W", "", f"{variant}_{_DIGEST}")
    return cached_njit(function, error_model="numpy", no_cfunc_wrapper=True)


@intrinsic
def pointer(typing: Any, address: Any) -> Any:
    """For `numba.carray`, from a tensor's `data_ptr()`. Going through `numpy()` takes longer than a small kernel."""
    return numba.types.voidptr(address), lambda context, builder, signature, values: builder.inttoptr(
        values[0], context.get_value_type(numba.types.voidptr)
    )


@inlined
def index(number: int) -> int:
    """`number`, now known not to be negative, which spares Numba's test for counting from an array's end."""
    return number & 0xFFFFFFFF


@inlined
def spread_box(numbers: Any, first: int, step: int) -> Any:
    """One box in every lane, from four `numbers` that lie `step` apart."""
    return (
        lanes.spread(numbers[first]),
        lanes.spread(numbers[first + step]),
        lanes.spread(numbers[first + 2 * step]),
        lanes.spread(numbers[first + 3 * step]),
    )


LN2 = math.log(2)
ROUNDER = 1.5 * 2**23  # adding it to a float32 leaves no bits for the fraction


@inlined
def _two_to(x: Any) -> Any:
    """Of float32 lanes up to 126, by Taylor's series around the nearest whole number. Below 2 ** -126 it is 0."""
    x = lanes.maximum(x, -127.0)
    whole = (x + ROUNDER) - ROUNDER
    t = (x - whole) * LN2
    s = t * t
    series = (1.0 + t) + s * ((1 / 2 + t * (1 / 6)) + s * ((1 / 24 + t * (1 / 120)) + s * (1 / 720)))
    return series * lanes.two_to_whole(whole)


@inlined
def _log2(x: Any) -> Any:
    """Of positive float32 lanes, by the series of atanh around the nearest power of two."""
    whole = lanes.binary_exponent(x * math.sqrt(2.0))
    nearest = lanes.two_to_whole(whole)
    t = (x - nearest) / (x + nearest)
    s = t * t
    return whole + t * (2 / LN2) * ((1.0 + s * (1 / 3)) + s * s * (1 / 5 + s * (1 / 7)))


@inlined
def _atan(t: Any) -> Any:
    return lanes.exact_atan(t) if lanes.is_double(t) else geometry.atan_series(t)


@inlined
def _exp(x: Any) -> Any:
    return lanes.exact_exp(x) if lanes.is_double(x) else _two_to(x * (1 / LN2))


@inlined
def _power(x: Any, exponent: float) -> Any:
    """For x of 0 or more. An inverted box's D can be so large that it would overflow `_two_to`."""
    if exponent == 1.0:
        return x
    if exponent == 2.0:
        return x * x
    if exponent == 2.5:  # the recipes' merge_power
        return x * x * lanes.sqrt(x)
    if lanes.is_double(x):
        return lanes.exact_power(x, exponent)
    return lanes.where(x > 0.0, _two_to(lanes.minimum(_log2(x) * exponent, 126.0)), 0.0)


geometry = bind(
    inlined,
    absolute=abs,
    atan=_atan,
    detach=lanes.same,
    div=operator.truediv,
    exp=_exp,
    maximum=lanes.maximum,
    minimum=lanes.minimum,
    power=_power,
    where=lanes.where,
)
