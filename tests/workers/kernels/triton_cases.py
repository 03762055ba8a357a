"""What the Triton kernel must get right, both in its interpreter and on a GPU."""

import math

import torch
from torch.testing import assert_close

from tests.workers.kernels.samples import PAGING, history_and_step, randn, with_heads
from twinpool.workers.kernels.cuda.ops import CudaOps
from twinpool.workers.kernels.reference import SlotCache, TorchOps
from twinpool.workers.model.rope import rope_table

HEADS = [(2, 2, 16), (4, 2, 32), (9, 3, 64), (7, 1, 80), (2, 1, 100), (20, 1, 128), (2, 1, 256)]
BATCHES = {
    "decode": [(0, 1), (15, 1), (64, 1), (150, 1)],
    "mixed": [(0, 1), (0, 70), (16, 1), (59, 23)],
}
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def check_attention(heads, batch, dtype, device):
    shape = with_heads(*heads)
    cache = SlotCache(shape, PAGING, dtype, torch.device(device))
    cache.fill(math.nan)
    rope = rope_table(shape.rope, shape.head_dim, 256).to(device)
    qkv = randn(256, (heads[0] + 2 * heads[1]) * heads[2]).to(device, dtype)
    for step in history_and_step(BATCHES[batch]):
        ops = CudaOps(shape, cache, rope, step)
        queries = ops.rotate_and_store(qkv[step.token_ids], 1)
    expected = TorchOps(shape, cache, rope, step).attend(queries, 1)
    assert_close(ops.attend(queries, 1), expected, rtol=0, atol=TOLERANCES[dtype])
