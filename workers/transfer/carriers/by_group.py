"""Through a two-rank process group: NCCL from GPU to GPU, and the same code on gloo for CPUs.

A group serves one direction, and both ends post one operation at a time, in the order of the
receiver's requests. The opposite direction has a group, a thread and a stream of its own. So no
operation ever waits behind one that waits for it, and crossing transfers cannot deadlock.
"""

import asyncio
import threading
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
        self._group: RankGroup | None = None
        self._is_closed = False

    async def connect(self) -> None:
        end, loop = self._end, asyncio.get_running_loop()
        seat = Seat(
            _SENDER if end.is_sender else _RECEIVER, 2, end.side.device, end.host, end.deadline_s
        )

        def swap(ours: pb.Meeting) -> pb.Meeting:
            return asyncio.run_coroutine_threadsafe(self._swap(ours), loop).result(end.deadline_s)

        await end.side.run(join, seat, swap, self._first_use)

    async def send(self, data: Tensor, slot: int) -> None:
        await self._end.side.run(self._exchange, self._group, data)

    async def receive(self, num_bytes: int, slot: int) -> Tensor:
        data = await self._end.side.empty(num_bytes)
        await self._end.side.run(self._exchange, self._group, data)
        return data

    def close(self) -> None:
        """Abort frees a NCCL kernel that waits for a dead peer. It may block, hence the thread."""
        group, self._group, self._is_closed = self._group, None, True
        if group:
            threading.Thread(target=group.backend.abort, name="abort-group", daemon=True).start()

    async def _swap(self, ours: pb.Meeting) -> pb.Meeting:
        if self._is_closed:
            raise ConnectionError("the link was closed")
        await self._end.wire.write(pb.LinkMessage(meeting=ours))
        return (await self._end.wire.read("meeting")).meeting

    def _first_use(self, group: RankGroup) -> None:
        self._group = group
        if self._is_closed:
            self.close()
        with self._end.side.on_stream():
            self._exchange(group, torch.zeros(1, dtype=torch.uint8, device=self._end.side.device))

    def _exchange(self, group: RankGroup, data: Tensor) -> None:
        """Given a timeout, NCCL's wait blocks this thread until it is done, as gloo's does."""
        if self._end.is_sender:
            work = group.backend.send([data], _RECEIVER, _TAG)
        else:
            work = group.backend.recv([data], _SENDER, _TAG)
        work.wait(timedelta(seconds=self._end.deadline_s))
