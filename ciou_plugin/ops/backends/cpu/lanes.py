"""A Numba type for eight numbers at once, which LLVM maps to the processor's SIMD registers.

Arithmetic and comparisons work as on tensors, so the geometry runs on it unchanged. A scalar takes the type of the
lanes that it meets, so a float literal does not widen float32. Every operation rounds as IEEE 754 says.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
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
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(ir.IntType(32), len(picks)), picks))


def _spread(context: Any, builder: Any, value: Any, given: Any, lanes: Lanes) -> Any:
    if isinstance(given, Lanes):
        return value
    blank = ir.Constant(context.get_value_type(lanes), None)
    first = builder.insert_element(blank, context.cast(builder, value, given, lanes.element), ir.IntType(32)(0))
    return _shuffle(builder, first, blank, [0] * WIDTH)


def _operation(function: Any, arity: int, emit: Callable[..., Any], result: Any = None) -> Any:
    """Teach Numba `function` on lanes. `emit(builder, *vectors)` gives its `result`, by default lanes like the last."""

    def last_lanes(given: Any) -> Lanes | None:
        return next((each for each in reversed(given) if isinstance(each, Lanes)), None)

    def result_type(*given: Any) -> Any:
        return last_lanes(given) and (result or last_lanes(given))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes: Any = last_lanes(signature.args)
        return emit(
            builder, *(_spread(context, builder, *each, lanes) for each in zip(values, signature.args, strict=True))
        )

    typers = [lambda a: result_type(a), lambda a, b: result_type(a, b), lambda a, b, c: result_type(a, b, c)]
    type_callable(function)(lambda context: typers[arity - 1])
    if arity == 2:
        for pair in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
            lower_builtin(function, *pair)(lower)
    else:
        lower_builtin(function, Lanes, *[types.Any] * (arity - 1))(lower)
    return function


def _primitive(arity: int, result: Any = None) -> Callable[[Any], Any]:
    """Make a function that exists in kernels only, from the code that emits it."""
    return lambda emit: _operation(emit, arity, emit, result)


def _each_lane(name: str) -> Callable[..., Any]:
    """Call the C library once for each lane."""

    def emit(builder: Any, *vectors: Any) -> Any:
        result, element = vectors[0], vectors[0].type.element
        symbol = name if isinstance(element, ir.DoubleType) else f"{name}f"
        function = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(element, [element] * len(vectors)), symbol
        )
        for lane in map(ir.IntType(32), range(WIDTH)):
            value = builder.call(function, [builder.extract_element(each, lane) for each in vectors])
            result = builder.insert_element(result, value, lane)
        return result

    return emit


def _integers(vector: Any, value: int) -> Any:
    """`value` in integer lanes as wide as those of `vector`."""
    width = 64 if isinstance(vector.type.element, ir.DoubleType) else 32
    return ir.Constant(ir.VectorType(ir.IntType(width), WIDTH), [value] * WIDTH)


def _magnitude(builder: Any, x: Any) -> Any:
    ones = _integers(x, -1)
    return builder.bitcast(builder.and_(builder.bitcast(x, ones.type), builder.lshr(ones, _integers(x, 1))), x.type)


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


_operation(operator.add, 2, ir.IRBuilder.fadd)
_operation(operator.sub, 2, ir.IRBuilder.fsub)
_operation(operator.mul, 2, ir.IRBuilder.fmul)
_operation(operator.truediv, 2, ir.IRBuilder.fdiv)
_operation(operator.and_, 2, ir.IRBuilder.and_)
_operation(operator.or_, 2, ir.IRBuilder.or_)
_operation(operator.neg, 1, ir.IRBuilder.fneg)
_operation(abs, 1, _magnitude)
_operation(operator.lt, 2, _comparison("<"), MASK)
_operation(operator.gt, 2, _comparison(">"), MASK)
_operation(operator.ge, 2, _comparison(">="), MASK)
_operation(operator.ne, 2, lambda builder, a, b: builder.fcmp_unordered("!=", a, b), MASK)

exact_atan = _primitive(1)(_each_lane("atan"))
exact_exp = _primitive(1)(_each_lane("exp"))
exact_power = _primitive(2)(_each_lane("pow"))
where = _primitive(3)(lambda builder, mask, a, b: builder.select(mask, a, b))
maximum = _primitive(2)(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
minimum = _primitive(2)(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
same = _primitive(1)(lambda builder, x: x)
spread = _primitive(2)(lambda builder, scalar, like: scalar)
numbered = _primitive(1)(lambda builder, like: like.type([float(lane) for lane in range(WIDTH)]))
is_double = _primitive(1, types.boolean)(lambda builder, x: ir.IntType(1)(isinstance(x.type.element, ir.DoubleType)))


@_primitive(1, types.int64)
def bits(builder: Any, mask: Any) -> Any:
    """A mask as a number whose bit k is lane k."""
    return builder.zext(builder.bitcast(mask, ir.IntType(WIDTH)), ir.IntType(64))


@_primitive(1, types.float64)
def total(builder: Any, x: Any) -> Any:
    for step in (4, 2, 1):
        x = builder.fadd(x, _shuffle(builder, x, x, [lane ^ step for lane in range(WIDTH)]))
    return builder.fpext(builder.extract_element(x, ir.IntType(32)(0)), ir.DoubleType())


@_primitive(1)
def sqrt(builder: Any, x: Any) -> Any:
    name = f"llvm.sqrt.v{WIDTH}{x.type.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(x.type, [x.type]), name), [x])


@_primitive(1)
def binary_exponent(builder: Any, x: Any) -> Any:
    """floor(log2(x)) of positive float32 lanes."""
    field = builder.lshr(builder.bitcast(x, _integers(x, 0).type), _integers(x, 23))
    return builder.sitofp(builder.sub(field, _integers(x, 127)), x.type)


@_primitive(1)
def two_to_whole(builder: Any, n: Any) -> Any:
    """2 ** n of float32 lanes that hold whole numbers up to 127. -127 gives 0."""
    field = builder.add(builder.fptosi(n, _integers(n, 0).type), _integers(n, 127))
    return builder.bitcast(builder.shl(field, _integers(n, 23)), n.type)


def _address(context: Any, builder: Any, signature: Any, values: Any, count: int) -> tuple[Any, Any]:
    """Of `count` numbers in an array from a flat position on, and how many bytes of them the array has."""
    array = context.make_array(signature.args[0])(context, builder, values[0])
    start = context.cast(builder, values[1], signature.args[1], types.intp)
    vector = ir.VectorType(context.get_value_type(signature.args[0].dtype), count)
    available = builder.mul(builder.sub(array.nitems, start), array.itemsize)
    return builder.bitcast(builder.gep(array.data, [start]), vector.as_pointer()), available


@intrinsic
def zeros(typing: Any, array: Any) -> Any:
    """Lanes of the array's dtype."""
    lanes = Lanes(array.dtype)
    return lanes(array), lambda context, builder, signature, values: context.get_value_type(lanes)(None)


@intrinsic
def load(typing: Any, array: Any, start: Any) -> Any:
    """Eight numbers from a flat position in a contiguous array, which must hold them all."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values, WIDTH)[0], align=1)

    return Lanes(array.dtype)(array, start), emit


@intrinsic
def store(typing: Any, array: Any, start: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values, WIDTH)[0], align=1)

    return types.none(array, start, lanes), emit


@intrinsic
def prefetch(typing: Any, array: Any, position: Any) -> Any:
    """Ask for a flat position's cache line, to be read soon."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, values, 1)[0], cgutils.voidptr_t)
        prototype = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], prototype)
        builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])  # to read, into every cache, data

    return types.none(array, position), emit


def _copy(context: Any, builder: Any, destination: Any, source: Any, available: Any) -> None:
    """A whole vector, or as much as is available at an array's end."""
    size = available.type(context.get_abi_sizeof(source.type.pointee))
    with builder.if_else(builder.icmp_signed(">=", available, size), likely=True) as (whole, part):
        with whole:
            builder.store(builder.load(source, align=1), destination, align=1)
        with part:
            cgutils.raw_memcpy(builder, destination, source, available, 1)


def _row_loader(columns: int) -> Any:
    @intrinsic
    def load_rows(typing: Any, array: Any, start: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            address, available = _address(context, builder, signature, values, columns * WIDTH)
            buffer = cgutils.alloca_once(builder, address.type.pointee, zfill=True)
            _copy(context, builder, buffer, address, available)
            rows = builder.load(buffer)
            picks = [list(range(column, columns * WIDTH, columns)) for column in range(columns)]
            return context.make_tuple(builder, signature.return_type, [_shuffle(builder, rows, rows, p) for p in picks])

        return types.UniTuple(Lanes(array.dtype), columns)(array, start), emit

    return load_rows


# Eight rows from a flat position on, as a tuple of columns. Rows past the array's end read as 0.
load_column, load_boxes = _row_loader(1), _row_loader(4)


@intrinsic
def store_rows(typing: Any, array: Any, start: Any, columns: Any) -> Any:
    """The reverse of `load_column` and `load_boxes`. Rows past the array's end are left out."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        parts = cgutils.unpack_tuple(builder, values[2])
        while len(parts) > 1:  # interleaving the halves, twice, turns four columns into rows
            half, count = len(parts) // 2, parts[0].type.count
            picks = [lane + side for lane in range(count) for side in (0, count)]
            parts = [_shuffle(builder, a, b, picks) for a, b in zip(parts[:half], parts[half:], strict=True)]
        address, available = _address(context, builder, signature, values, parts[0].type.count)
        _copy(context, builder, address, cgutils.alloca_once_value(builder, parts[0]), available)

    return types.none(array, start, columns), emit
