"""From a config, a model and the hardware to what each process is started with."""

import math
from dataclasses import dataclass, fields, replace

from twinpool.cluster.config import Config, EngineConfig, PoolConfig
from twinpool.cluster.control.policy import Policy, PoolPolicy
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

# A worker can take new values of these without a restart, and so join a pool that has others.
_SCHEDULER_KEYS = (
    "max_num_seqs",
    "max_num_batched_tokens",
    "enable_chunked_prefill",
    "max_num_partial_prefills",
    "max_long_partial_prefills",
    "long_prefill_token_threshold",
)


@dataclass(frozen=True)
class PoolLayout:
    cpus: float  # for each worker, as `gpus` is
    gpus: float
    worker: WorkerSettings


@dataclass(frozen=True)
class Layout:
    pools: dict[Pool, PoolLayout]
    policy: Policy
    router: RouterSettings
    notes: list[str]  # choices that the operator might not expect

    @property
    def workers(self) -> list[WorkerSettings]:
        """Of each pool that may have any."""
        return [pool.worker for name, pool in self.pools.items() if self.policy.pools[name].most]


def lay_out(
    config: Config, checkpoint: Checkpoint, hardware: Hardware, running: Layout | None = None
) -> Layout:
    """The cores are shared out anew at each change, but `running` workers keep their GPUs."""
    asked: dict[Pool, PoolConfig] = {name: getattr(config.pools, name) for name in POOLS}
    engines = {
        name: _engine_settings(config.engine, pool.engine, checkpoint.shape, hardware)
        for name, pool in asked.items()
    }
    on_gpus = engines["decode"].device == "cuda"
    if engines["prefill"].device != engines["decode"].device:
        raise StartupError("device differs between the pools; KV cannot move between the two kinds")
    for name, pool in asked.items():
        if pool.gpus and not on_gpus:
            raise StartupError(f"pools.{name}.gpus is set, but the workers run on the CPU")
    num_gpus = hardware.num_gpus if on_gpus else 0
    first = _replicas(asked, num_gpus)
    usual_gpus = min(1, _even_share(num_gpus, max(1, sum(first.values()))))
    gpus = {p: running.pools[p].gpus if running else asked[p].gpus or usual_gpus for p in POOLS}
    sizes = {
        name: PoolPolicy(*(pool.size_range or (first[name],) * 2), first[name], gpus[name] or 1)
        for name, pool in asked.items()
    }
    max_gpus = _max_gpus(config, sizes, num_gpus, is_starting=running is None)
    most_in_all = int(min(sum(s.most for s in sizes.values()), _most_workers(sizes, max_gpus)))

    pools: dict[Pool, PoolLayout] = {}
    for name, pool in asked.items():
        cpus = pool.cpus or _even_share(hardware.num_cores, most_in_all)
        worker = WorkerSettings(
            checkpoint,
            engines[name],
            num_threads=max(1, min(int(cpus), hardware.num_cores)),
            memory_share=gpus[name] if on_gpus else 1 / most_in_all,
            transfer_timeout_s=config.transfer.timeout_s,
            slo=Slo(**config.slo.model_dump()),
        )
        pools[name] = PoolLayout(cpus, gpus[name], worker)

    notes = []
    if on_gpus and asked["prefill"].size_range is None and not first["prefill"]:
        notes.append(
            "There is no GPU to spare for a prefill worker, so prompts are computed where they are "
            "decoded. Two workers on one GPU would hold the weights twice and take turns."
        )
    max_model_len = min(engines[name].max_model_len for name in POOLS if sizes[name].most)
    router = _router_settings(config, checkpoint, max_model_len)
    return Layout(pools, _policy(config, sizes, max_gpus, pools), router, notes)


def _max_gpus(
    config: Config, sizes: dict[Pool, PoolPolicy], num_gpus: int, is_starting: bool
) -> float:
    def needed(pool: Pool) -> float:
        size = sizes[pool]
        return max(size.first or 0 if is_starting else 0, size.least) * size.gpus

    total = max(sum(map(needed, POOLS)), sizes["decode"].gpus)
    if num_gpus and total > num_gpus + 1e-6:
        raise StartupError(f"the pools need {total:g} GPUs, and there are {num_gpus}")
    cap = config.autoscaler.max_gpus or math.inf
    if total > cap + 1e-6:
        raise StartupError(f"autoscaler.max_gpus is {cap:g}, and the pools need at least {total:g}")
    return min(cap, num_gpus or math.inf)


def _most_workers(sizes: dict[Pool, PoolPolicy], max_gpus: float) -> float:
    return max_gpus / min(size.gpus for size in sizes.values()) + 1e-6


def _policy(
    config: Config, sizes: dict[Pool, PoolPolicy], max_gpus: float, pools: dict[Pool, PoolLayout]
) -> Policy:
    prefill, decode = pools["prefill"], pools["decode"]
    tuning = {key: getattr(decode.worker.engine, key) for key in _SCHEDULER_KEYS}
    retuned = replace(prefill.worker, engine=replace(prefill.worker.engine, **tuning))
    return Policy(
        sizes,
        are_pools_alike=replace(prefill, worker=retuned) == decode,
        max_gpus=max_gpus,
        upscale_delay_s=config.autoscaler.upscale_delay_s,
        downscale_delay_s=config.autoscaler.downscale_delay_s,
        slo=decode.worker.slo,
        disaggregation=config.router.disaggregation,
        num_routers=config.router.replicas,
        freeze_timeout_s=config.server.freeze_timeout_s,
    )


def _replicas(asked: dict[Pool, PoolConfig], num_gpus: int) -> dict[Pool, int]:
    """To start with. Where none is given: one worker on a CPU, and on GPUs what is left of them."""
    prefill, decode = asked["prefill"].first_size, asked["decode"].first_size
    if not num_gpus:
        return {
            "prefill": 1 if prefill is None else prefill,
            "decode": 1 if decode is None else decode,
        }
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
        worker_wait_s=config.router.worker_wait_s,
        log_requests=server.log_requests,
        otlp_traces_endpoint=str(server.otlp_traces_endpoint or "") or None,
        api_key=server.api_key.get_secret_value() if server.api_key else None,
        admin_key=server.admin_key.get_secret_value() if server.admin_key else None,
    )
