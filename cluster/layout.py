"""From a config, a model and the hardware to what each process is started with."""

import math
from dataclasses import dataclass, fields

from twinpool.cluster.config import Config, EngineConfig, PoolConfig
from twinpool.cluster.hardware import Hardware
from twinpool.proto.errors import StartupError
from twinpool.proto.model_shape import ModelShape
from twinpool.proto.settings import (
    POOLS,
    Checkpoint,
    EngineSettings,
    Pool,
    RouterSettings,
    Slo,
    WorkerSettings,
)

_DEFAULT_BATCHED_TOKENS = {"cpu": 512, "cuda": 8192}  # the cost model keeps most steps shorter
_QUEUED_CONTEXTS = 128


@dataclass(frozen=True)
class PoolLayout:
    replicas: int
    cpus: float  # asked of Ray for each worker, as `gpus` is
    gpus: float
    worker: WorkerSettings


@dataclass(frozen=True)
class Layout:
    pools: dict[Pool, PoolLayout]  # those that have workers
    router: RouterSettings
    notes: list[str]  # choices that the operator might not expect


def lay_out(config: Config, checkpoint: Checkpoint, hardware: Hardware) -> Layout:
    asked: dict[Pool, PoolConfig] = {name: getattr(config.pools, name) for name in POOLS}
    engines = {
        name: _engine_settings(config.engine, pool.engine, checkpoint.shape, hardware)
        for name, pool in asked.items()
    }
    on_gpus = engines["decode"].device == "cuda"
    if engines["prefill"].device != engines["decode"].device:
        raise StartupError("device differs between the pools; KV cannot move between the two kinds")
    num_gpus = hardware.num_gpus if on_gpus else 0
    replicas = _replicas(asked, num_gpus)
    num_workers = sum(replicas.values())

    pools: dict[Pool, PoolLayout] = {}
    for name, pool in asked.items():
        if pool.gpus and not on_gpus:
            raise StartupError(f"pools.{name}.gpus is set, but the workers run on the CPU")
        if replicas[name]:
            cpus = pool.cpus or _even_share(hardware.num_cores, num_workers)
            gpus = pool.gpus or min(1, _even_share(num_gpus, num_workers))
            worker = WorkerSettings(
                checkpoint,
                engines[name],
                num_threads=max(1, min(int(cpus), hardware.num_cores)),
                memory_share=gpus if on_gpus else 1 / num_workers,
                transfer_timeout_s=config.transfer.timeout_s,
                slo=Slo(**config.slo.model_dump()),
            )
            pools[name] = PoolLayout(replicas[name], cpus, gpus, worker)
    needed = sum(pool.replicas * pool.gpus for pool in pools.values())
    if needed > num_gpus + 1e-6:
        raise StartupError(f"the pools need {needed:g} GPUs, and there are {num_gpus}")

    notes = []
    if on_gpus and asked["prefill"].replicas is None and not replicas["prefill"]:
        notes.append(
            "There is no GPU to spare for a prefill worker, so prompts are computed where they are "
            "decoded. Two workers on one GPU would hold the weights twice and take turns."
        )
    max_model_len = min(pool.worker.engine.max_model_len for pool in pools.values())
    return Layout(pools, _router_settings(config, checkpoint, max_model_len), notes)


def _replicas(asked: dict[Pool, PoolConfig], num_gpus: int) -> dict[Pool, int]:
    """Sizes that are not given: one worker on a CPU, and on GPUs what is left of them."""
    prefill, decode = asked["prefill"].replicas, asked["decode"].replicas
    if not num_gpus:
        return {"prefill": 1 if prefill is None else prefill, "decode": decode or 1}
    prefill_gpus, decode_gpus = asked["prefill"].gpus or 1, asked["decode"].gpus or 1
    if prefill is None:
        spare = int((num_gpus - (decode or 1) * decode_gpus) / prefill_gpus + 1e-6)
        prefill = max(0, spare if decode else min(spare, math.ceil(num_gpus / 4)))
    if decode is None:
        decode = max(1, int((num_gpus - prefill * prefill_gpus) / decode_gpus + 1e-6))
    return {"prefill": prefill, "decode": decode}


def _even_share(num_units: int, num_workers: int) -> float:
    """Whole units each if there are enough; else a fraction that packs into whole ones."""
    if num_units >= num_workers or not num_units:
        return num_units // num_workers
    return max(1, 100 // math.ceil(num_workers / num_units)) / 100


def _engine_settings(
    common: EngineConfig, own: EngineConfig, shape: ModelShape, hardware: Hardware
) -> EngineSettings:
    engine = common.model_copy(update=own.model_dump(exclude_unset=True))
    if engine.device == "cuda" and not hardware.num_gpus:
        raise StartupError("device is cuda, but torch finds no GPU on this machine")
    device = "cuda" if hardware.num_gpus and engine.device != "cpu" else "cpu"
    dtype = shape.checkpoint_dtype if engine.dtype == "auto" else engine.dtype

    max_model_len = engine.max_model_len or shape.max_positions
    if max_model_len > shape.max_positions:
        raise StartupError(
            f"max_model_len is {max_model_len}, but the model has {shape.max_positions} positions"
        )
    is_chunked = engine.enable_chunked_prefill
    default_budget = _DEFAULT_BATCHED_TOKENS[device] if is_chunked else max_model_len
    budget = engine.max_num_batched_tokens or default_budget
    if not is_chunked and budget < max_model_len:
        raise StartupError(
            f"with chunked prefill off a prompt must fit in one step, but max_num_batched_tokens "
            f"({budget}) is below max_model_len ({max_model_len}); raise the first, lower the "
            "second, or set enable_chunked_prefill"
        )
    values = engine.model_dump(include={each.name for each in fields(EngineSettings)})
    values.update(
        device=device,
        dtype="float16" if dtype in ("float16", "half") else "bfloat16",
        max_model_len=max_model_len,
        max_num_batched_tokens=budget,
    )
    return EngineSettings(**values)


def _router_settings(config: Config, checkpoint: Checkpoint, max_model_len: int) -> RouterSettings:
    server = config.server
    return RouterSettings(
        checkpoint,
        served_model_name=server.served_model_name or config.model,
        max_model_len=max_model_len,
        host=server.host,
        port=server.port,
        disaggregation=config.router.disaggregation,
        slo=Slo(**config.slo.model_dump()),
        max_queued_requests=config.router.max_queued_requests,
        max_queued_tokens=config.router.max_queued_tokens or _QUEUED_CONTEXTS * max_model_len,
        refuse_late_requests=config.router.refuse_late_requests,
        log_requests=server.log_requests,
        otlp_traces_endpoint=str(server.otlp_traces_endpoint or "") or None,
        api_key=server.api_key.get_secret_value() if server.api_key else None,
    )
