"""The dispatcher's I/O: its clock, a gRPC stream to each worker, and delivery to requests."""

import asyncio
import logging
import secrets
from collections import Counter, OrderedDict
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import asynccontextmanager, contextmanager, suppress
from itertools import chain
from time import monotonic, time
from typing import Protocol
from weakref import WeakSet

import grpc

from twinpool.cost_model.link import LinkModel
from twinpool.proto import worker_pb2 as pb
from twinpool.proto.heartbeat import ROUTER_HEARTBEAT_S, RouterHeartbeat
from twinpool.proto.membership import Membership
from twinpool.proto.settings import RouterSettings, Security
from twinpool.proto.streams import credentials, dial, duplex, wait_until_accepted
from twinpool.proto.worker_pb2_grpc import WorkerStub
from twinpool.router.dispatch import actions
from twinpool.router.dispatch.actions import Action, Deliver, Fail
from twinpool.router.dispatch.dispatcher import Dispatcher
from twinpool.router.errors import ApiError, internal_error
from twinpool.router.placement.worker_view import WorkerView, least_kv_bytes_per_token
from twinpool.router.request import Balances, Caller, Choice
from twinpool.router.stats.metrics import Metrics

_RECONNECT_S = 0.5
_CLOCK_STEP_S = 0.05  # a smaller change in the wall clock's offset is noise
_OUTPUTS_PER_PART = 32
# A new request needs a dozen passes of the event loop to reach a worker, so each must be short.
_LISTENERS_PER_PASS = 6
log = logging.getLogger(__name__)
Listener = Callable[[list[Deliver | Fail]], None]


class WorkerClients:
    """Drives the dispatcher. Other parts may read `dispatcher`, but only this one changes it."""

    def __init__(self, settings: RouterSettings, metrics: Metrics) -> None:
        self._metrics = metrics
        self._security = settings.security
        self._slow_links = SlowLinkWarnings(least_kv_bytes_per_token(settings))
        self._router_id = secrets.token_hex(8)
        # A random start keeps the attempt ids of different routers apart.
        self.dispatcher = Dispatcher(settings, secrets.randbits(63), monotonic())
        self.settings = settings
        self._has_changed = asyncio.Event()  # set and replaced as workers or versions change
        self._unparsed: Counter[Caller] = Counter()
        # Routers on different nodes have only the wall clock in common.
        self._wall_offset_s = time() - monotonic()
        self._streams: dict[str, WorkerStream] = {}
        self._listeners = Listeners()
        self.is_warm = asyncio.Event()  # set once, when the first workers are all attached

    @property
    def max_sequence_len(self) -> int:
        return self.dispatcher.versions.default.max_sequence_len

    def reconfigure(self, settings: RouterSettings) -> None:
        self.settings = settings
        self.dispatcher.reconfigure(settings)
        self._flush()

    def on_loaded(self, model_version: str, error: str | None) -> None:
        if model_version not in (versions := self.dispatcher.versions):
            return
        if error:
            versions.load_errors[model_version] = error
        else:
            versions.load_errors.pop(model_version, None)
            versions.loaded.add(model_version)
        self._on_workers_changed()

    @asynccontextmanager
    async def model_version(self, caller: Caller) -> AsyncIterator[str]:
        """The model version for a request, which keeps a worker for as long as this is open."""
        dispatcher = self.dispatcher
        if (name := dispatcher.versions.hold(dispatcher.membership)) is None:
            name = await self._wait_for_model_version(caller)
        try:
            yield name
        finally:
            dispatcher.versions.release(name)

    async def _wait_for_model_version(self, caller: Caller) -> str:
        dispatcher, wait_s = self.dispatcher, self.settings.worker_wait_s
        self.check_room(caller)
        try:
            with self.unparsed(caller):
                async with asyncio.timeout(wait_s):
                    while (name := dispatcher.versions.hold(dispatcher.membership)) is None:
                        await self._has_changed.wait()
                    return name
        except TimeoutError:
            raise ApiError(503, f"no worker was ready in {wait_s:g} s") from None

    def set_membership(self, membership: Membership) -> None:
        """Connect to new workers, and close the streams to those that have left."""
        self.dispatcher.set_membership(membership, monotonic())
        self._on_workers_changed()
        for worker_id in self._streams.keys() - {info.id for info in membership.workers}:
            self._streams.pop(worker_id).close()
        for info in membership.workers:
            if info.address and info.id not in self._streams:
                self._streams[info.id] = WorkerStream(
                    self._router_id, info.id, info.address, self._security, self
                )

    def check_room(self, caller: Caller) -> None:
        """Raise a 429 for a request that would get one whatever its body holds."""
        self.dispatcher.rate_limits.check(caller.tenant, monotonic())
        num_ahead = sum(
            count
            for other, count in self._unparsed.items()
            if other == caller or other.priority < caller.priority
        )
        self.dispatcher.check_room(num_ahead, caller.priority, caller.tenant)

    @contextmanager
    def unparsed(self, caller: Caller) -> Iterator[None]:
        """Count a request as queued before it is submitted."""
        self._unparsed[caller] += 1
        try:
            yield
        finally:
            self._unparsed[caller] -= 1
            if not self._unparsed[caller]:
                del self._unparsed[caller]

    def balances(self) -> dict[str, Balances]:
        return {self._router_id: self.dispatcher.rate_limits.balances()}

    def note_balances(self, by_router: Mapping[str, Balances]) -> None:
        others = {name: each for name, each in by_router.items() if name != self._router_id}
        self.dispatcher.rate_limits.note_others(others, monotonic())

    def submit(self, prompts: Sequence[Sequence[Choice]], listener: Listener) -> None:
        """Start a request, or raise a 429. The listener gets its events until `cancel`."""
        self.dispatcher.submit(prompts, monotonic())
        self._listeners.add(chain.from_iterable(prompts), listener)
        self._flush()

    def cancel(self, choices: Sequence[Choice]) -> None:
        self._listeners.remove(choices)
        self.dispatcher.cancel(choices)
        self._flush()

    def fail_all(self, error: ApiError) -> None:
        for choice in self._listeners:
            self._listeners.post(Fail(choice, error))
        self._listeners.notify()

    async def run(self, on_heartbeat: Callable[[RouterHeartbeat], None]) -> None:
        try:
            while True:
                self.dispatcher.tick(monotonic())
                self._flush()
                workers = self.dispatcher.workers.values()
                if abs((offset_s := time() - monotonic()) - self._wall_offset_s) > _CLOCK_STEP_S:
                    self._wall_offset_s = offset_s
                self._metrics.activity.tick(workers, self._listeners, monotonic(), offset_s)
                on_heartbeat(self.dispatcher.heartbeat(monotonic()))
                await asyncio.sleep(ROUTER_HEARTBEAT_S)
        finally:
            for stream in self._streams.values():
                stream.close()

    def on_report(self, worker_id: str, report: pb.Report) -> None:
        is_snapshot = worker_id not in self.dispatcher.workers
        self.dispatcher.on_report(worker_id, report, monotonic())
        worker = self.dispatcher.workers[worker_id]
        self._metrics.on_report(worker.info, report)
        if is_snapshot:
            self._on_workers_changed()
        for delivery in report.deliveries:
            self._slow_links.check(worker, delivery.receiver_id)
        self._flush()

    def on_stream_end(self, worker_id: str) -> None:
        self.dispatcher.detach(worker_id, monotonic())
        self._flush()

    def _on_workers_changed(self) -> None:
        self._has_changed.set()
        self._has_changed = asyncio.Event()
        if self.dispatcher.is_warm:
            self.is_warm.set()
        self._flush()

    def _place_some(self) -> None:
        self.dispatcher.place_some(monotonic())
        self._flush()

    def _release_first_token(self, attempt_id: int) -> None:
        self.dispatcher.release_first_token(attempt_id, monotonic())
        self._flush()

    def _flush(self) -> None:
        for action in self.dispatcher.take_actions():
            if isinstance(action, (Deliver, Fail)):
                self._listeners.post(action)
            else:
                self._perform(action)
        # Last, since a listener may cancel, and no worker must get a cancel before its submit.
        self._listeners.notify()

    def _perform(self, action: Action) -> None:
        match action:
            case actions.Send(worker_id, command):
                if command.HasField("submit"):
                    command.submit.request.arrival_s += self._wall_offset_s
                self._streams[worker_id].send(command)
            case actions.PlaceSoon():
                asyncio.get_running_loop().call_soon(self._place_some)
            case actions.ReleaseLater(attempt_id, delay_s):
                loop = asyncio.get_running_loop()
                loop.call_later(delay_s, self._release_first_token, attempt_id)
            case actions.Placed(route):
                self._metrics.on_placed(route)
            case actions.Migrated():
                self._metrics.on_migrated()
            case actions.Recomputed(_, reason):
                log.warning("recomputing a sequence: %s", reason)
                self._metrics.on_recomputed()


class StreamEvents(Protocol):
    def on_report(self, worker_id: str, report: pb.Report) -> None:
        """The first report on each stream is a snapshot of the worker's state."""

    def on_stream_end(self, worker_id: str) -> None:
        """The worker has freed our sequences, or is dead. Also called if connecting fails."""


class WorkerStream:
    """The gRPC stream to one worker. It reconnects until it is closed."""

    def __init__(
        self, router_id: str, worker_id: str, address: str, security: Security, events: StreamEvents
    ) -> None:
        self._security = security
        self._hello = pb.Command(hello=pb.Hello(router_id=router_id))
        self._worker_id = worker_id
        self._address = address
        self._events = events
        self._commands: asyncio.Queue[pb.Command] = asyncio.Queue()
        self._task = asyncio.create_task(self._keep_attached())

    def send(self, command: pb.Command) -> None:
        self._commands.put_nowait(command)

    def close(self) -> None:
        self._task.cancel()

    async def _keep_attached(self) -> None:
        while True:
            try:
                await self._attach()
            except grpc.aio.AioRpcError as error:
                log.debug("the stream to %s ended: %s", self._worker_id, error.details())
            except ConnectionError as error:
                log.debug("the stream to %s ended: %s", self._worker_id, error)
            except Exception:
                log.exception("a report from %s could not be handled", self._worker_id)
            self._events.on_stream_end(self._worker_id)
            await asyncio.sleep(_RECONNECT_S)

    async def _attach(self) -> None:
        self._commands = asyncio.Queue()  # drops what the previous stream left unsent
        self.send(self._hello)
        async with dial(self._address, self._security) as channel:
            call = WorkerStub(channel).Attach(metadata=credentials(self._security))
            await wait_until_accepted(call)
            await duplex(_one_part_per_pass(call), self._on_report, self._commands, call.write)

    def _on_report(self, report: pb.Report) -> None:
        self._events.on_report(self._worker_id, report)


async def _one_part_per_pass(reports: AsyncIterable[pb.Report]) -> AsyncIterator[pb.Report]:
    """Handling a large report at once would block the event loop, and so every new request."""
    async for report in reports:
        if len(report.outputs) <= _OUTPUTS_PER_PART:
            yield report
            continue
        for part in split_report(report):
            yield part
            await asyncio.sleep(0)


def split_report(report: pb.Report) -> Iterator[pb.Report]:
    """Split a report into smaller ones. First tokens go first, and notices after every token."""
    outputs = sorted(report.outputs, key=lambda output: output.index > 0)
    part = pb.Report()
    part.CopyFrom(report)
    del part.outputs[:], part.notices[:]
    for start in range(0, len(outputs), _OUTPUTS_PER_PART):
        part.outputs.extend(outputs[start : start + _OUTPUTS_PER_PART])
        yield part
        part = pb.Report(load=report.load)
    part.notices.extend(report.notices)
    yield part


class Listeners:
    """Delivers a step's tokens to a few requests per pass of the event loop, first tokens first.

    Events that arrive while a request waits are delivered together. So a router that falls behind
    makes fewer writes, and no request is ever more than one round of deliveries late.
    """

    def __init__(self) -> None:
        self._by_choice: dict[Choice, Listener] = {}
        self._pending: OrderedDict[Listener, list[Deliver | Fail]] = OrderedDict()
        self._is_notifying = False

    def __iter__(self) -> Iterator[Choice]:
        return iter(self._by_choice)

    def add(self, choices: Iterable[Choice], listener: Listener) -> None:
        self._by_choice.update(dict.fromkeys(choices, listener))

    def remove(self, choices: Iterable[Choice]) -> None:
        """Events that were already posted for these choices are still delivered."""
        for choice in choices:
            self._by_choice.pop(choice, None)

    def post(self, event: Deliver | Fail) -> None:
        if listener := self._by_choice.get(event.choice):
            self._pending.setdefault(listener, []).append(event)
            if isinstance(event, Deliver) and event.gap_s is None:
                self._pending.move_to_end(listener, last=False)

    def notify(self) -> None:
        """Start delivering now. A listener may call any method, including this one."""
        if self._pending and not self._is_notifying:
            self._is_notifying = True
            self._notify_some()

    def _notify_some(self) -> None:
        for _ in range(_LISTENERS_PER_PASS):
            listener, events = self._pending.popitem(last=False)
            try:
                listener(events)
            except Exception:  # one request's fault must not stop delivery to the others
                log.exception("a request's tokens could not be handled")
                with suppress(Exception):
                    listener(
                        [Fail(choice, internal_error()) for choice in self._choices_of(listener)]
                    )
            if not self._pending:
                self._is_notifying = False
                return
        asyncio.get_running_loop().call_soon(self._notify_some)

    def _choices_of(self, listener: Listener) -> list[Choice]:
        return [choice for choice, owner in self._by_choice.items() if owner == listener]


class SlowLinkWarnings:
    """Warns once about each link that transfers KV slower than its sender prefills."""

    def __init__(self, kv_bytes_per_token: float) -> None:
        self._kv_bytes_per_token = kv_bytes_per_token
        self._warned: WeakSet[LinkModel] = WeakSet()

    def check(self, sender: WorkerView, receiver_id: str) -> None:
        link, size = sender.links.get(receiver_id), self._kv_bytes_per_token
        if link and link not in self._warned and sender.is_limited_by(link, size):
            self._warned.add(link)
            log.warning(
                "the %s link from %s to %s is slower than prefill: it transfers %.0f tokens/s%s",
                *(link.backend, sender.info.id, receiver_id, 1 / (link.rates[1] * size)),
                "; NCCL_DEBUG=INFO shows if it fell back to sockets" * (link.backend == "nccl"),
            )
