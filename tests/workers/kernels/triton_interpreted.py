"""Tests that `test_triton.py` runs in a process of their own, with Triton's interpreter on.

Triton chooses between its interpreter and its compiler as it is imported. bf16 is left out, as
the interpreter's `tl.dot` gets it wrong.
"""

import math
from dataclasses import replace

import pytest
import torch

from tests.tiny_models import save_tiny_llama
from tests.workers.kernels.triton_cases import BATCHES, HEADS, check_attention
from tests.workers.model import driver
from twinpool.proto.errors import StartupError
from twinpool.proto.settings import TransferSettings
from twinpool.workers.model import runner
from twinpool.workers.model.cuda_backend import CONTEXT_BYTES, CudaBackend
from twinpool.workers.model.memory import block_bytes

MIB = 1 << 20
TRANSFER = TransferSettings(staging_bytes=4 * MIB, max_groups=1)  # 10 MiB, and 100 for the group


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("heads", HEADS)
def test_attention_over_a_poisoned_cache_matches_the_reference(heads, batch, dtype):
    check_attention(heads, batch, dtype, "cpu")


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts the CUDA backend on CPU tensors, as if a step took 100 MiB of a 4 GiB GPU."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (3000 * MIB, 4096 * MIB))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: None)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 7 * MIB)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda device: 107 * MIB)
    monkeypatch.setattr(
        runner,
        "_start_backend",
        lambda settings, on_progress, group: CudaBackend(
            settings, on_progress, torch.device("cpu"), group
        ),
    )
    folder = save_tiny_llama(tmp_path, attention_bias=True)

    def start(memory_share=1.0, **engine):
        small = {"dtype": "float16", "max_num_batched_tokens": 24, "max_num_seqs": 4}
        settings = driver.settings_for(folder, device="cuda", **small | engine)
        settings = replace(settings, memory_share=memory_share, transfer=TRANSFER)
        return runner.ModelRunner(settings), settings

    return start


def test_the_whole_cuda_backend_agrees_with_transformers(start):
    model, settings = start(block_size=32)
    model.cache.fill(math.nan)
    streams = [
        driver.Stream(0, driver.random_ids(70), (5, 2, 9)),
        driver.Stream(1, driver.random_ids(3, seed=1), (4,)),
    ]
    driver.generate(model, streams, num_samples=5, chunk_size=30)
    for stream in streams:
        driver.assert_agrees_with_transformers(settings.checkpoint.folder, stream, tolerance=0.05)


def test_the_cache_takes_what_this_process_leaves_of_its_share(start):
    model, settings = start(0.5, gpu_memory_utilization=0.5, num_blocks=None, max_num_seqs=999)
    assert model.num_blocks * block_bytes(settings) == (1024 - 100 - 110) * MIB - CONTEXT_BYTES


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"memory_share": 0.1}, "not enough GPU memory"),
        ({"num_blocks": 10**6}, r"needs 3\.8 GiB, and 2\.6 GiB is left"),
    ],
)
def test_too_little_gpu_memory_is_refused(start, changes, message):
    with pytest.raises(StartupError, match=message):
        start(**changes)


def test_running_out_of_gpu_memory_at_the_start_is_one_line(start, monkeypatch):
    def fail(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(CudaBackend, "compute", fail)
    with pytest.raises(StartupError, match=r"may use 3\.6 GiB, and 2\.9 GiB was free"):
        start()
