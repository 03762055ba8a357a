"""Sparse attention's indexer, which scores a token's context and chooses the top-k of it.

Every key is read back from the cache, and a score adds its heads in order, so the choice does not
depend on the batch.
"""

import math

from twinpool.workers.kernels.batch import PAGE_SIZE
from twinpool.workers.kernels.cpu.jit import F32, I64, Kernel, Stored
from twinpool.workers.kernels.cpu.matmul import multiply
from twinpool.workers.kernels.cpu.sampler import top_k
from twinpool.workers.kernels.cpu.vector import (
    LANES,
    cast_like,
    fma,
    load,
    maximum,
    splat,
    store,
    where_less,
)

_PREFETCH_AHEAD = 2  # pages


def scratch_bytes(num_heads: int, max_len: int) -> int:
    """A page's products with each head, and a score, an id and a rank for each position."""
    return 4 * num_heads * LANES + (4 + 8 + 8) * (max_len + PAGE_SIZE)


@Kernel
def select_tokens(
    row: int,
    dots: F32,
    selected: I64,  # [row, topk]: positions, in order
    topk: int,
    queries: F32,
    stride: int,
    head_weights: F32,
    weights_stride: int,
    tiles: I64,  # of one row each
    pages: I64,
    keys: Stored,
    num_heads: int,
    head_dim: int,
    padded_dim: int,
) -> None:
    """A row whose context is within `topk` attends to all of it, and so chooses nothing.

    The scores leave out the unit of an FP8 key, which is a power of two and changes no order.
    """
    count, table = tiles[4 * row + 2] + 1, pages + tiles[4 * row + 3]
    if count <= topk:
        return
    num_pages, page_size = -(-count // PAGE_SIZE), PAGE_SIZE * padded_dim
    scores, weights = dots + num_heads * LANES, head_weights + row * weights_stride
    for index in range(num_pages):
        page = keys + table[index] * page_size
        upcoming = keys + table[min(index + _PREFETCH_AHEAD, num_pages - 1)] * page_size
        multiply(
            dots, LANES, queries + row * stride, head_dim, num_heads, (page,), head_dim, (upcoming,)
        )
        total, highest = splat(0), splat(math.inf)
        for head in range(num_heads):
            total = fma(splat(weights[head]), maximum(splat(0), load(dots + head * LANES)), total)
        # A NaN ranks first, as in torch, so that there are always `topk` to choose.
        store(scores + index * PAGE_SIZE, where_less(total, highest, total, highest))
    ids = cast_like(selected, scores + num_pages * PAGE_SIZE)
    top_k(ids, scores, count, topk, ids + count)
    for index in range(topk):
        selected[row * topk + index] = ids[index]
