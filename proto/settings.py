"""What the controller tells each process that it starts. Every `auto` is already resolved."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from twinpool.proto.model_shape import ModelShape

Pool = Literal["prefill", "decode"]
POOLS: tuple[Pool, ...] = ("prefill", "decode")
WorkerState = Literal["starting", "ready", "draining"]
WORKER_STATES: tuple[WorkerState, ...] = ("starting", "ready", "draining")
Device = Literal["cpu", "cuda"]
Dtype = Literal["bfloat16", "float16"]
Disaggregation = Literal["auto", "always", "never"]


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the user gave it
    folder: Path
    shape: ModelShape
    revision: str = ""  # the hub's commit; empty for a folder


@dataclass(frozen=True)
class EngineSettings:
    device: Device = "cpu"
    dtype: Dtype = "bfloat16"
    load_format: Literal["auto", "dummy"] = "auto"
    max_model_len: int = 2048
    block_size: int = 16  # in tokens; the kernels need a multiple of 16
    num_blocks: int | None = None  # None: the worker sizes its cache from its memory
    gpu_memory_utilization: float = 0.9
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 256
    enable_chunked_prefill: bool = True
    enable_prefix_caching: bool = True


@dataclass(frozen=True)
class WorkerSettings:
    checkpoint: Checkpoint
    engine: EngineSettings = EngineSettings()
    num_threads: int = 1
    memory_share: float = 1.0  # of its GPU, or on a CPU of the machine: workers may share either
    transfer_timeout_s: float = 30.0


@dataclass(frozen=True)
class WorkerInfo:
    """A worker as the controller knows it, and tells the routers."""

    id: str
    pool: Pool
    state: WorkerState = "starting"
    node: str | None = None
    pid: int | None = None
    address: str | None = None  # of its gRPC service, once it is ready


@dataclass(frozen=True)
class Slo:
    ttft_ms: float = 1000.0
    ttft_ms_per_token: float = 6.0
    itl_ms: float = 200.0

    def is_met(self, num_prompt_tokens: int, ttft_s: float, longest_gap_s: float) -> bool:
        ttft_target_ms = self.ttft_ms + self.ttft_ms_per_token * num_prompt_tokens
        return 1000 * ttft_s <= ttft_target_ms and 1000 * longest_gap_s <= self.itl_ms


@dataclass(frozen=True)
class RouterSettings:
    checkpoint: Checkpoint
    served_model_name: str
    max_model_len: int
    host: str = "127.0.0.1"
    port: int = 8000
    disaggregation: Disaggregation = "auto"
    slo: Slo = Slo()
    api_key: str | None = field(default=None, repr=False)
