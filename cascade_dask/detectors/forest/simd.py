"""Vectors of 16 numbers for Numba, which LLVM maps to whatever SIMD registers the CPU has.

Each lane takes the same exactly rounded steps wherever it lies, so results never depend on the tiling or the
CPU. Nothing checks bounds. Numba's cache does not see edits to this file: delete `__pycache__` after one.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 16

_Function = TypeVar("_Function", bound=Callable[..., Any])
_I32 = ir.IntType(32)

variable = cast(Callable[[int], int], np.int64)
"""Wraps a constant argument of a kernel, which Numba would otherwise compile again for that value."""


def kernel(function: _Function) -> _Function:
    """Compile once for all runs. A kernel allocates nothing, so its array views need no reference counts."""
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}
    compiled = numba.njit(**options)(function)
    with suppress(RuntimeError):  # No folder can be written, as in some containers.
        compiled.enable_caching()
    return cast(_Function, compiled)


def _primitive(define: Callable[..., Any]) -> Any:
    return intrinsic(define)


class Vector(types.Type):
    """Numba's type for `WIDTH` floats of 32 or 64 bits."""

    def __init__(self, bits: int) -> None:
        self.bits = bits
        self.scalar = types.float32 if bits == 32 else types.float64
        self.vector = ir.VectorType(ir.FloatType() if bits == 32 else ir.DoubleType(), WIDTH)
        super().__init__(f"Vector{bits}")


_SINGLE = Vector(32)
_DOUBLE = Vector(64)
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.vector))


def _spread(context: Any, builder: Any, value: Any, given: Any, vectors: Vector) -> Any:
    """`value` as a vector: a plain number is repeated in every lane."""
    if isinstance(given, Vector):
        return value
    one = builder.insert_element(
        vectors.vector(ir.Undefined), context.cast(builder, value, given, vectors.scalar), _I32(0)
    )
    return builder.shuffle_vector(one, one, ir.VectorType(_I32, WIDTH)([0] * WIDTH))


def _operands(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """The arguments as vectors, with plain numbers repeated in every lane."""
    vectors = next(kind for kind in signature.args if isinstance(kind, Vector))
    return [_spread(context, builder, *pair, vectors) for pair in zip(values, signature.args, strict=True)]


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    index = context.cast(builder, values[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [index]), _SINGLE.vector.as_pointer())


def _llvm(name: str) -> Callable[..., Any]:
    """The code generator for LLVM's function `name` on vectors."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = signature.return_type
        kind = ir.FunctionType(vectors.vector, [vectors.vector] * len(values))
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}f{vectors.bits}")
        return builder.call(function, _operands(context, builder, signature, values))

    return emit


def _arithmetic(symbol: Any, instruction: str) -> None:
    """Define an operator on two vectors, or on a vector and a number."""

    def result(a: Any, b: Any) -> Any:
        kinds = {kind for kind in (a, b) if isinstance(kind, Vector)}
        return kinds.pop() if len(kinds) == 1 else None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(*_operands(context, builder, signature, values))

    type_callable(symbol)(lambda context: result)
    for pair in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(symbol, *pair)(emit)


_arithmetic(operator.add, "fadd")
_arithmetic(operator.sub, "fsub")
_arithmetic(operator.mul, "fmul")
_arithmetic(operator.truediv, "fdiv")


@_primitive
def load(typer: Any, array: Any, index: Any) -> Any:
    """The 16 values of a contiguous float32 array from a flat index on."""
    return _SINGLE(array, index), lambda c, b, s, v: b.load(_address(c, b, s, v), align=4)


@_primitive
def store(typer: Any, array: Any, index: Any, value: Any) -> Any:
    """Write a vector to a contiguous float32 array, from a flat index on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        single = values[2] if value.bits == 32 else builder.fptrunc(values[2], _SINGLE.vector)
        builder.store(single, _address(context, builder, signature, values), align=4)

    return types.none(array, index, value), emit


@_primitive
def widen(typer: Any, value: Any) -> Any:
    """A vector in double precision."""
    return _DOUBLE(value), lambda c, b, s, v: b.fpext(v[0], _DOUBLE.vector)


@_primitive
def fma(typer: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once. `a` is a vector."""
    return a(a, b, c), _llvm("fma")


@_primitive
def sqrt(typer: Any, value: Any) -> Any:
    return value(value), _llvm("sqrt")


@_primitive
def at_least(typer: Any, value: Any, floor: Any) -> Any:
    """The larger of the two; NaN stays NaN."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        a, b = _operands(context, builder, signature, values)
        return builder.select(builder.fcmp_ordered("<", a, b), b, a)

    return value(value, floor), emit


@_primitive
def below(typer: Any, value: Any, limit: Any) -> Any:
    """A bit for each lane, set where `value < limit`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        flags = builder.fcmp_ordered("<", *_operands(context, builder, signature, values))
        return builder.zext(builder.bitcast(flags, ir.IntType(WIDTH)), ir.IntType(64))

    return types.int64(value, limit), emit


@_primitive
def where(typer: Any, bits: Any, chosen: Any, other: Any) -> Any:
    """`chosen` in the lanes whose bit is set among the low 16, and `other` in the rest."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        flags = builder.bitcast(builder.trunc(values[0], ir.IntType(WIDTH)), ir.VectorType(ir.IntType(1), WIDTH))
        return builder.select(flags, *_operands(context, builder, signature, values)[1:])

    return (chosen if isinstance(chosen, Vector) else other)(bits, chosen, other), emit


@_primitive
def lowest_bit(typer: Any, bits: Any) -> Any:
    """The place of the lowest bit that is set."""
    return bits(bits), lambda c, b, s, v: b.cttz(v[0], ir.IntType(1)(0))
