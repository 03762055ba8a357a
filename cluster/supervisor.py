"""The I/O around the controller: it starts and stops Ray actors, and tells the router of them.

This process owns every actor, so all of them end with it.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any, NoReturn

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from twinpool.cluster import actors
from twinpool.cluster.controller import Action, Controller, GiveUp, Start, Stop
from twinpool.cluster.display import Display
from twinpool.cluster.layout import Layout
from twinpool.proto.errors import StartupError
from twinpool.proto.settings import Pool, WorkerInfo

_ROUTER = "router"
_POLL_S = 0.25
_PLACEMENT_TIMEOUT_S = 60
_STOP_MARGIN_S = 10


@dataclass(frozen=True)
class _Replica:
    actor: Any
    group: PlacementGroup
    pool: Pool


class Supervisor:
    def __init__(self, layout: Layout, display: Display) -> None:
        self._layout = layout
        self._display = display
        self._home = str(Path.home())
        self._controller = Controller({name: pool.replicas for name, pool in layout.pools.items()})
        self._replicas: dict[str, _Replica] = {}
        router_class: Any = ray.remote(num_cpus=0)(actors.RouterActor)
        self._router = router_class.remote(self._home, layout.router)
        self._next_events: dict[str, Any] = {_ROUTER: self._router.next_event.remote()}
        self._port: int | None = None
        self._published: list[WorkerInfo] = []
        self.is_serving = False

    def run(self) -> NoReturn:
        """Keep the cluster at its size, until interrupted or until it cannot go on."""
        while True:
            for action in self._controller.reconcile(monotonic()):
                self._perform(action)
            self._publish()
            names = {ref: name for name, ref in self._next_events.items()}
            for ref in ray.wait(list(names), timeout=_POLL_S)[0]:
                self._on_event(names[ref], self._take_event(names[ref]))

    def drain(self, grace_s: float) -> None:
        with suppress(RayError):
            ray.get(self._router.stop.remote(grace_s), timeout=grace_s + _STOP_MARGIN_S)

    def _perform(self, action: Action) -> None:
        match action:
            case Start(worker_id, pool):
                self._start(worker_id, pool)
            case Stop(worker_id, reason):
                replica = self._replicas.pop(worker_id)
                self._next_events.pop(worker_id, None)
                ray.kill(replica.actor)
                remove_placement_group(replica.group)
                self._display.note(f"Replacing {replica.pool} worker {worker_id}: {reason}")
            case GiveUp(reason):
                raise StartupError(reason)

    def _start(self, worker_id: str, name: Pool) -> None:
        pool = self._layout.pools[name]
        bundle = {"CPU": pool.cpus, **({"GPU": pool.gpus} if pool.gpus else {})}
        group = placement_group([bundle], strategy="STRICT_PACK")
        if not group.wait(_PLACEMENT_TIMEOUT_S):
            raise StartupError(f"Ray has no room for a {name} worker, which needs {bundle}")
        worker_class: Any = ray.remote(
            num_cpus=pool.cpus,
            num_gpus=pool.gpus,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group),
        )(actors.WorkerActor)
        actor = worker_class.remote(self._home, worker_id, pool.worker)
        self._replicas[worker_id] = _Replica(actor, group, name)
        self._next_events[worker_id] = actor.next_event.remote()
        self._show(worker_id, "starting")

    def _publish(self) -> None:
        workers = list(self._controller.workers.values())
        if self._port is not None and workers != self._published:
            self._published = workers
            with suppress(RayError):  # a dead router is dealt with at its next event
                ray.get(self._router.set_workers.remote(workers))

    def _take_event(self, name: str) -> actors.Event:
        try:
            event: actors.Event = ray.get(self._next_events.pop(name))
        except RayError as error:
            is_oom = isinstance(error, ray.exceptions.OutOfMemoryError)
            return actors.Ended("the machine ran out of memory" if is_oom else "its process died")
        if not isinstance(event, actors.Ended):
            actor = self._router if name == _ROUTER else self._replicas[name].actor
            self._next_events[name] = actor.next_event.remote()
        return event

    def _on_event(self, name: str, event: actors.Event) -> None:
        match event:
            case actors.Running(node, pid):
                self._controller.on_running(name, node, pid)
            case actors.Progress(phase):
                self._show(name, phase)
            case actors.WorkerReady(address, fingerprint):
                self._controller.on_ready(name, address, fingerprint, monotonic())
                self._show(name, "ready")
            case actors.RouterListening(port):
                self._port = port
            case actors.RouterWarm(max_sequence_len):
                self._on_warm(max_sequence_len)
            case actors.Ended(reason) if name == _ROUTER:
                raise StartupError(f"router: {reason}")
            case actors.Ended(reason):
                self._controller.on_ended(name, reason, monotonic())

    def _on_warm(self, max_sequence_len: int) -> None:
        router = self._layout.router
        if max_sequence_len < router.max_model_len:
            self._display.note(
                f"A worker's KV cache holds {max_sequence_len} tokens, fewer than max_model_len "
                f"({router.max_model_len}): longer requests will be refused."
            )
        host = f"[{router.host}]" if ":" in router.host else router.host
        self.is_serving = True
        self._display.ready(f"http://{host}:{self._port}", router.served_model_name)

    def _show(self, worker_id: str, phase: str) -> None:
        self._display.progress(f"{self._replicas[worker_id].pool} worker {worker_id}", phase)
