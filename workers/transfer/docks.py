"""All of one worker's docks, as its leader commands them: its own directly, the others by gRPC."""

import asyncio
from collections.abc import Sequence
from typing import Any

import grpc

from twinpool.proto import worker_pb2 as pb
from twinpool.proto.settings import Security
from twinpool.proto.streams import credentials, dial
from twinpool.proto.worker_pb2_grpc import DockStub
from twinpool.workers.engine.step import Executor, Plan
from twinpool.workers.transfer.dock import Dock, join_carriages

_EVERY_FRAME = 2**32 - 1


class Docks:
    def __init__(
        self, own: Dock, others: Sequence[pb.Endpoint], executor: Executor, security: Security
    ) -> None:
        self.endpoints = [own.endpoint, *others]
        self._own = own
        self._executor = executor
        self._metadata = credentials(security)
        self._channels = [dial(each.address, security) for each in others]
        self._stubs = [DockStub(channel) for channel in self._channels]

    async def fetch(self, order: pb.FetchOrder) -> pb.Carriage:
        others = (self._call(stub.Fetch, order) for stub in self._stubs)
        return join_carriages(await asyncio.gather(self._own.Fetch(order), *others))

    async def drop(self, transfer_id: int, end: int) -> None:
        order = pb.DropOrder(transfer_id=transfer_id, end=end)
        await asyncio.gather(
            self._own.Drop(order), *(self._call(s.Drop, order) for s in self._stubs)
        )

    async def drop_all(self, transfer_id: int) -> None:
        """Of a transfer that has ended. A plan in flight may still put or take its frames."""
        await asyncio.wrap_future(self._executor.execute(Plan()))
        await self.drop(transfer_id, _EVERY_FRAME)

    async def close(self) -> None:
        await self._own.close()
        for channel in self._channels:
            await channel.close()

    async def _call(self, method: Any, order: Any) -> pb.Carriage:
        try:
            carriage: pb.Carriage = await method(order, metadata=self._metadata)
        except grpc.aio.AioRpcError as error:
            return pb.Carriage(error=f"one of the receiver's ranks failed: {error.details()}")
        return carriage
