import math

import numpy as np
import pytest
import torch

from tests.workers.kernels.samples import with_heads
from twinpool.workers.engine.step import KvSpan, Scatter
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

    def piece(start, end):
        return Scatter(KvSpan(0, start, end, blocks), kv[:, :, :, start:end].tobytes())

    for write in (piece(33, 70), piece(5, 6), piece(0, 5), piece(6, 33)):
        cache.scatter(write.span, write.data)
    for read in (piece(0, 70), piece(15, 17), piece(16, 32), piece(69, 70), piece(9, 9)):
        assert cache.gather(read.span) == read.data


@pytest.mark.parametrize("make_cache", CACHES)
@pytest.mark.parametrize("blocks", [(0, 8), (-1, 0), (0,)])
def test_a_span_outside_the_cache_is_refused(make_cache, blocks):
    cache = make_cache(with_heads(2, 2, 16), Paging(8, 16))
    with pytest.raises(ValueError, match="block"):
        cache.gather(KvSpan(0, 0, 17, blocks))
