"""The controller's part of `/admin/status`."""

from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from time import monotonic, time
from typing import Any

from twinpool.cluster.control.controller import Controller
from twinpool.proto.settings import POOLS, WORKER_STATES, Pool

_EPOCH_OF_CLOCK = time() - monotonic()


@dataclass(frozen=True)
class Change:
    source: str
    at: float
    error: str | None = None


def control_status(
    controller: Controller, taken: Change, refused: Change | None, drained_nodes: list[str]
) -> dict[str, Any]:
    routers = controller.routers.members.values()
    refusal = refused and {
        "source": refused.source,
        "at": _date(refused.at),
        "error": refused.error,
    }
    return {
        "settled": controller.is_settled,
        "pools": {pool: _pool(controller, pool) for pool in POOLS},
        "routers": [{"id": each.id, "state": each.state, "pid": each.pid} for each in routers],
        "drained_nodes": drained_nodes,
        "config": {"source": taken.source, "at": _date(taken.at), "refused": refusal},
        "decisions": [
            {
                "at": _date(each.at),
                "pool": each.pool,
                "from": each.old_size,
                "to": each.new_size,
                "reason": each.reason,
                "figures": {name: round(value, 4) for name, value in each.figures.items()},
            }
            for each in controller.autoscaler.decisions
        ],
        "ended": [{**vars(each), "at": _date(each.at)} for each in controller.endings],
    }


def _pool(controller: Controller, pool: Pool) -> dict[str, Any]:
    policy, need = controller.policy.pools[pool], controller.autoscaler.needs.get(pool)
    states = Counter(info.state for info in controller.directory.workers if info.pool == pool)
    return {
        "replicas": controller.autoscaler.sizes[pool],
        "min_replicas": policy.least,
        "max_replicas": policy.most,
        "needed": round(need.workers, 2) if need and policy.least < policy.most else None,
        "hindrance": controller.pools.hindrances.get(pool),
        **{state: states[state] for state in WORKER_STATES},
    }


def _date(at: float) -> str:
    return datetime.fromtimestamp(_EPOCH_OF_CLOCK + at, UTC).isoformat(timespec="seconds")
