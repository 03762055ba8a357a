"""The storage formats of weights and KV, and their casts to and from fp32.

Numba knows them only as integers, so each format has an integer type of its own, and the type of a
pointer says how to read what it points to.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic

from twinpool.workers.kernels.cpu.jit import HOST_FEATURES
from twinpool.workers.kernels.cpu.vector import (
    FLOATS,
    INT32,
    LANES,
    VECTOR,
    Definition,
    define,
    emit_load,
    emit_shuffle,
    emit_store,
)

BF16, FP16, INT8, E4M3 = map(np.dtype, (np.int16, np.uint16, np.int8, np.uint8))
FOUR_BITS = np.dtype(np.int32)  # eight codes to a word

_HALVES = ir.VectorType(ir.HalfType(), LANES)
_BYTES, _SHORTS, _INTS = (ir.VectorType(ir.IntType(bits), LANES) for bits in (8, 16, 32))
_MAX_FP16, _MAX_E4M3 = 65504.0, 448.0
E4M3_UNIT = 256.0  # its exponent's bias is 8 less than that of fp16, through which it is read


def filled(kind: Any, value: float) -> Any:
    return kind([value] * kind.count)


def _upcast_fp16(builder: Any, pointer: Any) -> Any:
    return builder.fpext(emit_load(builder, pointer, _HALVES), FLOATS)


def _upcast_bf16(builder: Any, pointer: Any) -> Any:
    """Lanes `i` and `i + 8` share a 32-bit word, so a shift upcasts one and a mask the other."""
    kind = ir.VectorType(INT32, LANES // 2)
    words = emit_load(builder, pointer, kind)
    if "avx512bw" in HOST_FEATURES:
        return _shuffle_bf16(builder, words)
    low, high = builder.shl(words, filled(kind, 16)), builder.and_(words, filled(kind, -1 << 16))
    return builder.bitcast(emit_shuffle(builder, low, high, list(range(LANES))), FLOATS)


def _shuffle_bf16(builder: Any, words: Any) -> Any:
    """The same upcast as one byte shuffle, which leaves the vector units more time to multiply.

    LLVM compiles a portable shuffle to a slower one. Indices count within each 16 bytes.
    """
    kind, zero = ir.VectorType(ir.IntType(8), 4 * LANES), -128
    twice = emit_shuffle(builder, words, words, [*range(LANES // 2)] * 2)
    starts = [lane % 4 * 4 + lane // 8 * 2 for lane in range(LANES)]
    indices = kind([byte for start in starts for byte in (zero, zero, start, start + 1)])
    signature, name = ir.FunctionType(kind, [kind] * 2), "llvm.x86.avx512.pshuf.b.512"
    shuffle = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.bitcast(builder.call(shuffle, [builder.bitcast(twice, kind), indices]), FLOATS)


def _e4m3_as_fp16(builder: Any, pointer: Any) -> Any:
    bits = builder.sext(emit_load(builder, pointer, _BYTES), _SHORTS)
    return builder.and_(builder.shl(bits, filled(_SHORTS, 7)), filled(_SHORTS, ~0x4000))


def emit_upcast_finite_e4m3(builder: Any, pointer: Any) -> Any:
    return builder.fpext(builder.bitcast(_e4m3_as_fp16(builder, pointer), _HALVES), FLOATS)


def _upcast_e4m3(builder: Any, pointer: Any) -> Any:
    bits = _e4m3_as_fp16(builder, pointer)
    # Its NaN is all ones, so only that carries into the exponent's top bit.
    carry = builder.and_(builder.add(bits, filled(_SHORTS, 0x80)), filled(_SHORTS, 0x4000))
    return builder.fpext(builder.bitcast(builder.or_(bits, carry), _HALVES), FLOATS)


def _saturate(builder: Any, value: Any, max_value: float) -> Any:
    """Keeps NaN."""
    for beyond, limit in ((">", filled(FLOATS, max_value)), ("<", filled(FLOATS, -max_value))):
        value = builder.select(builder.fcmp_ordered(beyond, value, limit), limit, value)
    return value


def _downcast_fp16(builder: Any, value: Any) -> Any:
    return builder.bitcast(builder.fptrunc(_saturate(builder, value, _MAX_FP16), _HALVES), _SHORTS)


def _downcast_e4m3(builder: Any, value: Any) -> Any:
    bits = builder.bitcast(_saturate(builder, value, _MAX_E4M3), _INTS)
    size = builder.bitcast(builder.and_(bits, filled(_INTS, 0x7FFFFFFF)), FLOATS)
    binade = builder.bitcast(builder.and_(bits, filled(_INTS, 0x7F800000)), FLOATS)
    min_normal = 2.0**-6
    is_subnormal = builder.fcmp_ordered("<", binade, filled(FLOATS, min_normal))
    # Adding this leaves three bits of fraction, rounded to even.
    rounder = builder.select(is_subnormal, filled(FLOATS, min_normal), binade)
    rounder = builder.fmul(rounder, filled(FLOATS, 2.0**20))
    rounded = builder.fsub(builder.fadd(size, rounder), rounder)
    halves = builder.fptrunc(builder.fmul(rounded, filled(FLOATS, 1 / E4M3_UNIT)), _HALVES)
    byte = builder.trunc(builder.lshr(builder.bitcast(halves, _SHORTS), filled(_SHORTS, 7)), _BYTES)
    byte = builder.select(builder.fcmp_unordered("uno", value, value), filled(_BYTES, 127), byte)
    sign = builder.trunc(builder.lshr(bits, filled(_INTS, 24)), _BYTES)
    return builder.or_(
        builder.and_(byte, filled(_BYTES, 127)), builder.and_(sign, filled(_BYTES, -128))
    )


# An upcast value must still be multiplied by its format's `unit`.
EMIT_UPCAST = {
    from_dtype(BF16): _upcast_bf16,
    from_dtype(FP16): _upcast_fp16,
    from_dtype(E4M3): _upcast_e4m3,
}
_EMIT_DOWNCAST = {from_dtype(FP16): _downcast_fp16, from_dtype(E4M3): _downcast_e4m3}


@intrinsic
def at_address(_: Any, like: Any, address: Any) -> Definition:
    """A pointer of the same type as `like`."""
    return define(like(like, types.int64), lambda b, like, address: b.inttoptr(address, like.type))


@intrinsic
def as_bytes(_: Any, address: Any) -> Definition:
    signature = types.CPointer(types.int8)(types.int64)
    return define(signature, lambda b, address: b.inttoptr(address, cgutils.voidptr_t))


@intrinsic
def is_four_bit(_: Any, pointer: Any) -> Definition:
    answer = ir.IntType(1)(pointer.dtype == from_dtype(FOUR_BITS))
    return define(types.boolean(pointer), lambda builder, pointer: answer)


@intrinsic
def upcast(_: Any, pointer: Any) -> Definition:
    return define(VECTOR(pointer), EMIT_UPCAST[pointer.dtype])


@intrinsic
def unit(_: Any, pointer: Any) -> Definition:
    value = E4M3_UNIT if pointer.dtype == from_dtype(E4M3) else 1.0
    return define(types.float32(pointer), lambda builder, pointer: ir.FloatType()(value))


@intrinsic
def store_downcast(_: Any, pointer: Any, value: Any) -> Definition:
    """Round to the nearest, saturate, and store."""
    emit = _EMIT_DOWNCAST[pointer.dtype]
    return define(
        types.void(pointer, VECTOR), lambda b, at, value: emit_store(b, at, emit(b, value))
    )


@intrinsic
def store_downcast_column(_: Any, pointer: Any, value: Any) -> Definition:
    """As `store_downcast`, down a column of a panel."""
    emit_downcast = _EMIT_DOWNCAST[pointer.dtype]

    def emit(builder: Any, pointer: Any, value: Any) -> None:
        stored = emit_downcast(builder, value)
        for lane in range(LANES):
            target = builder.gep(pointer, [INT32(lane * LANES)])
            builder.store(builder.extract_element(stored, INT32(lane)), target)

    return define(types.void(pointer, VECTOR), emit)
