"""Actors and placement groups: the only file that asks Ray for anything.

This process owns every actor, so all of them end with it.
"""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError
from ray.util import placement_group_table
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from twinpool.cluster.actors import RouterActor, WorkerActor
from twinpool.cluster.events import Ended, Event, Waiting
from twinpool.cluster.layout import PoolLayout
from twinpool.proto.settings import Directory, RouterSettings, WorkerSettings

_A_TRACE_OF_CPU = 0.0001  # a bundle must ask for something
_NODE_ID = "ray.io/node-id"
_PLACED_AT_ONCE_S = 1.0
_POLL_S = 1.0


@dataclass
class _Process:
    task: asyncio.Task[None]
    group: PlacementGroup | None = None
    actor: Any = None


class Launcher:
    def __init__(self, on_event: Callable[[str, Event], None]) -> None:
        self._on_event = on_event
        self._home = str(Path.home())
        self._processes: dict[str, _Process] = {}
        self._avoided: dict[str, set[str]] = {}  # Ray's ids of the nodes, by address

    def nodes(self) -> set[str]:
        return set(self._addresses().values())

    def avoided_nodes(self) -> list[str]:
        """One that has gone is forgotten, and a new node at its address is used."""
        alive = self._addresses().keys() if self._avoided else set()
        self._avoided = {node: ids for node, ids in self._avoided.items() if ids & alive}
        return list(self._avoided)

    def avoid(self, node: str) -> None:
        self._avoided[node] = {id for id, address in self._addresses().items() if address == node}

    def allow(self, node: str) -> None:
        del self._avoided[node]

    def start_worker(
        self, worker_id: str, pool: PoolLayout, settings: Callable[[], WorkerSettings]
    ) -> None:
        """It may wait for a place, and is then started with what `settings` gives at that time."""
        self._spawn(worker_id, self._run_worker(worker_id, pool, settings))

    def start_router(self, router_id: str, settings: RouterSettings, directory: Directory) -> None:
        node_id = ray.get_runtime_context().get_node_id()  # the port is on this machine
        kind: Any = ray.remote(num_cpus=0, label_selector={_NODE_ID: node_id})(RouterActor)
        actor = kind.remote(self._home, self._addresses()[node_id], settings, directory)
        self._spawn(router_id, self._listen(router_id, actor)).actor = actor

    def tell(self, name: str, method: str, *arguments: Any) -> None:
        """An actor that has not been made yet, or is dead, misses it."""
        if (process := self._processes.get(name)) and process.actor:
            getattr(process.actor, method).remote(*arguments)

    async def ask(self, name: str, method: str, timeout_s: float) -> Any:
        """None if no answer comes."""
        try:
            async with asyncio.timeout(timeout_s):
                return await getattr(self._processes[name].actor, method).remote()
        except (TimeoutError, RayError, KeyError):
            return None

    def stop(self, name: str) -> None:
        process = self._processes.pop(name)
        process.task.cancel()
        if process.actor:
            ray.kill(process.actor)
        if process.group:
            remove_placement_group(process.group)

    def _spawn(self, name: str, life: Coroutine[Any, Any, None]) -> _Process:
        def on_done(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and task.exception():
                self._on_event(name, Ended(f"it could not be run: {task.exception()!r:.300}"))

        process = self._processes[name] = _Process(asyncio.create_task(life))
        process.task.add_done_callback(on_done)
        return process

    async def _run_worker(
        self, worker_id: str, pool: PoolLayout, settings: Callable[[], WorkerSettings]
    ) -> None:
        process = self._processes[worker_id]
        # Our own Ray does not ration the cores: there may be more workers than those.
        bundle = {"CPU": _A_TRACE_OF_CPU, **({"GPU": pool.gpus} if pool.gpus else {})}
        avoided = ",".join(id for ids in self._avoided.values() for id in ids)
        labels = [{_NODE_ID: f"!in({avoided})"}] if avoided else None
        group = process.group = placement_group(
            [bundle], "STRICT_PACK", bundle_label_selector=labels
        )
        node = await self._wait_for_place(worker_id, group, bundle)
        kind: Any = ray.remote(
            num_cpus=bundle["CPU"],
            num_gpus=pool.gpus,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group),
        )(WorkerActor)
        process.actor = kind.remote(self._home, node, worker_id, settings())
        await self._listen(worker_id, process.actor)

    async def _wait_for_place(
        self, worker_id: str, group: PlacementGroup, bundle: dict[str, float]
    ) -> str:
        """A group that is pending is demand that Ray's node autoscaler sees."""
        waited_s, pause_s = 0.0, 0.01
        while (table := placement_group_table(group))["state"] != "CREATED":
            if waited_s >= _PLACED_AT_ONCE_S:
                self._on_event(worker_id, Waiting(self._shortfall(bundle)))
            await asyncio.sleep(pause_s)
            waited_s, pause_s = waited_s + pause_s, min(2 * pause_s, _POLL_S)
        return self._addresses()[table["bundles_to_node_id"][0]]

    def _shortfall(self, bundle: dict[str, float]) -> str:
        free = ray.available_resources()
        wanted = {name: amount for name, amount in bundle.items() if amount > _A_TRACE_OF_CPU}
        needs = " and ".join(f"{amount:g} {name}" for name, amount in wanted.items()) or "room"
        has = " and ".join(f"{free.get(name, 0):g} {name}" for name in wanted)
        node = "a node that is not drained" if self._avoided else "a node"
        return f"waiting for {node} with {needs}" + (f"; the cluster has {has} free" if has else "")

    async def _listen(self, name: str, actor: Any) -> None:
        event = None
        while not isinstance(event, Ended):
            try:
                event = await actor.next_event.remote()
            except RayError as error:
                event = Ended(_cause_of_death(error))
            self._on_event(name, event)

    def _addresses(self) -> dict[str, str]:
        return {n["NodeID"]: n["NodeManagerAddress"] for n in ray.nodes() if n["Alive"]}


def _cause_of_death(error: RayError) -> str:
    if isinstance(error, OutOfMemoryError):
        return "the machine ran out of memory"
    return "its node died" if "node has died" in str(error) else "its process died"
