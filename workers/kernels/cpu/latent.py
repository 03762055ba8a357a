"""The two matmuls by which latent attention (MLA) runs directly on the cached latent.

A head's key is `to_keys @ latent`, so its score is `(query @ to_keys) . latent`; and `to_values`
may be applied after the weighted sum as well as before. So each head's query is taken into the
latent's space, attention treats the latent as one KV head, and its result is taken back out.
"""

import torch
from torch import Tensor

from twinpool.workers.kernels.cpu.jit import F32, Kernel, Stored
from twinpool.workers.kernels.cpu.linear import multiply_pair
from twinpool.workers.kernels.cpu.packing import PAIR_WIDTH, PackedMatrix, Packer

BAND_ROWS = 48
SCRATCH_BYTES = BAND_ROWS * PAIR_WIDTH * 4
_PREFETCH_AHEAD = 512  # values


def pack_heads(pack: Packer, weights: Tensor) -> PackedMatrix:
    """`[head, n, k]` as one matrix, in which each head begins a pair of panels."""
    padding = -weights.shape[1] % PAIR_WIDTH
    return pack(torch.nn.functional.pad(weights, (0, 0, 0, padding)).flatten(0, 1).contiguous())


@Kernel
def multiply_heads(
    task: int,
    sums: F32,
    out: F32,  # [row, head, n + num_copied]
    out_stride: int,
    x: F32,  # [row, head, k + num_copied]
    x_stride: int,
    num_rows: int,
    panels: Stored,
    num_heads: int,
    n: int,
    k: int,
    num_copied: int,
) -> None:
    """A task multiplies a band of rows by one head's matrix, and copies what follows them."""
    first_row, head = task // num_heads * BAND_ROWS, task % num_heads
    rows = min(BAND_ROWS, num_rows - first_row)
    source = x + first_row * x_stride + head * (k + num_copied)
    target = out + first_row * out_stride + head * (n + num_copied)
    half = (n + -n % PAIR_WIDTH) // 2 * k  # of a head's weights
    apart = num_heads * half
    for column in range(0, n, PAIR_WIDTH):
        weights = panels + head * half + column // 2 * k
        multiply_pair(sums, PAIR_WIDTH, source, x_stride, rows, weights, k, _PREFETCH_AHEAD, apart)
        for row in range(rows):
            for at in range(min(PAIR_WIDTH, n - column)):
                target[row * out_stride + column + at] = sums[row * PAIR_WIDTH + at]
    for row in range(rows):
        for at in range(num_copied):
            target[row * out_stride + n + at] = source[row * x_stride + k + at]
