"""Conversions between fp32 and the two 16-bit formats, which Numba knows only as integers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from twinpool.workers.kernels.cpu.vector import (
    FLOATS,
    INT32,
    LANES,
    Definition,
    define,
    emit_load,
    emit_shuffle,
)

_FLOAT, _HALF = ir.FloatType(), ir.HalfType()
_MAX_FP16 = 65504.0


def emit_load_fp16(builder: Any, pointer: Any) -> Any:
    return builder.fpext(emit_load(builder, pointer, ir.VectorType(_HALF, LANES)), FLOATS)


def emit_load_bf16(builder: Any, pointer: Any) -> Any:
    """Lanes `i` and `i + 8` share a 32-bit word, so a shift widens one and a mask the other."""
    kind = ir.VectorType(INT32, LANES // 2)
    words = emit_load(builder, pointer, kind)
    low = builder.shl(words, kind([16] * kind.count))
    high = builder.and_(words, kind([-1 << 16] * kind.count))
    return builder.bitcast(emit_shuffle(builder, low, high, list(range(LANES))), FLOATS)


@intrinsic
def from_bf16(_: Any, bits: Any) -> Definition:
    def emit(builder: Any, bits: Any) -> Any:
        return builder.bitcast(builder.shl(builder.zext(bits, INT32), INT32(16)), _FLOAT)

    return define(types.float32(types.uint16), emit)


@intrinsic
def from_fp16(_: Any, bits: Any) -> Definition:
    def emit(builder: Any, bits: Any) -> Any:
        return builder.fpext(builder.bitcast(bits, _HALF), _FLOAT)

    return define(types.float32(types.uint16), emit)


@intrinsic
def to_fp16(_: Any, value: Any) -> Definition:
    """Saturates, and keeps NaN."""

    def emit(builder: Any, value: Any) -> Any:
        for beyond, limit in ((">", _FLOAT(_MAX_FP16)), ("<", _FLOAT(-_MAX_FP16))):
            value = builder.select(builder.fcmp_ordered(beyond, value, limit), limit, value)
        return builder.bitcast(builder.fptrunc(value, _HALF), ir.IntType(16))

    return define(types.uint16(types.float32), emit)
