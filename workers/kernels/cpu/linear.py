"""The linear layer and the embedding lookup, over a packed matrix.

A kernel serves a dense layer and an MoE layer's experts. It reads each matrix from a row of a
table, which `describe` writes.
"""

import math

from twinpool.workers.kernels.cpu import grouped
from twinpool.workers.kernels.cpu.formats import (
    FOUR_BITS,
    as_bytes,
    at_address,
    is_four_bit,
    upcast,
)
from twinpool.workers.kernels.cpu.jit import F32, I64, Kernel, Stored, subroutine
from twinpool.workers.kernels.cpu.matmul import TILE_ROWS, multiply
from twinpool.workers.kernels.cpu.packing import PAIR_WIDTH, PackedMatrix
from twinpool.workers.kernels.cpu.program import Value
from twinpool.workers.kernels.cpu.vector import (
    LANES,
    Vector,
    exp,
    fma,
    is_null,
    load,
    splat,
    store,
    where_less,
)

# A task multiplies a band of rows, which stays in the L2 cache, into a pair of panels.
BAND_ROWS = 48
_GROUPED_PREFETCH_BYTES = 6144

_SILU, _GELU_TANH, _SWIGLU_OAI = 1, 2, 3  # 0 stands for a matrix that is not gated
ACTIVATIONS = {"silu": _SILU, "gelu_tanh": _GELU_TANH, "swiglu_oai": _SWIGLU_OAI}
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)

# The words of a matrix in the table.
EXPERT, PANELS, K, SCALES, BIAS = range(5)
NUM_GROUPS, GROUP_STEPS, GROUP_SCALES, SCALE_FORMAT, UNIT, ZEROS, TABLE = range(5, 12)
_MATRIX_WORDS = 12


def describe(matrix: PackedMatrix, expert: int) -> list[Value]:
    words: list[Value] = [expert, matrix.panels, matrix.padded_k, matrix.scales, matrix.bias]
    if groups := matrix.groups:
        words += groups.count, groups.steps_per_group, groups.scales, groups.scale_format
        words += groups.unit, groups.zeros, groups.table
    return words + [None] * (_MATRIX_WORDS - len(words))


def scratch_bytes(matrix: PackedMatrix) -> int:
    num_groups = matrix.groups.count if matrix.groups else 0
    has_four_bits = matrix.panels.dtype == FOUR_BITS
    unpacked_bytes = grouped.unpacked_bytes(matrix.padded_k) if has_four_bits else 0
    return 4 * (BAND_ROWS * PAIR_WIDTH + num_groups * grouped.GROUP_WORDS) + unpacked_bytes


@Kernel
def linear(
    task: int,
    sums: F32,
    out: F32,
    out_stride: int,
    x: F32,
    x_stride: int,
    num_rows: int,
    starts: I64,  # of each expert's rows; null for a dense layer
    residual: F32,
    matrices: I64,
    like_panels: Stored,
    num_pairs: int,
    activation: int,
    limit: F32,
) -> None:
    index, pair = divmod(task, num_pairs)
    matrix, start, end = matrix_and_rows(index, num_rows, starts, matrices)
    k, scales = matrix[K], at_address(sums, matrix[SCALES])
    weights = at_address(like_panels, matrix[PANELS]) + pair * LANES * k
    panel_stride = num_pairs * LANES * k
    for first in range(start, end, BAND_ROWS):
        band, rows = x + first * x_stride, min(BAND_ROWS, end - first)
        ahead = prefetch_bytes(rows) // (2 if is_null(scales) else 1)
        multiply_pair(sums, PAIR_WIDTH, band, x_stride, rows, weights, k, ahead, panel_stride)
        rounded = at_address(sums, 0) if is_null(scales) else band
        target = out, out_stride, residual, first, rows, pair
        _finish(sums, *target, matrix, rounded, x_stride, activation, limit)


@Kernel
def grouped_linear(
    task: int,
    sums: F32,
    out: F32,
    out_stride: int,
    x: F32,
    x_stride: int,
    num_rows: int,
    starts: I64,
    residual: F32,
    matrices: I64,
    like_panels: Stored,
    num_pairs: int,
    activation: int,
    limit: F32,
) -> None:
    """As `linear`, for FP8 and 4-bit weights."""
    index, pair = divmod(task, num_pairs)
    matrix, start, end = matrix_and_rows(index, num_rows, starts, matrices)
    if start == end:
        return
    weights = at_address(like_panels, matrix[PANELS]) + pair * PAIR_WIDTH * matrix[K]
    upcoming = weights + _GROUPED_PREFETCH_BYTES // (4 if is_four_bit(weights) else 1)
    groups, table = sums + BAND_ROWS * PAIR_WIDTH, as_bytes(matrix[TABLE])
    scales = as_bytes(matrix[GROUP_SCALES]), matrix[SCALE_FORMAT]
    unit, zeros = at_address(sums, matrix[UNIT])[0], as_bytes(matrix[ZEROS])
    grouped.expand_groups(groups, pair, matrix[NUM_GROUPS], *scales, unit, zeros, table)
    unpacked = groups + matrix[NUM_GROUPS] * grouped.GROUP_WORDS
    for first in range(start, end, BAND_ROWS):
        band, rows = x + first * x_stride, min(BAND_ROWS, end - first)
        pair_of_panels = weights, matrix[K], matrix[GROUP_STEPS], groups, table
        grouped.multiply(sums, band, x_stride, rows, *pair_of_panels, upcoming, unpacked)
        rounded = band if is_four_bit(weights) else at_address(sums, 0)
        target = out, out_stride, residual, first, rows, pair
        _finish(sums, *target, matrix, rounded, x_stride, activation, limit)


@subroutine
def multiply_pair(
    out: F32,
    out_stride: int,
    x: F32,
    x_stride: int,
    num_rows: int,
    panel: Stored,
    k: int,
    ahead: int,  # how many values ahead to prefetch
    panel_stride: int,  # from the pair's first panel to its second
) -> None:
    panels = panel, panel + panel_stride
    multiply(out, out_stride, x, x_stride, num_rows, panels, k, (panel + ahead, panels[1] + ahead))


@subroutine
def prefetch_bytes(num_rows: int) -> int:
    """How far ahead to prefetch a panel. Further pays as the arithmetic becomes the slower."""
    return 1024 if num_rows <= 2 else 2048 if num_rows < TILE_ROWS else 4096


@subroutine
def matrix_and_rows(index: int, num_rows: int, starts: I64, matrices: I64) -> tuple[I64, int, int]:
    """`index` counts a dense layer's bands, or the experts in the table."""
    if is_null(starts):
        return matrices, index * BAND_ROWS, min((index + 1) * BAND_ROWS, num_rows)
    matrix = matrices + index * _MATRIX_WORDS
    return matrix, starts[matrix[EXPERT]], starts[matrix[EXPERT] + 1]


@subroutine
def _finish(
    sums: F32,
    out: F32,
    out_stride: int,
    residual: F32,
    first_row: int,
    rows: int,
    pair: int,
    matrix: I64,
    rounded: F32,  # the band's inputs if they are from `round_rows`, or else null
    x_stride: int,
    activation: int,
    limit: F32,
) -> None:
    """Apply the scales, the bias and the activation to a band's sums, and add the residual."""
    scales, bias = at_address(sums, matrix[SCALES]), at_address(sums, matrix[BIAS])
    left_scale = right_scale = splat(1)
    if not is_null(scales):
        left_scale = load(scales + pair * PAIR_WIDTH)
        right_scale = load(scales + pair * PAIR_WIDTH + LANES)
    for row in range(rows):
        left, right = load(sums + row * PAIR_WIDTH), load(sums + row * PAIR_WIDTH + LANES)
        if not is_null(rounded):
            own = splat(rounded[(row + 1) * x_stride - 1])
            left *= left_scale * own
            right *= right_scale * own
        if not is_null(bias):
            left += load(bias + pair * PAIR_WIDTH)
            right += load(bias + pair * PAIR_WIDTH + LANES)
        at = (first_row + row) * out_stride + pair * (LANES if activation else PAIR_WIDTH)
        if activation:
            left = _activate(left, right, activation, limit)
        else:
            _store_sum(out, residual, at + LANES, right)
        _store_sum(out, residual, at, left)


@subroutine
def _activate(gate: Vector, up: Vector, activation: int, limit: F32) -> Vector:
    """Each is `gate * sigmoid(logit) * up`, since `(1 + tanh(z)) / 2` is `sigmoid(2 z)`."""
    logit = gate
    if activation == _GELU_TANH:
        logit = gate * fma(gate * gate, splat(0.044715 * _GELU_SLOPE), splat(_GELU_SLOPE))
    elif activation == _SWIGLU_OAI:
        high, low = splat(limit[0]), splat(-limit[0])
        gate = where_less(high, gate, high, gate)
        up = where_less(high, up, high, where_less(up, low, low, up)) + splat(1)
        logit = gate * splat(1.702)
    return gate / (splat(1) + exp(splat(0) - logit)) * up


@subroutine
def _store_sum(out: F32, residual: F32, at: int, value: Vector) -> None:
    store(out + at, value if is_null(residual) else value + load(residual + at))


@Kernel
def embed(
    row: int,
    scratch: F32,
    out: F32,
    out_stride: int,
    token_ids: I64,
    panels: Stored,
    k: int,
    num_pairs: int,
) -> None:
    """Reads a packed matrix, so that a tied head and embedding are stored once."""
    panel, lane = _panel_and_lane(token_ids[row], num_pairs)
    for at in range(k):
        store(scratch, upcast(panels + (panel * k + at) * LANES))
        out[row * out_stride + at] = scratch[lane]


@Kernel
def embed_int8(
    row: int,
    scratch: F32,
    out: F32,
    out_stride: int,
    token_ids: I64,
    panels: Stored,
    k: int,
    num_pairs: int,
    scales: F32,
) -> None:
    panel, lane = _panel_and_lane(token_ids[row], num_pairs)
    column, scale = panels + panel * k * LANES + 2 * lane, scales[token_ids[row]]
    for at in range(k):
        out[row * out_stride + at] = column[at // 2 * 2 * LANES + at % 2] * scale


@subroutine
def _panel_and_lane(output: int, num_pairs: int) -> tuple[int, int]:
    pair, column = divmod(output, PAIR_WIDTH)
    return column // LANES * num_pairs + pair, column % LANES
