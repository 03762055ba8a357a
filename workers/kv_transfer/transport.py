"""The KV transport: one gRPC stream for each transfer, which carries its offer, frames and acks.

A frame only names a range of tokens and its cache groups. The receiver fetches their KV from the
sender's staging buffers (`staging.py`), over a pooled link (`connections.py`) on one of the
`backends/`.
"""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol
from weakref import WeakSet

import grpc

from twinpool.proto import worker_pb2 as pb
from twinpool.proto.settings import Security, WorkerSettings
from twinpool.proto.streams import accept, credentials, dial, duplex, wait_until_accepted
from twinpool.proto.worker_pb2_grpc import WorkerStub
from twinpool.workers.engine.reports import (
    CloseTransfer,
    OpenTransfer,
    SendAck,
    SendFrame,
    TransferAction,
)
from twinpool.workers.kv_transfer.backends.base import describe_error
from twinpool.workers.kv_transfer.staging import StagingBuffers, join_fetch_results

_LIVE_STATES = (grpc.ChannelConnectivity.CONNECTING, grpc.ChannelConnectivity.READY)


class TransferEvents(Protocol):
    """Callbacks to the worker. None blocks, and late or repeated calls are harmless."""

    def on_ack(self, transfer_id: int, ack: pb.Ack) -> None: ...

    def on_broken(self, transfer_id: int, reason: str) -> None:
        """An outgoing transfer has ended, although this worker did not close it."""

    def on_offer(self, offer: pb.Offer) -> None: ...

    def on_frame(self, transfer_id: int, frame: pb.Frame, fetch_result: pb.FetchResult) -> None:
        """The frame's KV is in the staging buffers, unless `fetch_result` has an error."""

    def on_closed(self, transfer_id: int) -> None:
        """An incoming transfer has ended."""


@dataclass(frozen=True)
class _Outgoing:
    messages: asyncio.Queue[pb.TransferMessage]  # bounded by the sender's window
    task: asyncio.Task[None]


@dataclass(frozen=True)
class _Incoming:
    acks: asyncio.Queue[pb.Ack]
    fetcher: "FrameFetcher"


class PeerChannels:
    """A channel to each worker that this one calls."""

    def __init__(self, security: Security) -> None:
        self._security = security
        self._channels: dict[str, grpc.aio.Channel] = {}

    def __len__(self) -> int:
        return len(self._channels)

    def to(self, address: str) -> grpc.aio.Channel:
        if address not in self._channels:
            self._channels[address] = dial(address, self._security)
        return self._channels[address]

    def discard(self, address: str, channel: grpc.aio.Channel) -> None:
        """A channel that has failed backs off, and would fail the next call without trying."""
        if self._channels.get(address) is channel:
            del self._channels[address]

    def drop_dead(self) -> None:
        """A channel closes with its last reference, so a call that is using one continues."""
        self._channels = {
            address: channel
            for address, channel in self._channels.items()
            if channel.get_state() in _LIVE_STATES
        }

    async def close(self) -> None:
        for channel in list(self._channels.values()):
            await channel.close()


class Transport:
    """Sends and receives one worker's KV transfers."""

    def __init__(
        self, events: TransferEvents, staging_buffers: StagingBuffers, settings: WorkerSettings
    ) -> None:
        self._events = events
        self._staging_buffers = staging_buffers
        self._settings = settings
        self._security = settings.security
        self._budget = StagingBudget(
            settings.staging_tokens + settings.staging_states * settings.state_tokens
        )
        self.channels = PeerChannels(settings.security)
        self._accepted_channels: WeakSet[grpc.aio.Channel] = WeakSet()
        self._outgoing: dict[int, _Outgoing] = {}
        self._incoming: dict[int, _Incoming] = {}
        self._background_tasks: set[asyncio.Task[None]] = set()

    def perform(self, action: TransferAction) -> None:
        """Carry out an action of the KV connector, without waiting on the network."""
        match action:
            case OpenTransfer(transfer_id, address, offer):
                offer.ranks.extend(self._staging_buffers.endpoints)
                messages: asyncio.Queue[pb.TransferMessage] = asyncio.Queue()
                messages.put_nowait(pb.TransferMessage(offer=offer))
                task = asyncio.create_task(self._send(transfer_id, address, messages))
                self._outgoing[transfer_id] = _Outgoing(messages, task)
            case SendFrame(transfer_id, frame):
                self._outgoing[transfer_id].messages.put_nowait(pb.TransferMessage(frame=frame))
            case CloseTransfer(transfer_id):
                self._outgoing.pop(transfer_id).task.cancel()
                self._in_background(self._staging_buffers.drop_all(transfer_id))
            case SendAck(transfer_id, ack) if incoming := self._incoming.get(transfer_id):
                incoming.acks.put_nowait(ack)
                incoming.fetcher.on_written(ack.held)

    def tick(self) -> None:
        """Tell senders that wait for our staging memory to keep waiting, and not to time out."""
        for incoming in self._incoming.values():
            if incoming.fetcher.is_waiting_for_memory:
                incoming.acks.put_nowait(pb.Ack(pending=True))
        self.channels.drop_dead()

    async def receive(
        self,
        messages: AsyncIterator[pb.TransferMessage],
        context: grpc.aio.ServicerContext[pb.TransferMessage, pb.Ack],
    ) -> None:
        """Serve one `Transfer` call, until its sender closes it."""
        await accept(context)
        first = await anext(messages, None)
        if first is None or not first.HasField("offer"):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a transfer opens with an offer")
        transfer_id = first.offer.request.seq_id
        fetcher = FrameFetcher(
            first.offer,
            self._settings,
            self._staging_buffers,
            self._budget,
            partial(self._events.on_frame, transfer_id),
        )
        incoming = self._incoming[transfer_id] = _Incoming(asyncio.Queue(), fetcher)
        try:
            self._events.on_offer(first.offer)
            await duplex(messages, lambda m: fetcher.add(m.frame), incoming.acks, context.write)
        finally:
            del self._incoming[transfer_id]
            self._events.on_closed(transfer_id)
            self._in_background(fetcher.close())

    async def close(self) -> None:
        for task in (*(each.task for each in self._outgoing.values()), *self._background_tasks):
            task.cancel()
        await self.channels.close()
        await self._staging_buffers.close()

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)

    def _on_ack(self, transfer_id: int, ack: pb.Ack) -> None:
        if ack.arrived:
            self._in_background(self._staging_buffers.drop(transfer_id, ack.arrived))
        self._events.on_ack(transfer_id, ack)

    async def _send(
        self, transfer_id: int, address: str, messages: asyncio.Queue[pb.TransferMessage]
    ) -> None:
        channel = self.channels.to(address)
        call = WorkerStub(channel).Transfer(metadata=credentials(self._security))
        try:
            if channel not in self._accepted_channels:  # later transfers save the round trip
                await wait_until_accepted(call)
                self._accepted_channels.add(channel)
            await duplex(call, partial(self._on_ack, transfer_id), messages, call.write)
            reason = "the receiver closed the stream"
        except (grpc.aio.AioRpcError, ConnectionError) as error:
            reason = describe_error(error)
            self.channels.discard(address, channel)
        finally:
            call.cancel()
        self._events.on_broken(transfer_id, reason)


class FrameFetcher:
    """Fetches an incoming transfer's frames as staging memory allows, and reports them in order."""

    def __init__(
        self,
        offer: pb.Offer,
        settings: WorkerSettings,
        staging_buffers: StagingBuffers,
        budget: "StagingBudget",
        on_frame: Callable[[pb.Frame, pb.FetchResult], None],
    ) -> None:
        self._id, self._sources = offer.request.seq_id, offer.ranks
        self._settings = settings
        self._staging_buffers = staging_buffers
        self._budget = budget
        self._on_frame = on_frame
        self._unwritten: deque[tuple[int, int, asyncio.Future[None]]] = deque()  # end, size, grant
        self._last_fetch: asyncio.Task[None] | None = None
        self._is_closed = False

    @property
    def is_waiting_for_memory(self) -> bool:
        return any(not grant.done() for _, _, grant in self._unwritten)

    def add(self, frame: pb.Frame) -> None:
        num_tokens = len(range(frame.start, frame.end))
        size = math.ceil(num_tokens * self._settings.staging_share(frame.skipped_groups))
        if len(self._settings.shape.cache_groups) not in frame.skipped_groups:
            size += self._settings.state_tokens  # which is 0 if the model has no such group
        grant = self._budget.acquire(size)
        self._unwritten.append((frame.end, size, grant))
        self._last_fetch = asyncio.create_task(self._fetch(frame, grant, self._last_fetch))

    def on_written(self, num_tokens: int) -> None:
        while self._unwritten and self._unwritten[0][0] <= num_tokens:
            _, size, grant = self._unwritten.popleft()
            grant.cancel()
            self._budget.release(0 if grant.cancelled() else size)

    async def close(self) -> None:
        """A fetch that has begun finishes, to keep its link in sync, and its KV is dropped."""
        self._is_closed = True
        for _, _, grant in self._unwritten:
            grant.cancel()
        if self._last_fetch:
            await self._last_fetch
        if self._unwritten:
            await self._staging_buffers.drop_all(self._id)
            self.on_written(max(end for end, _, _ in self._unwritten))

    async def _fetch(
        self, frame: pb.Frame, grant: asyncio.Future[None], previous: asyncio.Task[None] | None
    ) -> None:
        await asyncio.wait([grant])
        order = partial(pb.FetchOrder, transfer_id=self._id, end=frame.end, sources=self._sources)
        fetches = [
            self._staging_buffers.fetch(
                order(start=group.spec.first_sent(frame.start, frame.end), group=number)
            )
            for number, group in enumerate(self._settings.shape.all_cache_groups)
            if number not in frame.skipped_groups and not self._is_closed
        ]
        fetch_result = join_fetch_results(await asyncio.gather(*fetches))
        if previous:
            await previous
        if not self._is_closed:
            self._on_frame(frame, fetch_result)


class StagingBudget:
    """Limits the tokens whose KV is fetched but not yet in the cache. Waiters are served in order.

    The leader allocates for all ranks together. If each rank allocated for itself, two frames could
    each fill one rank's buffer and wait for the other's.
    """

    def __init__(self, num_tokens: int) -> None:
        self._size = num_tokens
        self.num_held = 0
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    def acquire(self, num_tokens: int) -> asyncio.Future[None]:
        """Cancel the future to stop waiting. An oversized frame is granted once nothing is held."""
        granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.append((num_tokens, granted))
        self.release(0)
        return granted

    def release(self, num_tokens: int) -> None:
        self.num_held -= num_tokens
        while self._waiting:
            wanted, granted = self._waiting[0]
            if not granted.cancelled():
                if self.num_held and self.num_held + wanted > self._size:
                    return
                self.num_held += wanted
                granted.set_result(None)
            self._waiting.popleft()
