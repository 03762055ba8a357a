import math

import numpy as np
import pytest
import torch

from tests.workers.kernels.samples import with_heads
from twinpool.workers.engine.step import KvSpan
from twinpool.workers.kernels.batch import Paging
from twinpool.workers.kernels.cpu.cache import PanelCache
from twinpool.workers.kernels.reference import SlotCache

CACHES = [
    pytest.param(PanelCache, id="panels"),
    pytest.param(lambda *a: SlotCache(*a, torch.float16, torch.device("cpu")), id="slots"),
    pytest.param(lambda *a: SlotCache(*a, torch.bfloat16, torch.device("cpu")), id="slots-bf16"),
    pytest.param(
        lambda *a: SlotCache(*a, torch.bfloat16, torch.device("cuda")),
        id="gpu",
        marks=pytest.mark.gpu,
    ),
]


@pytest.mark.parametrize("make_cache", CACHES)
@pytest.mark.parametrize(("head_dim", "block_size"), [(16, 16), (100, 16), (64, 48)])
def test_any_span_reads_back_what_other_spans_wrote(make_cache, head_dim, block_size):
    cache = make_cache(with_heads(6, 3, head_dim), Paging(8, block_size))
    cache.fill(math.nan)
    blocks = (5, 0, 7, 2, 3)
    kv = np.random.default_rng(0).integers(0, 0x7C00, (2, 2, 3, 70, head_dim), np.uint16)
    kv = torch.from_numpy(kv.view(np.uint8)).to(cache.gather(KvSpan(0, 0, 1, blocks)).device)
    for start, end in [(33, 70), (5, 6), (0, 5), (6, 33)]:
        cache.scatter(KvSpan(0, start, end, blocks), kv[:, :, :, start:end].contiguous())
    for start, end in [(0, 70), (15, 17), (16, 32), (69, 70)]:
        assert torch.equal(cache.gather(KvSpan(0, start, end, blocks)), kv[:, :, :, start:end])


@pytest.mark.parametrize("make_cache", CACHES)
@pytest.mark.parametrize("blocks", [(0, 8), (-1, 0), (0,)])
def test_a_span_outside_the_cache_is_refused(make_cache, blocks):
    cache = make_cache(with_heads(2, 2, 16), Paging(8, 16))
    with pytest.raises(ValueError, match="block"):
        cache.gather(KvSpan(0, 0, 17, blocks))
