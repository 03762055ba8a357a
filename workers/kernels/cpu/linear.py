"""Matrices packed into panels, the linear layer over them, and the lookup of one of their rows."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from twinpool.workers.kernels.cpu.halves import emit_load_bf16, emit_load_fp16, from_bf16, from_fp16
from twinpool.workers.kernels.cpu.jit import F32, I64, Bits16, Kernel, subroutine
from twinpool.workers.kernels.cpu.pages import Arena
from twinpool.workers.kernels.cpu.product import product
from twinpool.workers.kernels.cpu.vector import (
    LANES,
    Vector,
    exp,
    is_null,
    load,
    round_up,
    splat,
    store,
)

# A task multiplies a band of rows, which stays in the L2 cache, into a pair of panels.
BAND_ROWS = 48
PAIR_WIDTH = 2 * LANES
LINEAR_SCRATCH_BYTES = BAND_ROWS * PAIR_WIDTH * 4
_PREFETCH_AHEAD = 512  # values

_multiply_bf16 = product(emit_load_bf16, num_panels=2)
_multiply_fp16 = product(emit_load_fp16, num_panels=2)


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    """Padded with zeros to whole pairs. If gated, a pair is 16 gates and their 16 partners."""

    panels: NDArray[np.uint16]  # [pair, 2, depth, 16]
    bias: NDArray[np.float32] | None  # [pair * 32]
    width: int
    depth: int
    is_bf16: bool
    gated: bool


class Packer:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._arena = Arena()

    def __call__(
        self, weight: Tensor, bias: Tensor | None = None, gated: bool = False
    ) -> PackedMatrix:
        is_bf16 = self._dtype == torch.bfloat16
        source = _in_pairs(weight.to(self._dtype).view(torch.int16), gated).transpose(2, 3)
        panels = self._arena.allocate(tuple(source.shape), np.uint16)
        target = torch.from_numpy(panels.view(np.int16))
        if is_bf16:  # in the order that `emit_load_bf16` undoes
            target[..., 0::2], target[..., 1::2] = source.chunk(2, dim=-1)
        else:
            target.copy_(source)
        if bias is not None:
            bias = _in_pairs(bias.to(torch.float32, copy=True).unsqueeze(1), gated).flatten()
        return PackedMatrix(
            panels,
            bias=None if bias is None else bias.numpy(),
            width=len(weight) // 2 if gated else len(weight),
            depth=weight.shape[1],
            is_bf16=is_bf16,
            gated=gated,
        )


def _in_pairs(rows: Tensor, gated: bool) -> Tensor:
    """`[out, depth]` as `[pair, 2, 16, depth]`."""
    depth = rows.shape[1]
    parts = rows.view(2 if gated else 1, -1, depth)
    padding = round_up(parts.shape[1], LANES if gated else PAIR_WIDTH) - parts.shape[1]
    if padding:
        parts = torch.nn.functional.pad(parts, (0, 0, 0, padding))
    if gated:
        return parts.view(2, -1, LANES, depth).transpose(0, 1)
    return parts.view(-1, 2, LANES, depth)


@Kernel
def linear(
    task: int,
    sums: F32,
    out: F32,
    out_stride: int,
    x: F32,
    x_stride: int,
    num_rows: int,
    residual: F32,
    panels: Bits16,
    bias: F32,
    num_pairs: int,
    depth: int,
    is_bf16: int,
    gated: int,
) -> None:
    first_row, pair = task // num_pairs * BAND_ROWS, task % num_pairs
    rows = min(BAND_ROWS, num_rows - first_row)
    band = x + first_row * x_stride
    weights = panels + pair * PAIR_WIDTH * depth
    upcoming = weights + _PREFETCH_AHEAD
    if is_bf16:
        _multiply_bf16(sums, PAIR_WIDTH, band, x_stride, rows, weights, depth, upcoming)
    else:
        _multiply_fp16(sums, PAIR_WIDTH, band, x_stride, rows, weights, depth, upcoming)

    for row in range(rows):
        left, right = load(sums + row * PAIR_WIDTH), load(sums + row * PAIR_WIDTH + LANES)
        if not is_null(bias):
            left += load(bias + pair * PAIR_WIDTH)
            right += load(bias + pair * PAIR_WIDTH + LANES)
        at = (first_row + row) * out_stride + pair * (LANES if gated else PAIR_WIDTH)
        if gated:
            left = left / (splat(1) + exp(splat(0) - left)) * right
        else:
            _store_sum(out, residual, at + LANES, right)
        _store_sum(out, residual, at, left)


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
    panels: Bits16,
    depth: int,
    is_bf16: int,
) -> None:
    """Reads a packed matrix, so that a tied head and embedding are stored once."""
    panel, lane = divmod(token_ids[row], LANES)
    if is_bf16:
        lane = lane % (LANES // 2) * 2 + lane // (LANES // 2)
    column = panels + panel * depth * LANES + lane
    for at in range(depth):
        bits = column[at * LANES]
        out[row * out_stride + at] = from_bf16(bits) if is_bf16 else from_fp16(bits)
