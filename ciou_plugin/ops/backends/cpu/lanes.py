"""A Numba type for eight numbers at once, which LLVM maps to the processor's SIMD registers.

Arithmetic and comparisons work as on tensors, so the geometry runs on it unchanged. A scalar takes the type of the
lanes that it meets, so a float literal does not widen float32. Every operation rounds as IEEE 754 says.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 8


class Lanes(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Lanes({element})")


MASK = Lanes(types.boolean)


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.element).get_value_type(), WIDTH))


def _shuffle(builder: Any, first: Any, second: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(cgutils.int32_t, len(picks))(picks))


def _splat(builder: Any, number: Any) -> Any:
    blank = ir.VectorType(number.type, WIDTH)(None)
    return _shuffle(builder, builder.insert_element(blank, number, cgutils.int32_t(0)), blank, [0] * WIDTH)


@intrinsic
def spread(typing: Any, number: Any) -> Any:
    """One number in every lane, with its own precision."""
    return Lanes(number)(number), lambda context, builder, signature, values: _splat(builder, *values)


def _primitive(emit: Callable[..., Any], function: Any = None, result: Any = None) -> Any:
    """Teach Numba a `function` of lanes, for which `emit(builder, *vectors)` writes the code.

    By default `emit` itself stands for the function in kernels, and the `result` is like the last lanes given.
    """
    function = function or emit

    def last_lanes(*given: Any) -> Any:
        return next((each for each in reversed(given) if isinstance(each, Lanes)), None)

    def result_type(a: Any, b: Any = None, c: Any = None) -> Any:
        return last_lanes(a, b, c) and (result or last_lanes(a, b, c))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        element = last_lanes(*signature.args).element
        vectors = [
            value if isinstance(given, Lanes) else _splat(builder, context.cast(builder, value, given, element))
            for value, given in zip(values, signature.args, strict=True)
        ]
        return emit(builder, *vectors)

    type_callable(function)(lambda context: result_type)
    lower_builtin(function, Lanes, types.VarArg(types.Any))(lower)
    lower_builtin(function, types.Number, Lanes)(lower)
    return function


def _call(builder: Any, name: str, *values: Any) -> Any:
    """A function of LLVM or of the C library, whose result has the type of its arguments."""
    prototype = ir.FunctionType(values[0].type, [each.type for each in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), values)


def _llvm(name: str) -> Callable[..., Any]:
    """Where the processor has no instruction for it, LLVM calls the C library once for each lane."""
    return lambda builder, x, *others: _call(
        builder, f"llvm.{name}.v{WIDTH}{x.type.element.intrinsic_name}", x, *others
    )


def _integers(vector: Any, value: int) -> Any:
    """`value` in integer lanes as wide as those of `vector`."""
    width = 64 if isinstance(vector.type.element, ir.DoubleType) else 32
    return ir.VectorType(ir.IntType(width), WIDTH)(value)


_primitive(ir.IRBuilder.fadd, operator.add)
_primitive(ir.IRBuilder.fsub, operator.sub)
_primitive(ir.IRBuilder.fmul, operator.mul)
_primitive(ir.IRBuilder.fdiv, operator.truediv)
_primitive(ir.IRBuilder.and_, operator.and_)
_primitive(ir.IRBuilder.or_, operator.or_)
_primitive(ir.IRBuilder.fneg, operator.neg)
_primitive(_llvm("fabs"), abs)
_primitive(lambda builder, a, b: builder.fcmp_ordered("<", a, b), operator.lt, MASK)
_primitive(lambda builder, a, b: builder.fcmp_ordered(">", a, b), operator.gt, MASK)
_primitive(lambda builder, a, b: builder.fcmp_ordered(">=", a, b), operator.ge, MASK)
_primitive(lambda builder, a, b: builder.fcmp_unordered("!=", a, b), operator.ne, MASK)

sqrt = _primitive(_llvm("sqrt"))
exact_exp = _primitive(_llvm("exp"))
exact_power = _primitive(_llvm("pow"))
where = _primitive(ir.IRBuilder.select)
maximum = _primitive(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
minimum = _primitive(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
same = _primitive(lambda builder, x: x)
numbered = _primitive(lambda builder, like: like.type(list(range(WIDTH))))
is_double = _primitive(lambda builder, x: cgutils.bool_t(x.type.element == ir.DoubleType()), result=types.boolean)


@_primitive
def exact_atan(builder: Any, x: Any) -> Any:
    """The C library's, once for each lane. LLVM has none before its version 19."""
    symbol = "atan" if isinstance(x.type.element, ir.DoubleType) else "atanf"
    for lane in map(cgutils.int32_t, range(WIDTH)):
        x = builder.insert_element(x, _call(builder, symbol, builder.extract_element(x, lane)), lane)
    return x


@partial(_primitive, result=types.int64)
def bits(builder: Any, mask: Any) -> Any:
    """A mask as a number whose bit k is lane k."""
    return builder.zext(builder.bitcast(mask, ir.IntType(WIDTH)), ir.IntType(64))


@partial(_primitive, result=types.float64)
def total(builder: Any, x: Any) -> Any:
    for step in (4, 2, 1):
        x = builder.fadd(x, _shuffle(builder, x, x, [lane ^ step for lane in range(WIDTH)]))
    return builder.fpext(builder.extract_element(x, cgutils.int32_t(0)), ir.DoubleType())


@_primitive
def binary_exponent(builder: Any, x: Any) -> Any:
    """floor(log2(x)) of positive float32 lanes."""
    field = builder.lshr(builder.bitcast(x, _integers(x, 0).type), _integers(x, 23))
    return builder.sitofp(builder.sub(field, _integers(x, 127)), x.type)


@_primitive
def two_to_whole(builder: Any, n: Any) -> Any:
    """2 ** n of float32 lanes that hold whole numbers up to 127. -127 gives 0."""
    field = builder.add(builder.fptosi(n, _integers(n, 0).type), _integers(n, 127))
    return builder.bitcast(builder.shl(field, _integers(n, 23)), n.type)


def _access(emit: Callable[..., Any], result: Any = lambda lanes: types.none) -> Any:
    """Make `function(array, position[, value])`, for a flat position in a contiguous array.

    `emit(builder, address, available[, value])` writes its code, where the array has `available` bytes from
    `address` on. `result` gives the function's type from the array's type of lanes.
    """

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, values[0])
        start = context.cast(builder, values[1], signature.args[1], types.intp)
        available = builder.mul(builder.sub(array.nitems, start), array.itemsize)
        return emit(builder, builder.gep(array.data, [start]), available, *values[2:])

    type_callable(emit)(lambda context: lambda array, position, value=None: result(Lanes(array.dtype)))
    lower_builtin(emit, types.Array, types.VarArg(types.Any))(lower)
    return emit


def _as_vector(builder: Any, address: Any, count: int = WIDTH) -> Any:
    return builder.bitcast(address, ir.VectorType(address.type.pointee, count).as_pointer())


@partial(_access, result=lambda lanes: lanes)
def load(builder: Any, address: Any, available: Any) -> Any:
    """Eight numbers, all of which the array must hold."""
    return builder.load(_as_vector(builder, address), align=1)


@_access
def store(builder: Any, address: Any, available: Any, lanes: Any) -> None:
    builder.store(lanes, _as_vector(builder, address), align=1)


def _copy(builder: Any, destination: Any, source: Any, available: Any) -> None:
    """A whole vector, or as much as is available at an array's end."""
    fits = builder.icmp_signed(">=", available, cgutils.sizeof(builder, source.type))
    with builder.if_else(fits, likely=True) as (whole, part):
        with whole:
            builder.store(builder.load(source, align=1), destination, align=1)
        with part:
            cgutils.raw_memcpy(builder, destination, source, available, 1)


def _row_loader(columns: int) -> Any:
    def load_rows(builder: Any, address: Any, available: Any) -> Any:
        source = _as_vector(builder, address, columns * WIDTH)
        buffer = cgutils.alloca_once(builder, source.type.pointee, zfill=True)
        _copy(builder, buffer, source, available)
        rows = builder.load(buffer)
        picks = [list(range(column, columns * WIDTH, columns)) for column in range(columns)]
        return cgutils.pack_array(builder, [_shuffle(builder, rows, rows, each) for each in picks])

    return _access(load_rows, lambda lanes: types.UniTuple(lanes, columns))


# Eight rows, as a tuple of columns. Rows past the array's end read as 0.
load_column, load_boxes = _row_loader(1), _row_loader(4)


@_access
def store_rows(builder: Any, address: Any, available: Any, columns: Any) -> None:
    """The reverse of `load_column` and `load_boxes`. Rows past the array's end are left out."""
    parts = cgutils.unpack_tuple(builder, columns)
    while len(parts) > 1:  # interleaving the halves, twice, turns four columns into rows
        half, count = len(parts) // 2, parts[0].type.count
        picks = [lane + side for lane in range(count) for side in (0, count)]
        parts = [_shuffle(builder, a, b, picks) for a, b in zip(parts[:half], parts[half:], strict=True)]
    destination = _as_vector(builder, address, parts[0].type.count)
    _copy(builder, destination, cgutils.alloca_once_value(builder, parts[0]), available)
