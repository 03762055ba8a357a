"""Paged attention, for prefill and decode alike.

Softmax runs over spans of keys that are fixed by absolute position, and every key and value is
read back from the cache, so a row's bits do not depend on where its chunk began or ended. No
value before the window of a tile's first token is read, so they do not depend on whether the blocks
that have left the window were freed, either.

In sparse attention a tile is one token. Its chosen latents are gathered into scratch memory, a span
at a time, and it attends to them as if they were its whole context.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from twinpool.workers.kernels.batch import PAGE_SIZE
from twinpool.workers.kernels.cpu.formats import unit
from twinpool.workers.kernels.cpu.jit import F32, I64, Kernel, Stored, subroutine
from twinpool.workers.kernels.cpu.matmul import TILE_ROWS, multiply, multiply_add
from twinpool.workers.kernels.cpu.vector import (
    INT32,
    LANES,
    Definition,
    cast_like,
    define,
    emit_load,
    emit_shuffle,
    emit_store,
    exp,
    first_lanes,
    is_null,
    largest,
    load,
    splat,
    store,
    sum_lanes,
)

TILE_TOKENS = TILE_ROWS  # so that a full tile is whole matmul tiles, for any size of group
_SPAN = 256
# Scores are computed for pairs of pages, so they may end one page past the span. That page also
# keeps the stride from being a power of two, which would crowd rows into one cache set.
_SCORES_STRIDE = _SPAN + PAGE_SIZE
_PANEL_SIZE = PAGE_SIZE * LANES  # of values
_LOWEST = -3e38  # finite, so that a span that a row cannot see changes nothing
_PREFETCH_AHEAD = 2 * PAGE_SIZE  # positions


@Kernel
def attend(
    task: int,
    scratch: F32,
    out: F32,
    out_stride: int,
    queries: F32,
    stride: int,
    tiles: I64,
    num_tiles: int,
    pages: I64,
    keys: Stored,
    values: Stored,  # null for a latent, whose first `value_dim` dimensions are its value
    head_stride: int,  # in the cache; 0 if all the groups share one head
    group_size: int,
    head_dim: int,
    padded_dim: int,
    value_dim: int,
    window: int,
    factors: F32,  # the scores' scale, and their soft cap
    sinks: F32,  # if any
    selected: I64,  # for sparse attention: [row, topk] positions
    topk: int,
    gathered_pages: I64,  # from `gathered_page_table`
) -> None:
    """A task is one tile of `Batch.tiles` and one group of query heads."""
    group, entry = task // num_tiles, tiles + task % num_tiles * 4
    first_row, num_tokens, first_position, table = entry[0], entry[1], entry[2], pages + entry[3]
    is_latent, keys = is_null(values), keys + group * head_stride
    is_sparse, cache, cache_table = 0 < topk <= first_position, keys, table
    if is_sparse:
        keys, scratch = cast_like(cache, scratch), scratch + _SPAN * padded_dim // 2
        first_position, table = topk - 1, gathered_pages
    tile = _lay_out(scratch, num_tokens, first_position, table, group_size, head_dim, padded_dim)
    values = keys if is_latent else values + group * head_stride

    scale, cap = splat(unit(keys) * factors[0]), factors[1]
    for row in range(tile.rows):
        head = group * group_size + row % group_size
        query = queries + (first_row + row // group_size) * stride + head * head_dim
        for at in range(0, padded_dim, LANES):
            store(tile.queries + row * padded_dim + at, load(query + at) * scale)
            store(tile.sums + row * padded_dim + at, splat(0))
        store(tile.totals + row * LANES, splat(0))
        tile.peaks[row] = _LOWEST
        if not is_null(sinks):  # the softmax begins with a key that has no value
            tile.peaks[row], tile.totals[row * LANES] = max(sinks[head], _LOWEST), 1

    earliest = max(0, first_position + 1 - window) if window else 0
    for start in range(earliest - earliest % _SPAN, tile.end, _SPAN):
        first, stop = max(start, earliest), min(start + _SPAN, tile.end)
        if is_sparse:
            chosen = selected + first_row * topk + start
            _gather(keys, cache, cache_table, chosen, stop - start, padded_dim)
        _score(tile, keys, start, first, stop)
        if cap:
            _apply_softcap(tile, stop - start, cap)
        if window:
            _mask_window(tile, start, stop, window)
        _online_softmax(tile, start, stop)
        _add_values(tile, values, is_latent, start, first, stop)

    for row in range(tile.rows):
        head = group * group_size + row % group_size
        target = out + (first_row + row // group_size) * out_stride + head * value_dim
        total = sum_lanes(load(tile.totals + row * LANES)) / unit(values)
        for dim in range(value_dim):
            target[dim] = tile.sums[row * padded_dim + dim] / total


class _Tile(NamedTuple):
    """A task's sizes and scratch memory. Its rows are `[token, query head of the group]`."""

    rows: int
    first_position: int
    end: int
    table: I64  # of pages
    group_size: int
    head_dim: int
    padded_dim: int
    transposed: F32  # room for a page of latents
    queries: F32  # [row, padded_dim], scaled
    sums: F32  # [row, padded_dim]: the weighted sums of values
    scores: F32  # [row, _SCORES_STRIDE]: of one span, and then its weights
    totals: F32  # [row, LANES]: of the weights
    peaks: F32  # [row]: the highest score so far, which has a weight of 1


def attend_scratch_bytes(group_size: int, padded_dim: int, is_sparse: bool) -> int:
    each_row = 2 * padded_dim + _SCORES_STRIDE + LANES + 1
    gathered = 2 * _SPAN * padded_dim if is_sparse else 0
    return gathered + 4 * (PAGE_SIZE * padded_dim + TILE_TOKENS * group_size * each_row)


def gathered_page_table(topk: int) -> NDArray[np.int64]:
    """Each span of the chosen tokens is gathered into the same pages."""
    return np.arange(-(-topk // PAGE_SIZE), dtype=np.int64) % (_SPAN // PAGE_SIZE)


@subroutine
def _gather(
    target: Stored, cache: Stored, table: I64, positions: I64, count: int, padded_dim: int
) -> None:
    size = PAGE_SIZE * padded_dim
    for index in range(count):
        page, offset = divmod(positions[index], PAGE_SIZE)
        source = cache + table[page] * size + offset
        column = target + index // PAGE_SIZE * size + index % PAGE_SIZE
        for at in range(0, size, PAGE_SIZE):
            column[at] = source[at]


@subroutine
def _lay_out(
    scratch: F32,
    num_tokens: int,
    first: int,
    table: I64,
    group_size: int,
    head_dim: int,
    padded_dim: int,
) -> _Tile:
    rows = num_tokens * group_size
    queries = scratch + PAGE_SIZE * padded_dim
    sums = queries + rows * padded_dim
    scores = sums + rows * padded_dim
    totals = scores + rows * _SCORES_STRIDE
    sizes = (rows, first, first + num_tokens, table, group_size, head_dim, padded_dim)
    return _Tile(*sizes, scratch, queries, sums, scores, totals, totals + rows * LANES)


@subroutine
def _page(tile: _Tile, cache: Stored, position: int) -> Stored:
    """The page that holds `position`, or the tile's last."""
    page = tile.table[min(position, tile.end - 1) // PAGE_SIZE]
    return cache + page * PAGE_SIZE * tile.padded_dim


@subroutine
def _two_pages(tile: _Tile, cache: Stored, position: int) -> tuple[Stored, Stored]:
    return _page(tile, cache, position), _page(tile, cache, position + PAGE_SIZE)


@subroutine
def _score(tile: _Tile, keys: Stored, start: int, first: int, stop: int) -> None:
    """Compute scores for pairs of whole pages, which share a query's loads if registers allow.

    The scores of slots that a row may not see are dropped later.
    """
    queries, stride, k = tile.queries, tile.padded_dim, tile.head_dim
    for position in range(first - first % PAGE_SIZE, stop, 2 * PAGE_SIZE):
        pages = _two_pages(tile, keys, position)
        upcoming = _two_pages(tile, keys, position + _PREFETCH_AHEAD)
        scores = tile.scores + (position - start)
        multiply(scores, _SCORES_STRIDE, queries, stride, tile.rows, pages, k, upcoming)


@subroutine
def _apply_softcap(tile: _Tile, count: int, cap: float) -> None:
    """`cap * tanh(score / cap)`."""
    for row in range(tile.rows):
        scores = tile.scores + row * _SCORES_STRIDE
        for at in range(0, count, LANES):
            exps = exp(load(scores + at) * splat(2 / cap))
            store(scores + at, splat(cap) - splat(2 * cap) / (exps + splat(1)))


@subroutine
def _mask_window(tile: _Tile, start: int, stop: int, window: int) -> None:
    """Mask the keys before each row's window, whose scores may not even have been computed."""
    for row in range(tile.rows):
        earliest = tile.first_position + row // tile.group_size + 1 - window
        for at in range(min(earliest, stop) - start):
            tile.scores[row * _SCORES_STRIDE + at] = -math.inf


@subroutine
def _online_softmax(tile: _Tile, start: int, stop: int) -> None:
    """Turn a span's scores into weights, and bring the running sums to the same scale."""
    for row in range(max(0, start - tile.first_position) * tile.group_size, tile.rows):
        visible = min(stop, tile.first_position + row // tile.group_size + 1) - start
        scores, sums = tile.scores + row * _SCORES_STRIDE, tile.sums + row * tile.padded_dim
        peak = max(tile.peaks[row], largest(scores, visible))
        decay = exp(splat(tile.peaks[row] - peak))
        tile.peaks[row] = peak
        for at in range(0, tile.padded_dim, LANES):
            store(sums + at, load(sums + at) * decay)
        total = load(tile.totals + row * LANES) * decay
        for at in range(0, visible, LANES):
            weights = exp(load(scores + at) - splat(peak))
            if visible - at < LANES:
                weights = first_lanes(visible - at, weights, splat(0))
            store(scores + at, weights)
            total += weights
        store(tile.totals + row * LANES, total)


@subroutine
def _add_values(
    tile: _Tile, values: Stored, is_latent: bool, start: int, first: int, stop: int
) -> None:
    """Add a span's values by their weights: whole pages while all rows see them, then singly.

    A row never touches a value that comes after it, as a weight of 0 would not hide a NaN.
    """
    stride = tile.padded_dim
    position = first
    while position < stop:
        first_row = max(0, position - tile.first_position) * tile.group_size
        rows = tile.rows - first_row
        offset = position % PAGE_SIZE
        count = max(1, min(PAGE_SIZE - offset, tile.first_position + 1 - position))
        weights = tile.scores + first_row * _SCORES_STRIDE + (position - start)
        page = _page(tile, values, position)
        page = (_as_values(tile, page) if is_latent else page) + offset * LANES
        ahead = _page(tile, values, position + _PREFETCH_AHEAD)
        for dim in range(0, stride, 2 * LANES):
            operands = tile.sums + first_row * stride + dim, stride, weights, _SCORES_STRIDE, rows
            panel, upcoming = page + dim * PAGE_SIZE, ahead + dim * PAGE_SIZE
            if dim + LANES < stride:
                pair = panel, panel + _PANEL_SIZE
                multiply_add(*operands, pair, count, (upcoming, upcoming + _PANEL_SIZE))
            else:
                multiply_add(*operands, (panel,), count, (upcoming,))
        position += count


@subroutine
def _as_values(tile: _Tile, keys: Stored) -> Stored:
    """A copy of a page of keys, in the layout of values."""
    copy = cast_like(keys, tile.transposed)
    for at in range(0, tile.padded_dim * PAGE_SIZE, _PANEL_SIZE):
        _transpose(copy + at, keys + at)
    return copy


@intrinsic
def _transpose(_: Any, target: Any, panel: Any) -> Definition:
    """Of 16 by 16 values."""
    kind, half = ir.VectorType(ir.IntType(panel.dtype.bitwidth), LANES), LANES // 2
    interleaved = [lane // 2 + lane % 2 * LANES for lane in range(LANES)]

    def emit(builder: Any, target: Any, panel: Any) -> None:
        offsets = [[INT32(row * LANES)] for row in range(LANES)]
        rows = [emit_load(builder, builder.gep(panel, offset), kind) for offset in offsets]
        # Each round rotates the 8 bits of a value's row and column by one.
        for _ in range(4):
            rows = [
                emit_shuffle(builder, upper, lower, [lane + shift for lane in interleaved])
                for upper, lower in zip(rows[:half], rows[half:], strict=True)
                for shift in (0, half)
            ]
        for offset, row in zip(offsets, rows, strict=True):
            emit_store(builder, builder.gep(target, offset), row)

    return define(types.void(target, panel), emit)
