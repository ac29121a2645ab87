"""A number for numba that is WIDTH scenarios or channels wide, so that a kernel reads like its scalar formula.

Arithmetic acts lane by lane, and spreads a scalar over all lanes. Comparisons give masks, for `&`, `|`, `^`, `~`
and `where`. An array [..., WIDTH] is seen as [...] lanes through `as_lanes`.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numba.np.arrayobj import populate_array
from numpy import ndarray as Array

WIDTH = 16
type Lanes = Any  # in annotations: a number per lane
type Mask = Any  # a truth value per lane

_CACHE_LINE = 64
_ELEMENTS = {types.float64: ir.DoubleType(), types.float32: ir.FloatType(), types.boolean: ir.IntType(1)}
_BITS = ir.IntType(WIDTH)


class _LanesType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: _LanesType) -> None:
        super().__init__(manager, lanes, ir.VectorType(_ELEMENTS[lanes.dtype], WIDTH))


_MASK = _LanesType(types.boolean)
_DOUBLE = _LanesType(types.float64)


def aligned(shape: tuple[int, ...], dtype: Any = np.float64) -> Array:
    """Zeros [*shape, WIDTH] that start on a cache line."""
    size = int(np.prod(shape)) * WIDTH * np.dtype(dtype).itemsize
    raw = np.zeros(size + _CACHE_LINE, np.uint8)
    first = -raw.ctypes.data % _CACHE_LINE
    return raw[first : first + size].view(dtype).reshape(*shape, WIDTH)


def _converted(context: Any, builder: Any, value: Any, given: Any, wanted: _LanesType) -> Any:
    vector = context.get_value_type(wanted)
    if given == wanted:
        return value
    if isinstance(given, _LanesType):
        return (builder.fpext if wanted == _DOUBLE else builder.fptrunc)(value, vector)
    scalar = context.cast(builder, value, given, wanted.dtype)
    first = builder.insert_element(vector(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))


def _common(*given: Any) -> _LanesType | None:
    """The most precise lanes among these types."""
    lanes = [one for one in given if isinstance(one, _LanesType)]
    return max(lanes, key=lambda one: getattr(one.dtype, "bitwidth", 0), default=None)


def _define_binary(function: Any, emit: Callable[..., Any], result: _LanesType | None = None) -> None:
    def typer(left: Any, right: Any) -> Any:
        common = _common(left, right)
        return common and (result or common)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        common = _common(*signature.args)
        assert common is not None
        pairs = zip(arguments, signature.args, strict=True)
        return emit(builder, *(_converted(context, builder, value, given, common) for value, given in pairs))

    type_callable(function)(lambda context: typer)
    for operands in ((_LanesType, _LanesType), (_LanesType, types.Number), (types.Number, _LanesType)):
        lower_builtin(function, *operands)(lower)


def _define_unary(function: Any, emit: Callable[..., Any]) -> None:
    type_callable(function)(lambda context: lambda value: _common(value))
    lower_builtin(function, _LanesType)(lambda context, builder, signature, arguments: emit(builder, *arguments))


def _arithmetic(instruction: str) -> Callable[..., Any]:
    return lambda builder, left, right: getattr(builder, instruction)(left, right, flags=["contract"])


def _comparison(sign: str) -> Callable[..., Any]:
    return lambda builder, left, right: builder.fcmp_ordered(sign, left, right)


def _choice(sign: str) -> Callable[..., Any]:
    """The right value if it compares so with the left one, and else, or if it is NaN, the left."""
    return lambda builder, left, right: builder.select(builder.fcmp_ordered(sign, right, left), right, left)


def _llvm_function(name: str) -> Callable[..., Any]:
    def emit(builder: Any, value: Any) -> Any:
        full_name = f"llvm.{name}.v{WIDTH}{value.type.element.intrinsic_name}"
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(value.type, [value.type]), full_name)
        return builder.call(function, [value])

    return emit


def larger(left: Lanes, right: Lanes) -> Lanes:
    """Passes over NaN on the right. For kernels only."""


def smaller(left: Lanes, right: Lanes) -> Lanes:
    """Passes over NaN on the right. For kernels only."""


for _name, _emit in {
    "add": _arithmetic("fadd"),
    "sub": _arithmetic("fsub"),
    "mul": _arithmetic("fmul"),
    "truediv": _arithmetic("fdiv"),
    "and": ir.IRBuilder.and_,
    "or": ir.IRBuilder.or_,
    "xor": ir.IRBuilder.xor,
}.items():
    _define_binary(getattr(operator, f"__{_name}__"), _emit)
    _define_binary(getattr(operator, f"__i{_name}__"), _emit)
for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define_binary(getattr(operator, _name), _comparison(_sign), _MASK)
_define_binary(larger, _choice(">"))
_define_binary(smaller, _choice("<"))
_define_unary(operator.neg, ir.IRBuilder.fneg)
_define_unary(operator.invert, ir.IRBuilder.not_)
_define_unary(abs, _llvm_function("fabs"))
_define_unary(np.sqrt, _llvm_function("sqrt"))
_define_unary(np.rint, _llvm_function("rint"))


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    """Two scalars give float64."""
    result = _common(chosen, otherwise) or _DOUBLE

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = _converted(context, builder, arguments[1], chosen, result)
        second = _converted(context, builder, arguments[2], otherwise, result)
        return builder.select(arguments[0], first, second)

    return result(mask, chosen, otherwise), emit


@intrinsic
def double(typing: Any, value: Any) -> Any:
    """A scalar or lanes, as lanes of float64."""
    return _DOUBLE(value), lambda context, builder, _, given: _converted(context, builder, given[0], value, _DOUBLE)


@intrinsic
def like(typing: Any, array: Any, value: Any) -> Any:
    """A scalar or lanes, in the precision of an array of lanes."""
    lanes = array.dtype
    return lanes(array, value), lambda context, builder, _, given: _converted(context, builder, given[1], value, lanes)


@intrinsic
def no_lane(typing: Any) -> Any:
    return _MASK(), lambda context, builder, signature, arguments: context.get_value_type(_MASK)(None)


@intrinsic
def count_lanes(typing: Any, mask: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.zext(builder.ctpop(builder.bitcast(arguments[0], _BITS)), ir.IntType(64))

    return types.int64(mask), emit


@intrinsic
def lane_sum(typing: Any, lanes: Any) -> Any:
    """By halves, so that the order of the additions is the same on every processor."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total = arguments[0]
        while (half := total.type.count // 2) > 0:
            places = ir.VectorType(ir.IntType(32), half)
            parts = (builder.shuffle_vector(total, total, places([*range(i, i + half)])) for i in (0, half))
            total = builder.fadd(*parts)
        return builder.extract_element(total, ir.IntType(32)(0))

    return lanes.dtype(lanes), emit


@intrinsic
def at_lane(typing: Any, lanes: Any, lane: Any) -> Any:
    return lanes.dtype(lanes, lane), lambda context, builder, _, given: builder.extract_element(*given)


@intrinsic
def as_lanes(typing: Any, array: Any) -> Any:
    """A view of a C-contiguous array [..., WIDTH]. The caller keeps the array alive."""
    result = types.Array(_LanesType(array.dtype), array.ndim - 1, "C", aligned=False)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        old = context.make_array(array)(context, builder, arguments[0])
        new = context.make_array(result)(context, builder)
        shape = cgutils.unpack_tuple(builder, old.shape)[:-1]
        strides = cgutils.unpack_tuple(builder, old.strides)[:-1]
        populate_array(new, builder.bitcast(old.data, new.data.type), shape, strides, strides[-1], meminfo=None)
        return new._getvalue()

    return result(array), emit


def _run_at(context: Any, builder: Any, given: Any, arguments: Any) -> Any:
    """A pointer to table[row, first : first + WIDTH]. Fetches the row's next lanes too.

    The processor follows only a few rows by itself, and a table has thousands.
    """
    array = context.make_array(given[0])(context, builder, arguments[0])
    indices = [context.cast(builder, arguments[axis], given[axis], types.intp) for axis in (1, 2)]
    start = builder.bitcast(cgutils.get_item_pointer(context, builder, given[0], array, indices), cgutils.voidptr_t)
    word = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [start.type, word, word, word])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    for line in (3, 4):
        builder.call(prefetch, [builder.gep(start, [word(line * _CACHE_LINE - 1)]), word(0), word(2), word(1)])
    return builder.bitcast(start, context.get_value_type(_DOUBLE).as_pointer())


@intrinsic
def load(typing: Any, table: Any, row: Any, first: Any) -> Any:
    """table[row, first : first + WIDTH], of a C-contiguous table of float64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_run_at(context, builder, signature.args, arguments), align=1)

    return _DOUBLE(table, row, first), emit


@intrinsic
def gather(typing: Any, table: Any, row: Any, columns: Any) -> Any:
    """table[row, columns], of a table of float64 and WIDTH columns in int64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(table)(context, builder, arguments[0])
        chosen = context.make_array(columns)(context, builder, arguments[2]).data
        own_row = context.cast(builder, arguments[1], row, types.intp)
        lanes = context.get_value_type(_DOUBLE)(ir.Undefined)
        for lane in map(ir.IntType(32), range(WIDTH)):
            indices = [own_row, builder.load(builder.gep(chosen, [lane]))]
            value = builder.load(cgutils.get_item_pointer(context, builder, table, array, indices))
            lanes = builder.insert_element(lanes, value, lane)
        return lanes

    return _DOUBLE(table, row, columns), emit


@intrinsic
def store(typing: Any, table: Any, row: Any, first: Any, lanes: Any) -> Any:
    """The reverse of `load`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[3], _run_at(context, builder, signature.args, arguments), align=1)

    return types.void(table, row, first, lanes), emit
