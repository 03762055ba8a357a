"""The I/O around the dispatcher: its clock, its links to workers, and the clients who wait."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from twinpool.proto import worker_pb2 as pb
from twinpool.proto.settings import RouterSettings, WorkerInfo
from twinpool.router.choice import Choice
from twinpool.router.dispatcher import (
    Action,
    Deliver,
    Dispatcher,
    Fail,
    Placed,
    PlaceSoon,
    Rebuilt,
    Send,
)
from twinpool.router.errors import ApiError
from twinpool.router.link import WorkerLink
from twinpool.router.metrics import Metrics
from twinpool.router.status import cluster_status

Listener = Callable[[Deliver | Fail], None]
_TICK_S = 1.0
log = logging.getLogger(__name__)


class Fleet:
    def __init__(self, settings: RouterSettings, metrics: Metrics) -> None:
        self._metrics = metrics
        self._router_id = secrets.token_hex(8)
        # A random start keeps the attempt ids of different routers apart.
        self._dispatcher = Dispatcher(settings, secrets.randbits(63))
        self._max_model_len = self.max_sequence_len = settings.max_model_len
        self._workers: dict[str, WorkerInfo] = {}
        self._links: dict[str, WorkerLink] = {}
        self._listeners: dict[Choice, Listener] = {}
        self._is_flushing = False
        self.is_warm = asyncio.Event()  # set once, when the first workers are all attached

    def set_workers(self, workers: Sequence[WorkerInfo]) -> None:
        """Take the controller's list: dial the workers that are new, and let go of the gone."""
        self._workers = {info.id: info for info in workers}
        for worker_id in self._links.keys() - self._workers.keys():
            self._links.pop(worker_id).close()
            self.on_link_down(worker_id)
            self._metrics.forget_worker(worker_id)
        for info in workers:
            if view := self._dispatcher.workers.get(info.id):
                view.info = info
            elif info.address and info.id not in self._links:
                self._links[info.id] = WorkerLink(self._router_id, info.id, info.address, self)

    def check_room(self, num_unparsed: int) -> None:
        self._dispatcher.check_room(1, 1, num_unparsed)

    def submit(self, prompts: Sequence[Sequence[Choice]], listener: Listener) -> None:
        """Start a request, or raise a 429. The listener hears of each choice until `cancel`."""
        self._dispatcher.submit(prompts, monotonic())
        self._listeners.update({choice: listener for choices in prompts for choice in choices})
        self._flush()

    def cancel(self, choices: Sequence[Choice]) -> None:
        for choice in choices:
            self._listeners.pop(choice, None)
        self._dispatcher.cancel(choices)
        self._flush()

    def fail_all(self, error: ApiError) -> None:
        for choice in list(self._listeners):
            self._perform(Fail(choice, error))

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(_TICK_S)
                self._dispatcher.tick(monotonic())
                self._flush()
        finally:
            for link in self._links.values():
                link.close()

    def status(self) -> dict[str, Any]:
        workers = cluster_status(self._workers.values(), self._dispatcher.workers)
        return {"queued": self._dispatcher.backlog.size, **workers}

    def render_metrics(self) -> bytes:
        loads = [view.load for view in self._dispatcher.workers.values()]
        return self._metrics.render(self._workers.values(), loads, self._dispatcher.num_choices)

    def on_report(self, worker_id: str, report: pb.Report) -> None:
        now, info = monotonic(), self._workers[worker_id]
        is_snapshot = worker_id not in self._dispatcher.workers
        if is_snapshot:
            self._dispatcher.attach(info, report, now)
        else:
            self._dispatcher.on_report(worker_id, report, now)
        self._metrics.on_report(info, report)
        if is_snapshot:
            self._on_attached()
        self._flush()

    def on_link_down(self, worker_id: str) -> None:
        if worker_id in self._dispatcher.workers:
            self._dispatcher.detach(worker_id, monotonic())
            self._flush()

    def _on_attached(self) -> None:
        views = self._dispatcher.workers
        caches = [view.load.blocks_total * view.load.block_size for view in views.values()]
        self.max_sequence_len = min(self._max_model_len, *caches)
        if views.keys() == self._workers.keys():
            self.is_warm.set()

    def _place_some(self) -> None:
        self._dispatcher.place_some(monotonic())
        self._flush()

    def _flush(self) -> None:
        # A listener may cancel. What follows from that must wait its turn, or a worker could get
        # the cancel of an attempt before its submit.
        if self._is_flushing:
            return
        self._is_flushing = True
        try:
            while actions := self._dispatcher.take_actions():
                for action in actions:
                    self._perform(action)
        finally:
            self._is_flushing = False

    def _perform(self, action: Action) -> None:
        match action:
            case Deliver(choice) | Fail(choice):
                if listener := self._listeners.get(choice):
                    listener(action)
            case Send(worker_id, command):
                self._links[worker_id].send(command)
            case PlaceSoon():
                asyncio.get_running_loop().call_soon(self._place_some)
            case Placed(route):
                self._metrics.on_placed(route)
            case Rebuilt(_, reason):
                log.warning("rebuilding a sequence: %s", reason)
                self._metrics.on_rebuilt()
