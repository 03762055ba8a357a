"""Matmuls whose sum over K is kept in equal segments, as if each were a tensor-parallel rank's.

A row of results is `[pair of panels, segment, 32]`. The weights are in 16 bits, and not gated.
"""

from twinpool.workers.kernels.cpu.formats import at_address
from twinpool.workers.kernels.cpu.jit import F32, I64, Kernel, Stored
from twinpool.workers.kernels.cpu.linear import (
    BAND_ROWS,
    BIAS,
    PANELS,
    K,
    matrix_and_rows,
    multiply_pair,
    prefetch_bytes,
)
from twinpool.workers.kernels.cpu.packing import PAIR_WIDTH
from twinpool.workers.kernels.cpu.vector import LANES, is_null, load, store


@Kernel
def linear(
    task: int,
    scratch: F32,
    out: F32,
    out_stride: int,
    x: F32,
    x_stride: int,
    num_rows: int,
    starts: I64,
    earlier: F32,  # if any: segments to add, which are laid out like `out`
    matrices: I64,
    like_panels: Stored,
    num_pairs: int,
    num_segments: int,
) -> None:
    """As `linear.linear`. The bias joins the first segment."""
    index, pair = divmod(task, num_pairs)
    matrix, start, end = matrix_and_rows(index, num_rows, starts, matrices)
    whole_k, bias, width = matrix[K], at_address(out, matrix[BIAS]), num_segments * PAIR_WIDTH
    apart = num_pairs * LANES * whole_k
    for first in range(start, end, BAND_ROWS):
        rows, k = min(BAND_ROWS, end - first), whole_k // num_segments
        panels = at_address(like_panels, matrix[PANELS]) + pair * LANES * whole_k
        ahead = prefetch_bytes(rows) // 2
        corner = first * out_stride + pair * width
        for segment in range(num_segments):
            target, source = out + corner + segment * PAIR_WIDTH, x + first * x_stride + segment * k
            own = panels + segment * k * LANES
            multiply_pair(target, out_stride, source, x_stride, rows, own, k, ahead, apart)
        for row in range(corner, corner + rows * out_stride, out_stride):
            if not is_null(bias):
                for at in range(0, PAIR_WIDTH, LANES):
                    store(
                        out + row + at, load(out + row + at) + load(bias + pair * PAIR_WIDTH + at)
                    )
            if not is_null(earlier):
                for at in range(row, row + width, LANES):
                    store(out + at, load(out + at) + load(earlier + at))


@Kernel
def add_segments(
    row: int,
    terms: F32,  # [segment, 16]
    out: F32,
    out_stride: int,
    x: F32,
    stride: int,
    residual: F32,  # if any. It joins the first segment
    width: int,
    num_segments: int,  # a power of two
) -> None:
    """Add neighbours, then neighbouring sums, and so on."""
    for column in range(0, width, LANES):
        pair, offset = divmod(column, PAIR_WIDTH)
        source = x + row * stride + pair * num_segments * PAIR_WIDTH + offset
        for segment in range(num_segments):
            store(terms + segment * LANES, load(source + segment * PAIR_WIDTH))
        if not is_null(residual):
            store(terms, load(terms) + load(residual + row * out_stride + column))
        count = num_segments
        while count > 1:
            count //= 2
            for at in range(0, count * LANES, LANES):
                store(terms + at, load(terms + 2 * at) + load(terms + 2 * at + LANES))
        store(out + row * out_stride + column, load(terms))
