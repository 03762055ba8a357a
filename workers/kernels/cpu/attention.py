"""Rotary embedding, the write to the KV cache, and paged attention, for prefill and decode alike.

Softmax runs over spans of keys that are fixed by absolute position, and every key and value is
read back from the cache, so a row's bits do not depend on where its chunk began or ended.
"""

import math

from twinpool.workers.kernels.batch import PAGE_SIZE
from twinpool.workers.kernels.cpu.halves import emit_load_fp16, to_fp16
from twinpool.workers.kernels.cpu.jit import F32, I64, Bits16, Kernel, subroutine
from twinpool.workers.kernels.cpu.product import TILE_ROWS, product
from twinpool.workers.kernels.cpu.vector import (
    LANES,
    exp,
    first_lanes,
    largest,
    load,
    round_up,
    splat,
    store,
    sum_lanes,
)

TILE_TOKENS = TILE_ROWS  # so that a full tile is whole product tiles, for any size of group
_SPAN = 256
_SCORES_STRIDE = _SPAN + LANES  # not a power of two, which would crowd rows into one cache set
_PAGES_AHEAD = 2  # how far to prefetch

_multiply = product(emit_load_fp16)
_multiply_add = product(emit_load_fp16, accumulate=True)


@Kernel
def rotate_and_store(
    row: int,
    rotated: F32,
    queries: F32,
    queries_stride: int,
    qkv: F32,
    qkv_stride: int,
    positions: I64,
    slots: I64,
    rope: F32,
    keys: Bits16,
    values: Bits16,
    num_pages: int,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    padded_dim: int,
) -> None:
    source = qkv + row * qkv_stride
    angles = rope + positions[row] * head_dim
    for head in range(num_heads):
        target = queries + row * queries_stride + head * head_dim
        _rotate(target, source + head * head_dim, angles, head_dim // 2)

    page, offset = divmod(slots[row], PAGE_SIZE)
    for head in range(num_kv_heads):
        _rotate(rotated, source + (num_heads + head) * head_dim, angles, head_dim // 2)
        value = source + (num_heads + num_kv_heads + head) * head_dim
        start = (head * num_pages + page) * PAGE_SIZE * padded_dim
        for dim in range(head_dim):
            keys[start + dim * PAGE_SIZE + offset] = to_fp16(rotated[dim])
            values[start + (dim // LANES * PAGE_SIZE + offset) * LANES + dim % LANES] = to_fp16(
                value[dim]
            )


@subroutine
def _rotate(out: F32, x: F32, angles: F32, half: int) -> None:
    for at in range(half):
        cos, sin = angles[at], angles[half + at]
        first, second = x[at], x[half + at]
        out[at] = first * cos - second * sin
        out[half + at] = second * cos + first * sin


def attend_scratch_bytes(group_size: int, head_dim: int) -> int:
    return 4 * TILE_TOKENS * group_size * (2 * round_up(head_dim) + _SCORES_STRIDE + LANES + 1)


@Kernel
def attend(
    task: int,
    scratch: F32,
    out: F32,
    queries: F32,
    stride: int,
    tiles: I64,
    num_tiles: int,
    pages: I64,
    keys: Bits16,
    values: Bits16,
    num_pages: int,
    group_size: int,
    head_dim: int,
    padded_dim: int,
) -> None:
    """A task is a tile of tokens and one KV head. Its rows are `[token, head of the group]`."""
    kv_head, tile = task // num_tiles, tiles + task % num_tiles * 4
    first_row, num_tokens, first_position, table = tile[0], tile[1], tile[2], pages + tile[3]
    rows, end = num_tokens * group_size, first_position + num_tokens
    page_size, last_page = PAGE_SIZE * padded_dim, (end - 1) // PAGE_SIZE
    keys, values = keys + kv_head * num_pages * page_size, values + kv_head * num_pages * page_size
    origin = first_row * stride + kv_head * group_size * head_dim

    scaled = scratch  # [row, padded_dim]
    sums = scaled + rows * padded_dim  # [row, padded_dim]
    scores = sums + rows * padded_dim  # [row, _SCORES_STRIDE]
    totals = scores + rows * _SCORES_STRIDE  # [row, LANES]
    peaks = totals + rows * LANES  # [row]
    scale = splat(1 / math.sqrt(head_dim))
    for row in range(rows):
        query = queries + origin + row // group_size * stride + row % group_size * head_dim
        for at in range(0, padded_dim, LANES):
            store(scaled + row * padded_dim + at, load(query + at) * scale)
            store(sums + row * padded_dim + at, splat(0))
        store(totals + row * LANES, splat(0))
        peaks[row] = -math.inf

    for start in range(0, end, _SPAN):
        stop = min(start + _SPAN, end)
        for position in range(start, stop, PAGE_SIZE):
            index = position // PAGE_SIZE
            page = keys + table[index] * page_size
            upcoming = keys + table[min(index + _PAGES_AHEAD, last_page)] * page_size
            target = scores + (position - start)
            _multiply(
                target, _SCORES_STRIDE, scaled, padded_dim, rows, page, LANES, head_dim, upcoming
            )

        for row in range(rows):
            visible = min(stop, first_position + row // group_size + 1) - start
            if visible > 0:
                own = scores + row * _SCORES_STRIDE
                _soften(
                    own,
                    visible,
                    peaks + row,
                    totals + row * LANES,
                    sums + row * padded_dim,
                    padded_dim,
                )

        position = start
        while position < stop:
            # A row never touches a value that it may not see: a weight of 0 would not hide a NaN.
            row = max(0, position - first_position) * group_size
            count = max(1, min(PAGE_SIZE, first_position + 1 - position))
            index, offset = divmod(position, PAGE_SIZE)
            page = values + table[index] * page_size + offset * LANES
            upcoming = values + table[min(index + _PAGES_AHEAD, last_page)] * page_size
            weights = scores + row * _SCORES_STRIDE + (position - start)
            for at in range(0, padded_dim, LANES):
                _multiply_add(
                    sums + row * padded_dim + at,
                    padded_dim,
                    weights,
                    _SCORES_STRIDE,
                    rows - row,
                    page + at * PAGE_SIZE,
                    LANES,
                    count,
                    upcoming + at * PAGE_SIZE,
                )
            position += count

    for row in range(rows):
        target = out + origin + row // group_size * stride + row % group_size * head_dim
        total = sum_lanes(load(totals + row * LANES))
        for dim in range(head_dim):
            target[dim] = sums[row * padded_dim + dim] / total


@subroutine
def _soften(scores: F32, count: int, peak: F32, total: F32, sums: F32, padded_dim: int) -> None:
    """Turn one row's scores for a span into weights, and bring its running sums to their scale."""
    highest = max(peak[0], largest(scores, count))
    decay = exp(splat(peak[0] - highest))
    peak[0] = highest
    for at in range(0, padded_dim, LANES):
        store(sums + at, load(sums + at) * decay)
    running = load(total) * decay
    for at in range(0, count, LANES):
        weights = first_lanes(count - at, exp(load(scores + at) - splat(highest)), splat(0))
        store(scores + at, weights)
        running += weights
    store(total, running)
