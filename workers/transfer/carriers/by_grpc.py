"""On the link's own stream, so it works wherever workers can reach each other at all."""

import numpy as np
import torch
from torch import Tensor

from twinpool.workers.transfer.carriers.carrier import Carrier, LinkEnd

_MESSAGE_BYTES = 2 << 20  # gRPC is a third as fast with 64 KiB


class ByGrpc(Carrier):
    def __init__(self, end: LinkEnd) -> None:
        self._wire = end.wire
        self._side = end.side

    async def connect(self) -> None:
        pass

    async def send(self, data: Tensor, slot: int) -> None:
        staged = self._on_host(data)
        if staged is not data:
            await self._side.copy(staged, data)
        array = staged.numpy()
        for start in range(0, len(array), _MESSAGE_BYTES):
            await self._wire.write_bytes(array[start : start + _MESSAGE_BYTES].tobytes())

    async def receive(self, num_bytes: int, slot: int) -> Tensor:
        data = await self._side.empty(num_bytes)
        staged = self._on_host(data)
        array = staged.numpy()
        for start in range(0, len(array), _MESSAGE_BYTES):
            target, message = array[start : start + _MESSAGE_BYTES], await self._wire.read_bytes()
            if len(message) != len(target):
                raise ValueError(f"a message had {len(message)} bytes, not {len(target)}")
            target[:] = np.frombuffer(message, np.uint8)
        if staged is not data:
            await self._side.copy(data, staged)
        return data

    def close(self) -> None:
        pass

    def _on_host(self, data: Tensor) -> Tensor:
        """torch keeps pinned memory for reuse, so only the first transfers pay for pinning it."""
        return torch.empty(len(data), dtype=data.dtype, pin_memory=True) if data.is_cuda else data
