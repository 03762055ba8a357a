"""The inner loop of matmuls in 16 bits and int8, for linear layers and attention alike.

A panel is `[K, 16]` values in a storage format. Rows are multiplied into panels a tile at a time,
with the tile's sums held in registers. Whatever the tile, each sum is one chain of multiply-adds in
order of K, so a row's bits do not depend on the rows beside it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from twinpool.workers.kernels.cpu import integers
from twinpool.workers.kernels.cpu.formats import EMIT_UPCAST
from twinpool.workers.kernels.cpu.jit import HOST_FEATURES
from twinpool.workers.kernels.cpu.vector import (
    FLOATS,
    INT32,
    LANES,
    Definition,
    define,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
)

# The rows of a full tile, and how many vectors fit in registers beside one value of a row.
TILE_ROWS, MAX_VECTORS = (12, 31) if "avx512f" in HOST_FEATURES else (6, 7)

_INT64 = ir.IntType(64)


class _Operands(NamedTuple):
    """Strides count elements."""

    out: Any
    out_stride: Any
    x: Any
    x_stride: Any
    num_rows: Any
    panels: Any  # a tuple of pointers, whose outputs lie side by side
    k: Any
    upcoming: Any  # as many more, which are fetched from memory meanwhile


class _Arithmetic(NamedTuple):
    """A step takes one word of each row, which holds `k_per_step` values."""

    sums: Any  # their type
    k_per_step: int
    emit_load_step: Callable[[Any, Any], Any]
    emit_multiply_add: Callable[[Any, Any, Any, Any], Any]


def arithmetic_of(kind: Any) -> _Arithmetic:
    if kind == types.int8:
        return _Arithmetic(integers.SUMS, 2, integers.emit_load_step, integers.emit_multiply_add)
    return _Arithmetic(FLOATS, 1, EMIT_UPCAST[kind], emit_multiply_add)


def emit_multiply_add(builder: Any, x: Any, weights: Any, sums: Any) -> Any:
    return emit_fma(builder, emit_splat(builder, x), weights, sums)


@dataclass(frozen=True)
class Matmul:
    arithmetic: _Arithmetic
    accumulate: bool

    def emit(self, builder: Any, *arguments: Any) -> None:
        operands = _Operands(*arguments)
        num_panels = operands.panels.type.count
        rows = cgutils.for_range_slice(builder, _INT64(0), operands.num_rows, _INT64(TILE_ROWS))
        with rows as (first, _):
            tile = operands._replace(
                out=builder.gep(operands.out, [builder.mul(first, operands.out_stride)]),
                x=builder.gep(operands.x, [builder.mul(first, operands.x_stride)]),
            )
            cases = [builder.append_basic_block(f"rows{n + 1}") for n in range(TILE_ROWS)]
            done = builder.append_basic_block("done")
            switch = builder.switch(builder.sub(operands.num_rows, first), cases[-1])
            for num_rows, case in enumerate(cases, 1):
                switch.add_case(_INT64(num_rows), case)
                builder.position_at_end(case)
                # Few rows take several panels at once, to keep enough sums in flight.
                # A panel holds a vector of sums for each row, and one of weights.
                at_once = min(num_panels, MAX_VECTORS // (num_rows + 1))
                for start in range(0, num_panels, at_once):
                    panels = range(start, min(start + at_once, num_panels))
                    self._emit_tile(builder, tile, range(num_rows), panels)
                builder.branch(done)
            builder.position_at_end(done)

    def _emit_tile(self, builder: Any, tile: _Operands, rows: range, panels: range) -> None:
        def at(pointer: Any, index: int, stride: Any, offset: Any) -> Any:
            return builder.gep(pointer, [builder.add(builder.mul(_INT64(index), stride), offset)])

        outs = {
            (row, panel): at(tile.out, row, tile.out_stride, _INT64(panel * LANES))
            for row in rows
            for panel in panels
        }
        kind, k_per_step, emit_load_step, emit_step = self.arithmetic
        sums = {key: cgutils.alloca_once(builder, kind) for key in outs}
        for key, out in outs.items():
            builder.store(emit_load(builder, out) if self.accumulate else kind(None), sums[key])

        with cgutils.for_range(builder, builder.udiv(tile.k, _INT64(k_per_step))) as loop:
            offset = builder.mul(loop.index, _INT64(k_per_step * LANES))
            weights = {}
            for panel in panels:
                upcoming = builder.extract_value(tile.upcoming, panel)
                emit_prefetch(builder, builder.gep(upcoming, [offset]))
                pointer = builder.gep(builder.extract_value(tile.panels, panel), [offset])
                weights[panel] = emit_load_step(builder, pointer)
            for row in rows:
                x = emit_load(builder, at(tile.x, row, tile.x_stride, loop.index), kind.element)
                for panel in panels:
                    total = builder.load(sums[row, panel])
                    total = emit_step(builder, x, weights[panel], total)
                    builder.store(total, sums[row, panel])

        for key, out in outs.items():
            total = builder.load(sums[key])
            emit_store(builder, out, total if kind is FLOATS else builder.sitofp(total, FLOATS))


def emit_prefetch(builder: Any, pointer: Any) -> None:
    """A prefetch never faults, so the pointer may lie past the end of its array."""
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    for_reading, into_every_level, as_data = INT32(0), INT32(3), INT32(1)
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    builder.call(function, [address, for_reading, into_every_level, as_data])


@intrinsic
def prefetch(_: Any, pointer: Any) -> Definition:
    return define(types.void(pointer), emit_prefetch)


def _matmul(accumulate: bool) -> Any:
    """An intrinsic for `out = x @ panels`, or `out += ...`, whose arguments are `_Operands`."""
    floats, size = types.CPointer(types.float32), types.int64

    def multiply(
        _: Any,
        out: Any,
        out_stride: Any,
        x: Any,
        x_stride: Any,
        num_rows: Any,
        panels: Any,
        k: Any,
        upcoming: Any,
    ) -> Definition:
        signature = types.void(floats, size, x, size, size, panels, size, panels)
        return define(signature, Matmul(arithmetic_of(panels.dtype.dtype), accumulate).emit)

    return intrinsic(multiply)


multiply, multiply_add = _matmul(accumulate=False), _matmul(accumulate=True)
