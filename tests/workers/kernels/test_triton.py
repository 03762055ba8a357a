# ruff: noqa: E402
"""All that can be checked of the CUDA path without a GPU, and the same cases on one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.workers.kernels.samples import PAGING, SHAPE, history_and_step, with_heads
from tests.workers.kernels.triton_cases import BATCHES, HEADS, check_attention
from twinpool.proto.sampling import SamplingParams
from twinpool.workers.engine.step import Draw
from twinpool.workers.kernels.cuda import attention, sampler
from twinpool.workers.kernels.cuda.ops import CudaOps
from twinpool.workers.kernels.reference import DenseMatrix, SlotCache
from twinpool.workers.model import decoder
from twinpool.workers.model.weights import Layer, Weights

# For one block. sm_86 and sm_89 have less than the A100's sm_80, so theirs is the limit held to.
SHARED_MEMORY_BYTES = {80: 99 << 10, 90: 227 << 10}


def test_the_cuda_path_is_right_in_tritons_interpreter(pytestconfig):
    tests = Path(__file__).with_name("triton_interpreted.py")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("capability", SHARED_MEMORY_BYTES)
@pytest.mark.parametrize(
    ("heads", "dtype", "is_decode"),
    [
        ((9, 3, 64), "fp16", False),
        ((32, 8, 128), "bf16", False),
        ((32, 8, 128), "bf16", True),
        ((32, 32, 100), "fp16", True),
        ((8, 4, 256), "bf16", False),
    ],
)
def test_attention_compiles_within_shared_memory(capability, heads, dtype, is_decode):
    tiling = attention.Tiling(with_heads(*heads), is_decode)
    pointers = dict.fromkeys(["out", "queries", "keys", "values"], f"*{dtype}")
    pointers |= dict.fromkeys(["tiles", "pages"], "*i64")
    # A launch finds these aligned, and compiles to wider loads and more buffers for it.
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
    signature = pointers | dict.fromkeys(tiling.constants, "constexpr")
    source = ASTSource(attention.paged_attention, signature, tiling.constants, aligned)
    kernel = triton.compile(source, GPUTarget("cuda", capability, 32), tiling.options)

    assert kernel.asm["cubin"]
    assert 0 < kernel.metadata.shared <= SHARED_MEMORY_BYTES[capability]
    offsets = re.findall(r"tt\.addptr .*f16>>, tensor<\S+x(i\d+)>", kernel.asm["ttir"])
    assert set(offsets) == {"i64"}


def test_no_tensor_of_a_step_is_left_on_the_host(monkeypatch):
    launches = []

    class Recorder:
        def __getitem__(self, grid):
            return lambda *tensors, **constants: launches.append(tensors)

    def on_gpu(*size):
        return torch.empty(*size, dtype=torch.bfloat16, device="cuda")

    def matrix(width, depth, gated=False):
        return DenseMatrix(on_gpu(width, depth), on_gpu(width), gated)

    monkeypatch.setattr(attention, "paged_attention", Recorder())
    _, batch = history_and_step(BATCHES["mixed"])
    draws = [Draw(SamplingParams(top_p=0.5, logprobs=3), 0.5, banned_ids=(1,))] * 4
    with FakeTensorMode():
        mlp = (on_gpu(64), matrix(192, 64, gated=True), matrix(64, 96))
        layers = tuple(Layer(on_gpu(64), matrix(128, 64), matrix(64, 64), *mlp) for _ in range(2))
        weights = Weights(matrix(512, 64), layers, on_gpu(64), matrix(512, 64))
        cache = SlotCache(SHAPE, PAGING, torch.bfloat16, torch.device("cuda"))
        logits = decoder.forward(CudaOps(SHAPE, cache, on_gpu(256, 16).float(), batch), weights)
        chosen = sampler.sample(logits, draws)

    assert len(launches) == 2
    assert all(t.is_cuda and t.is_contiguous() for launch in launches for t in launch)
    assert chosen.ids.is_cuda
    assert chosen.ids.shape == chosen.logprobs.shape == (4, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("heads", HEADS)
def test_attention_on_a_gpu_matches_the_reference(heads, batch, dtype):
    check_attention(heads, batch, dtype, "cuda")
