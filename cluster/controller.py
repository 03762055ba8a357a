"""Which workers should exist. Events and a time go in; the supervisor carries out the actions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count

from twinpool.proto.fingerprint import Fingerprint, find_mismatch
from twinpool.proto.settings import Pool, WorkerInfo

_FIRST_BACKOFF_S = 1.0
_LONGEST_BACKOFF_S = 60.0


@dataclass(frozen=True)
class Start:
    worker_id: str
    pool: Pool


@dataclass(frozen=True)
class Stop:
    worker_id: str
    reason: str


@dataclass(frozen=True)
class GiveUp:
    """One of the first workers failed: the config is at fault, and another try would fail too."""

    reason: str


Action = Start | Stop | GiveUp


class Controller:
    def __init__(self, sizes: Mapping[Pool, int]) -> None:
        self._sizes = sizes
        self._ids = (f"w{number}" for number in count(1))
        self._fingerprint: Fingerprint | None = None  # the first worker's, which all must match
        self._backoff_s = dict.fromkeys(sizes, 0.0)
        self._next_start_at = dict.fromkeys(sizes, 0.0)
        self._ready_at: dict[str, float] = {}
        self._actions: list[Action] = []
        self.workers: dict[str, WorkerInfo] = {}
        self.has_been_whole = False

    def on_running(self, worker_id: str, node: str, pid: int) -> None:
        self.workers[worker_id] = replace(self.workers[worker_id], node=node, pid=pid)

    def on_ready(self, worker_id: str, address: str, fingerprint: Fingerprint, now: float) -> None:
        self._fingerprint = self._fingerprint or fingerprint
        if mismatch := find_mismatch(self._fingerprint, fingerprint):
            self.on_ended(worker_id, f"it cannot share KV with the others: {mismatch}", now)
            return
        worker = replace(self.workers[worker_id], state="ready", address=address)
        self.workers[worker_id] = worker
        self._ready_at[worker_id] = now
        num_ready = sum(each.state == "ready" for each in self.workers.values())
        self.has_been_whole |= num_ready == sum(self._sizes.values())

    def on_ended(self, worker_id: str, reason: str, now: float) -> None:
        worker = self.workers.pop(worker_id)
        if not self.has_been_whole:
            self._actions.append(GiveUp(f"{worker.pool} worker {worker_id}: {reason}"))
            return
        self._actions.append(Stop(worker_id, reason))
        was_steady = now - self._ready_at.pop(worker_id, now) >= _LONGEST_BACKOFF_S
        backoff_s = 0.0 if was_steady else self._backoff_s[worker.pool]
        self._next_start_at[worker.pool] = now + backoff_s
        self._backoff_s[worker.pool] = min(2 * backoff_s or _FIRST_BACKOFF_S, _LONGEST_BACKOFF_S)

    def reconcile(self, now: float) -> list[Action]:
        actions, self._actions = self._actions, []
        if any(isinstance(action, GiveUp) for action in actions):
            return actions
        for pool, size in self._sizes.items():
            missing = size - sum(each.pool == pool for each in self.workers.values())
            for _ in range(missing if now >= self._next_start_at[pool] else 0):
                worker_id = next(self._ids)
                self.workers[worker_id] = WorkerInfo(worker_id, pool)
                actions.append(Start(worker_id, pool))
        return actions
