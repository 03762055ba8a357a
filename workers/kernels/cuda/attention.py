# Triton reads a parameter's annotation as its type, so only the constants may have one.
# ruff: noqa: ANN001, ANN201
# mypy: disable-error-code="no-untyped-def"
"""Paged attention in Triton, for batches that mix prefill and decode.

A program takes one tile of a chunk's tokens and one KV head. Its rows are `[token, query head of
the group]`, so the heads of a group share each load of keys and values.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinpool.proto.model_shape import ModelShape
from twinpool.workers.kernels.batch import PAGE_SIZE

_MIN_DOT = 16  # the shortest side of a `tl.dot`


@triton.jit
def paged_attention(
    out,  # [row, head, dim]
    queries,  # [row, head, dim]
    keys,  # [slot, KV head, dim]
    values,  # [slot, KV head, dim]
    tiles,  # [tile, 4], from `Batch.tiles`
    pages,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SCALE: tl.constexpr,  # includes log2(e), for `exp2`
    PAGE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
):
    tile, kv_head = tiles + tl.program_id(0) * 4, tl.program_id(1)
    # Rows and pages stay in 64 bits: one layer's cache can pass 2**31 values.
    first_row, table = tl.load(tile), pages + tl.load(tile + 3)
    num_tokens, first_position = tl.load(tile + 1).to(tl.int32), tl.load(tile + 2).to(tl.int32)
    end = first_position + num_tokens

    rows, dims = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_DIMS)
    tokens = rows // GROUP_SIZE
    heads = ((first_row + tokens) * NUM_KV_HEADS + kv_head) * GROUP_SIZE + rows % GROUP_SIZE
    own = heads[:, None] * HEAD_DIM + dims[None, :]
    is_own = (tokens < num_tokens)[:, None] & (dims < HEAD_DIM)[None, :]
    query = tl.load(queries + own, mask=is_own, other=0.0)

    peak = tl.full([BLOCK_ROWS], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    sums = tl.zeros([BLOCK_ROWS, BLOCK_DIMS], tl.float32)
    for start in range(0, end, BLOCK_KEYS):
        positions = start + tl.arange(0, BLOCK_KEYS)
        page = tl.load(table + positions // PAGE, mask=positions < end, other=0)
        slots = page * PAGE + positions % PAGE
        cached = (slots[:, None] * NUM_KV_HEADS + kv_head) * HEAD_DIM + dims[None, :]
        # Slots past the end may hold NaN, which a weight of 0 would not hide: they are not read.
        is_written = (positions < end)[:, None] & (dims < HEAD_DIM)[None, :]
        key = tl.load(keys + cached, mask=is_written, other=0.0)
        value = tl.load(values + cached, mask=is_written, other=0.0)

        is_visible = positions[None, :] <= (first_position + tokens)[:, None]
        scores = tl.where(is_visible, tl.dot(query, tl.trans(key)) * SCALE, float("-inf"))
        # Every row sees position 0, so the peak is finite from the first block on.
        highest = tl.maximum(peak, tl.max(scores, axis=1))
        weights, decay = tl.exp2(scores - highest[:, None]), tl.exp2(peak - highest)
        total = total * decay + tl.sum(weights, axis=1)
        sums = tl.dot(weights.to(value.dtype), value, sums * decay[:, None])
        peak = highest

    tl.store(out + own, (sums / total[:, None]).to(out.dtype.element_ty), mask=is_own)


@dataclass(frozen=True)
class Tiling:
    """One compiled form of the kernel. A model has two: for decode alone, and for all else."""

    shape: ModelShape
    is_decode: bool

    @property
    def tokens_per_tile(self) -> int:
        return self._block_rows // self._group_size

    @property
    def constants(self) -> dict[str, float]:
        head_dim = self.shape.head_dim
        return {
            "NUM_KV_HEADS": self.shape.num_kv_heads,
            "GROUP_SIZE": self._group_size,
            "HEAD_DIM": head_dim,
            "SCALE": math.log2(math.e) / math.sqrt(head_dim),
            "PAGE": PAGE_SIZE,
            "BLOCK_ROWS": self._block_rows,
            "BLOCK_KEYS": 64 if head_dim <= 128 else 32,
            "BLOCK_DIMS": max(_MIN_DOT, triton.next_power_of_2(head_dim)),
        }

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 4 if self.shape.head_dim <= 128 else 8, "num_stages": 3}

    @property
    def _group_size(self) -> int:
        return self.shape.num_heads // self.shape.num_kv_heads

    @property
    def _block_rows(self) -> int:
        least: int = triton.next_power_of_2(self._group_size)
        return max(least, _MIN_DOT if self.is_decode else 64)


def attend(queries: Tensor, kv: Tensor, tiles: Tensor, pages: Tensor, tiling: Tiling) -> Tensor:
    """`queries` is `[row, head * dim]`, and `kv` one layer's `[K or V, slot, KV head, dim]`."""
    assert queries.is_contiguous()
    out = torch.empty_like(queries)
    keys, values = kv.unbind()
    paged_attention[len(tiles), tiling.shape.num_kv_heads](
        out, queries, keys, values, tiles, pages, **tiling.constants, **tiling.options
    )
    return out
