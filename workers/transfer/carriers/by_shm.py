"""Through memory that the sender shares with the receiver, on one Linux machine.

The memory is a memfd, which the receiver opens through /proc. It has no name in any file system, so
nothing is left after SIGKILL, and the size of /dev/shm does not matter.
"""

import mmap
import os
import secrets

import torch
from torch import Tensor

from twinpool.proto import worker_pb2 as pb
from twinpool.workers.transfer.carriers.carrier import LinkEnd

_STEP_BYTES = 4 << 20  # the receiver copies one out while the sender copies the next in


class ByShm:
    def __init__(self, end: LinkEnd) -> None:
        self._end = end
        self._segment = torch.empty(0, dtype=torch.uint8)

    async def connect(self) -> None:
        await (self._share() if self._end.is_sender else self._open())

    async def send(self, data: Tensor) -> None:
        """The receiver asks for the next piece only when it has copied this one out."""
        for start in range(0, len(data), _STEP_BYTES):
            end = min(start + _STEP_BYTES, len(data))
            await self._end.side.copy(self._segment[start:end], data[start:end])
            await self._end.wire.write(pb.LinkMessage(ready=end))

    async def receive(self, data: Tensor) -> None:
        start = 0
        while start < len(data):
            end = (await self._end.wire.read("ready")).ready
            await self._end.side.copy(data[start:end], self._segment[start:end])
            start = end

    def close(self) -> None:
        self._segment = torch.empty(0, dtype=torch.uint8)

    async def _share(self) -> None:
        name = f"twinpool-{secrets.token_hex(16)}"
        descriptor = os.memfd_create(name)
        try:
            os.ftruncate(descriptor, self._end.largest_piece_bytes)
            self._map(descriptor)
            await self._end.wire.write(pb.LinkMessage(segment=f"{os.getpid()} {descriptor} {name}"))
            await self._end.wire.read("ready")
        finally:
            os.close(descriptor)

    async def _open(self) -> None:
        pid, number, name = (await self._end.wire.read("segment")).segment.split()
        path = f"/proc/{int(pid)}/fd/{int(number)}"
        # In another container, the same numbers may well be some other file's.
        if not os.readlink(path).startswith(f"/memfd:{name}"):
            raise OSError("the sender's process cannot be seen from here")
        descriptor = os.open(path, os.O_RDWR)
        try:
            self._map(descriptor)
        finally:
            os.close(descriptor)
        await self._end.wire.write(pb.LinkMessage(ready=0))

    def _map(self, descriptor: int) -> None:
        self._segment = torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)
