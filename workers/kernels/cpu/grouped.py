"""The inner loop for FP8 and 4-bit weights, which have a scale for each group of columns.

Weights stay in their stored size, and are dequantized in registers. A group's sum is one chain in
order of K, and the groups are scaled and added in order, so a row's bits do not depend on its tile.

The two panels of a pair are interleaved, so that memory is read in one stream. A step of a panel is
16 FP8 values of one column, or 16 words that each hold the 4-bit codes of eight columns. A code is
looked up in a table of small integers, so int4 and fp4 share the integer arithmetic of int8.

Without AVX-512, the registers cannot hold a step's unpacked codes beside the sums of many rows.
There, a band of many rows first unpacks its pair into scratch memory, once for all of its tiles.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic

from twinpool.workers.kernels.cpu import integers, matmul
from twinpool.workers.kernels.cpu.formats import (
    BF16,
    E4M3,
    EMIT_UPCAST,
    FOUR_BITS,
    FP16,
    emit_upcast_finite_e4m3,
    filled,
)
from twinpool.workers.kernels.cpu.jit import F32, HOST_FEATURES, subroutine
from twinpool.workers.kernels.cpu.vector import (
    FLOATS,
    INT32,
    LANES,
    VECTOR,
    Definition,
    define,
    emit_fma,
    emit_load,
    emit_shuffle,
    emit_splat,
    emit_store,
    is_null,
    splat,
    store,
)

# The formats of a group's scales for a pair. The last has one fp32 for each panel.
SCALES_FP16, SCALES_BF16, SCALES_E4M3, SCALES_E8M0, SCALES_FP32, SCALES_BY_PANEL = range(6)
_PANEL_SCALE_BYTES = (32, 32, 16, 16, 64, 4)
# `expand_groups` writes two vectors of scales for a group, and then two of zero points.
GROUP_WORDS = 4 * LANES
COLUMNS_PER_WORD = 8
_VECTORS_PER_STEP = COLUMNS_PER_WORD // 2  # that a panel's step of 4-bit codes unpacks to
_UNPACKS_AHEAD = "avx512f" not in HOST_FEATURES
_MAX_ROWS_IN_REGISTERS = 2  # where more rows unpack ahead

# By the processor's feature: the instruction that looks bytes up in a table of 16, and its width.
_LOOKUPS = {
    "avx512bw": ("llvm.x86.avx512.pshuf.b.512", 64),
    "avx2": ("llvm.x86.avx2.pshuf.b", 32),
    "ssse3": ("llvm.x86.ssse3.pshuf.b.128", 16),
    "neon": ("llvm.aarch64.neon.tbl1.v16i8", 16),
}
_INT8, _INT64 = ir.IntType(8), ir.IntType(64)
_LANE_BYTES, _BYTES = ir.VectorType(_INT8, LANES), ir.VectorType(_INT8, 4 * LANES)
_SHORTS, _INTS = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(INT32, LANES)


class _Operands(NamedTuple):
    out: Any  # [row, 32]
    x: Any
    x_stride: Any
    num_rows: Any
    panels: Any
    num_steps: Any
    steps_per_group: Any  # the last group may have fewer
    groups: Any  # from `expand_groups`
    table: Any  # bytes: each code's value plus a zero point, then that zero point for each lane
    upcoming: Any  # laid out like `panels`, and fetched from memory meanwhile
    unpacked: Any  # scratch memory, of `unpacked_bytes`


class _Weights(Enum):
    """What a step of a panel holds."""

    FP8 = auto()
    FOUR_BITS = auto()
    UNPACKED = auto()  # one vector from `_emit_unpack`


def unpacked_bytes(num_steps: int) -> int:
    """The scratch memory that a pair of 4-bit panels needs."""
    return 4 * 2 * LANES * _VECTORS_PER_STEP * num_steps if _UNPACKS_AHEAD else 0


def emit_multiply(is_four_bit: bool, builder: Any, *arguments: Any) -> None:
    operands = _Operands(*arguments)
    if not (is_four_bit and _UNPACKS_AHEAD):
        # Unpacking 4 bits takes a third of the registers.
        max_rows = matmul.TILE_ROWS * 2 // 3 if is_four_bit else matmul.TILE_ROWS
        weights = _Weights.FOUR_BITS if is_four_bit else _Weights.FP8
        _GroupedMatmul(weights, max_rows).emit(builder, operands)
        return
    has_few_rows = builder.icmp_signed("<=", operands.num_rows, _INT64(_MAX_ROWS_IN_REGISTERS))
    with builder.if_else(has_few_rows) as (few_rows, many_rows):
        with few_rows:
            _GroupedMatmul(_Weights.FOUR_BITS, _MAX_ROWS_IN_REGISTERS).emit(builder, operands)
        with many_rows:
            unpacked = _emit_unpack_pair(builder, operands)
            _GroupedMatmul(_Weights.UNPACKED, matmul.TILE_ROWS).emit(builder, unpacked)


@dataclass(frozen=True)
class _GroupedMatmul:
    weights: _Weights
    max_rows: int  # of a tile

    def emit(self, builder: Any, operands: _Operands) -> None:
        first, is_four_bit = _INT64(0), self.weights is _Weights.FOUR_BITS
        # There are only a few sizes of tile, as a step's code is long.
        for size in (self.max_rows, *range(min(4, self.max_rows - 1), 0, -1)):
            last = builder.sub(operands.num_rows, _INT64(size - 1))
            with cgutils.for_range_slice(builder, first, last, _INT64(size)) as (row, _):
                tile = operands._replace(
                    out=builder.gep(operands.out, [builder.mul(row, _INT64(2 * LANES))]),
                    x=builder.gep(operands.x, [builder.mul(row, operands.x_stride)]),
                )
                # Both panels at once, if their sums and their weights fit in registers.
                together = 2 * (size + 1 + is_four_bit) <= matmul.MAX_VECTORS
                for panels in [(0, 1)] if together else [(0,), (1,)]:
                    self._emit_tile(builder, tile, range(size), panels)
            left = builder.urem(builder.sub(operands.num_rows, first), _INT64(size))
            first = builder.sub(operands.num_rows, left)

    def _emit_tile(
        self, builder: Any, tile: _Operands, rows: range, panels: tuple[int, ...]
    ) -> None:
        at, is_four_bit = partial(_emit_at, builder), self.weights is _Weights.FOUR_BITS
        is_fp8 = self.weights is _Weights.FP8
        kind = FLOATS if is_fp8 else integers.SUMS
        multiply_add = matmul.emit_multiply_add if is_fp8 else integers.emit_multiply_add
        words_per_step = _VECTORS_PER_STEP if is_four_bit else 1  # of a row of `x`
        outs = {(r, p): at(tile.out, _INT64(2 * r + p), LANES) for r in rows for p in panels}
        sums = {key: cgutils.alloca_once(builder, kind) for key in outs}
        xs = [at(tile.x, tile.x_stride, row) for row in rows]
        table = emit_load(builder, tile.table, _LANE_BYTES) if is_four_bit else None
        for out in outs.values():
            emit_store(builder, out, FLOATS(None))

        with _for_each_group(builder, tile) as (group, start, stop):
            for total in sums.values():
                builder.store(kind(None), total)
            with cgutils.for_range_slice(builder, start, stop, _INT64(1)) as (step, _):
                weights = {}
                for panel in panels:
                    if is_four_bit:
                        weights[panel] = _emit_unpack(builder, tile, table, group, step, panel)
                    elif is_fp8:
                        stored = _emit_fetch_step(builder, tile, step, panel)
                        weights[panel] = [emit_upcast_finite_e4m3(builder, stored)]
                    else:
                        stored = at(tile.panels, step, 2 * LANES, panel * LANES)
                        weights[panel] = [emit_load(builder, stored, _SHORTS)]
                for word in range(words_per_step):
                    for row in rows:
                        source = at(xs[row], step, words_per_step, word)
                        x = emit_load(builder, source, kind.element)
                        for panel in panels:
                            total = builder.load(sums[row, panel])
                            total = multiply_add(builder, x, weights[panel][word], total)
                            builder.store(total, sums[row, panel])
            for (row, panel), out in outs.items():
                total = builder.load(sums[row, panel])
                total = total if is_fp8 else builder.sitofp(total, FLOATS)
                scales = emit_load(builder, at(tile.groups, group, GROUP_WORDS, panel * LANES))
                emit_store(builder, out, emit_fma(builder, total, scales, emit_load(builder, out)))


def _emit_at(builder: Any, pointer: Any, index: Any, stride: int, offset: int = 0) -> Any:
    start = builder.gep(pointer, [builder.mul(index, _INT64(stride))])
    return builder.gep(start, [_INT64(offset)])


@contextmanager
def _for_each_group(builder: Any, operands: _Operands) -> Iterator[tuple[Any, Any, Any]]:
    """Emits a loop, and yields the group with the start and the end of its steps."""
    total, per_group = operands.num_steps, operands.steps_per_group
    with cgutils.for_range_slice(builder, _INT64(0), total, per_group) as (start, group):
        stop = builder.add(start, per_group)
        yield group, start, builder.select(builder.icmp_signed(">", stop, total), total, stop)


def _emit_fetch_step(builder: Any, operands: _Operands, step: Any, panel: int) -> Any:
    """The address of a panel's step. The same step of `upcoming` is prefetched."""
    place = step, 2 * LANES, panel * LANES
    matmul.emit_prefetch(builder, _emit_at(builder, operands.upcoming, *place))
    return _emit_at(builder, operands.panels, *place)


def _emit_unpack_pair(builder: Any, operands: _Operands) -> _Operands:
    """Fill `unpacked`, and return the operands that multiply by it."""
    table = emit_load(builder, operands.table, _LANE_BYTES)
    with (
        _for_each_group(builder, operands) as (group, start, stop),
        cgutils.for_range_slice(builder, start, stop, _INT64(1)) as (step, _),
    ):
        for panel in (0, 1):
            vectors = _emit_unpack(builder, operands, table, group, step, panel)
            for index, vector in enumerate(vectors):
                place = step, _VECTORS_PER_STEP * 2 * LANES, (2 * index + panel) * LANES
                emit_store(builder, _emit_at(builder, operands.unpacked, *place), vector)
    return operands._replace(
        panels=operands.unpacked,
        num_steps=builder.mul(operands.num_steps, _INT64(_VECTORS_PER_STEP)),
        steps_per_group=builder.mul(operands.steps_per_group, _INT64(_VECTORS_PER_STEP)),
    )


def _emit_unpack(
    builder: Any, operands: _Operands, table: Any, group: Any, step: Any, panel: int
) -> list[Any]:
    """Four vectors of `[16 of N, 2 of K]`. Vector `i` has columns `i` and `i + 4` of the eight."""
    words = emit_load(builder, _emit_fetch_step(builder, operands, step, panel), _SHORTS)
    zeros = _emit_at(builder, operands.groups, group, GROUP_WORDS, (2 + panel) * LANES)
    zeros = emit_load(builder, zeros, _SHORTS)
    nibbles = words, builder.lshr(words, filled(_SHORTS, 4))
    values = [
        _emit_lookup(builder, table, builder.and_(n, filled(_SHORTS, 0x0F0F))) for n in nibbles
    ]
    low = [builder.and_(each, filled(_SHORTS, 0xFF)) for each in values]
    high = [builder.lshr(each, filled(_SHORTS, 8)) for each in values]
    return [builder.sub(each, zeros) for each in low + high]


def _emit_lookup(builder: Any, table: Any, codes: Any) -> Any:
    """Replace each byte. LLVM has no portable form of this that it compiles to one instruction."""
    codes = builder.bitcast(codes, _BYTES)
    name, width = next((v for k, v in _LOOKUPS.items() if k in HOST_FEATURES), (None, 1))
    if name is None:
        for index in map(INT32, range(_BYTES.count)):
            value = builder.extract_element(table, builder.extract_element(codes, index))
            codes = builder.insert_element(codes, value, index)
        return builder.bitcast(codes, _SHORTS)
    kind = ir.VectorType(_INT8, width)
    lookup = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind] * 2), name)
    tables = emit_shuffle(builder, table, table, [index % 16 for index in range(width)])
    parts = [
        builder.call(
            lookup, [tables, emit_shuffle(builder, codes, codes, [*range(at, at + width)])]
        )
        for at in range(0, _BYTES.count, width)
    ]
    while len(parts) > 1:
        first, second, *rest = parts
        parts = [*rest, emit_shuffle(builder, first, second, [*range(2 * first.type.count)])]
    return builder.bitcast(parts[0], _SHORTS)


@intrinsic
def multiply(
    _: Any,
    out: Any,
    x: Any,
    x_stride: Any,
    num_rows: Any,
    panels: Any,
    num_steps: Any,
    steps_per_group: Any,
    groups: Any,
    table: Any,
    upcoming: Any,
    unpacked: Any,
) -> Definition:
    """`out = x @ panels`, whose arguments are `_Operands`."""
    floats, size = types.CPointer(types.float32), types.int64
    operands = floats, floats, size, size, panels, size, size, floats, table, panels, floats
    is_four_bit = panels.dtype == from_dtype(FOUR_BITS)
    return define(types.void(*operands), partial(emit_multiply, is_four_bit))


def _emit_e8m0(builder: Any, pointer: Any) -> Any:
    exponents = builder.zext(emit_load(builder, pointer, _LANE_BYTES), _INTS)
    return builder.bitcast(builder.shl(exponents, filled(_INTS, 23)), FLOATS)


def _emit_zeros(builder: Any, pointer: Any) -> Any:
    """Each zero point in both halves of a word."""
    low = builder.zext(emit_load(builder, pointer, _LANE_BYTES), _INTS)
    return builder.bitcast(builder.or_(low, builder.shl(low, filled(_INTS, 16))), FLOATS)


def _reader(emit: Any) -> Any:
    return intrinsic(lambda _, pointer: define(VECTOR(pointer), emit))


_fp16, _bf16, _e4m3 = (_reader(EMIT_UPCAST[from_dtype(each)]) for each in (FP16, BF16, E4M3))
_e8m0, _fp32, _zeros = map(_reader, (_emit_e8m0, emit_load, _emit_zeros))
_one_fp32 = _reader(lambda b, pointer: emit_splat(b, emit_load(b, pointer, FLOATS.element)))


@subroutine
def expand_groups(
    out: F32,
    pair: int,
    num_groups: int,
    scales: integers.I8,
    scale_format: int,
    unit: float,
    zeros: integers.I8,
    table: integers.I8,  # null for FP8
) -> None:
    """A pair's scales and zero points in one format, so that one inner loop serves them all.

    It prefetches those of the next pair, which the same thread most often takes next.
    """
    size, count = _PANEL_SCALE_BYTES[scale_format], 2 * num_groups
    for index in range(count):
        stored = scales + (pair * count + index) * size
        matmul.prefetch(stored + count * size)
        if scale_format == SCALES_FP16:
            value = _fp16(stored)
        elif scale_format == SCALES_BF16:
            value = _bf16(stored)
        elif scale_format == SCALES_E4M3:
            value = _e4m3(stored)
        elif scale_format == SCALES_E8M0:
            value = _e8m0(stored)
        elif scale_format == SCALES_FP32:
            value = _fp32(stored)
        else:
            value = _one_fp32(stored)
        target = out + index // 2 * GROUP_WORDS + index % 2 * LANES
        store(target, value * splat(unit))
        if not is_null(zeros):
            points = zeros + (pair * count + index) * LANES
            matmul.prefetch(points + count * LANES)
            store(target + 2 * LANES, _zeros(points))
        elif not is_null(table):
            store(target + 2 * LANES, _zeros(table + 16))
