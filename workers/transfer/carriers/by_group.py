"""Through a two-rank process group: NCCL from GPU to GPU, and the same code on gloo for CPUs.

A group serves one direction, and both ends post one operation at a time, in the order of the
receiver's requests. The opposite direction has a group, a thread and a stream of its own. So no
operation is queued behind one that waits for it, however transfers cross.

A group is never the event loop's to destroy: that joins threads, which may be slow to end.
"""

import asyncio
import threading
from contextlib import suppress
from datetime import timedelta

import torch
from torch import Tensor

from twinpool.proto import worker_pb2 as pb
from twinpool.workers.groups import RankGroup, Seat, join
from twinpool.workers.transfer.carriers.carrier import Carrier, LinkEnd

_SENDER, _RECEIVER, _TAG = 0, 1, 0


class ByGroup(Carrier):
    def __init__(self, end: LinkEnd) -> None:
        self._end = end
        self._groups: list[RankGroup] = []  # one at most, which any thread can take away
        self._is_closed = False

    async def connect(self) -> None:
        end, loop = self._end, asyncio.get_running_loop()
        seat = Seat(
            _SENDER if end.is_sender else _RECEIVER, 2, end.side.device, end.host, end.deadline_s
        )

        def swap(ours: pb.Meeting) -> pb.Meeting:
            return asyncio.run_coroutine_threadsafe(self._swap(ours), loop).result(end.deadline_s)

        def connect() -> None:
            join(seat, swap, self._first_use)

        await end.side.run(connect)

    async def send(self, data: Tensor, slot: int) -> None:
        await self._carry(data)
        await self._end.wire.write(pb.LinkMessage(ready=len(data)))

    async def receive(self, num_bytes: int, slot: int) -> Tensor:
        """An operation that either end aborted may seem to have succeeded, so both must say so."""
        data = await self._end.side.empty(num_bytes)
        await self._carry(data)
        await self._end.wire.read("ready")
        return data

    def close(self) -> None:
        self._is_closed = True
        if self._groups:
            threading.Thread(target=self._abort, name="abort-group", daemon=True).start()

    def _abort(self) -> None:
        """It frees a NCCL kernel that waits for a dead peer."""
        with suppress(IndexError):
            self._groups.pop().backend.abort()

    async def _swap(self, ours: pb.Meeting) -> pb.Meeting:
        self._check_open()
        await self._end.wire.write(pb.LinkMessage(meeting=ours))
        return (await self._end.wire.read("meeting")).meeting

    def _first_use(self, group: RankGroup) -> None:
        self._groups.append(group)
        if self._is_closed:
            self._abort()
        with self._end.side.on_stream():
            greeting = torch.zeros(1, dtype=torch.uint8, device=self._end.side.device)
            if error := self._exchange(greeting):
                raise ConnectionError(error)

    async def _carry(self, data: Tensor) -> None:
        if error := await self._end.side.run(self._exchange, data):
            raise ConnectionError(error)
        self._check_open()

    def _exchange(self, data: Tensor) -> str | None:
        """Returns the error as text, as an exception would keep the group alive.

        Given a timeout, NCCL's wait blocks this thread until it is done, as gloo's does.
        """
        try:
            backend = self._groups[0].backend
            post, peer = (
                (backend.send, _RECEIVER) if self._end.is_sender else (backend.recv, _SENDER)
            )
            post([data], peer, _TAG).wait(timedelta(seconds=self._end.deadline_s))
        except (RuntimeError, IndexError) as error:
            return "the link was closed" if self._is_closed else str(error)
        return None

    def _check_open(self) -> None:
        if self._is_closed:
            raise ConnectionError("the link was closed")
