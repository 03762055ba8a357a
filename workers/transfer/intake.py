"""One incoming transfer's frames, fetched as staging memory allows and handed on in order."""

import asyncio
from collections import deque
from collections.abc import Callable

from twinpool.proto import worker_pb2 as pb
from twinpool.workers.transfer.docks import Docks


class Staging:
    """Room for KV that is fetched and not yet written, first come first served, in tokens.

    The leader gives it out for all ranks together. If each gave out its own, two frames could each
    fill one rank's and wait for the other's.
    """

    def __init__(self, num_tokens: int) -> None:
        self._size = num_tokens
        self.num_held = 0
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    def ask(self, num_tokens: int) -> asyncio.Future[None]:
        """Cancel it to stop waiting. A frame larger than all the room gets it when it is empty."""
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


class Intake:
    def __init__(
        self,
        offer: pb.Offer,
        docks: Docks,
        staging: Staging,
        on_frame: Callable[[pb.Frame, pb.Carriage], None],
    ) -> None:
        self._id, self._sources = offer.request.seq_id, offer.ranks
        self._docks = docks
        self._staging = staging
        self._on_frame = on_frame
        self._unwritten: deque[tuple[range, asyncio.Future[None]]] = deque()
        self._last_fetch: asyncio.Task[None] | None = None
        self._is_closed = False

    @property
    def is_waiting_for_room(self) -> bool:
        return any(not room.done() for _, room in self._unwritten)

    def add(self, frame: pb.Frame) -> None:
        tokens = range(frame.start, frame.end)
        room = self._staging.ask(len(tokens))
        self._unwritten.append((tokens, room))
        self._last_fetch = asyncio.create_task(self._fetch(frame, room, self._last_fetch))

    def on_written(self, num_tokens: int) -> None:
        while self._unwritten and self._unwritten[0][0].stop <= num_tokens:
            tokens, room = self._unwritten.popleft()
            room.cancel()
            self._staging.release(0 if room.cancelled() else len(tokens))

    async def close(self) -> None:
        """A fetch that has begun runs to its end, to keep its link in step, and is dropped."""
        self._is_closed = True
        for _, room in self._unwritten:
            room.cancel()
        if self._last_fetch:
            await self._last_fetch
        if self._unwritten:
            await self._docks.drop_all(self._id)
            self.on_written(max(tokens.stop for tokens, _ in self._unwritten))

    async def _fetch(
        self, frame: pb.Frame, room: asyncio.Future[None], previous: asyncio.Task[None] | None
    ) -> None:
        await asyncio.wait([room])
        order = pb.FetchOrder(
            transfer_id=self._id, start=frame.start, end=frame.end, sources=self._sources
        )
        carriage = None if self._is_closed else await self._docks.fetch(order)
        if previous:
            await previous
        if carriage and not self._is_closed:
            self._on_frame(frame, carriage)
