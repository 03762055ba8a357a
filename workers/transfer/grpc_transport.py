"""Hand-offs over gRPC: one stream a transfer, on one channel a peer."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

import grpc

from twinpool.proto import worker_pb2 as pb
from twinpool.proto.streams import CLIENT_OPTIONS, accept, duplex
from twinpool.proto.worker_pb2_grpc import WorkerStub
from twinpool.workers.engine.outbox import (
    CloseTransfer,
    OpenTransfer,
    SendFrame,
    SendReceipt,
    TransferAction,
)
from twinpool.workers.transfer.transport import TransferEvents


@dataclass(frozen=True)
class _Outgoing:
    shipments: asyncio.Queue[pb.Shipment]  # bounded by the sender's window
    task: asyncio.Task[None]


class GrpcTransport:
    def __init__(self, events: TransferEvents) -> None:
        self._events = events
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._outgoing: dict[int, _Outgoing] = {}
        self._incoming: dict[int, asyncio.Queue[pb.Receipt]] = {}

    def perform(self, action: TransferAction) -> None:
        """Never waits on the network."""
        match action:
            case OpenTransfer(seq_id, address, offer):
                shipments: asyncio.Queue[pb.Shipment] = asyncio.Queue()
                shipments.put_nowait(pb.Shipment(offer=offer))
                task = asyncio.create_task(self._send(seq_id, address, shipments))
                self._outgoing[seq_id] = _Outgoing(shipments, task)
            case SendFrame(seq_id, frame):
                self._outgoing[seq_id].shipments.put_nowait(pb.Shipment(frame=frame))
            case CloseTransfer(seq_id):
                self._outgoing.pop(seq_id).task.cancel()
            case SendReceipt(seq_id, receipt) if seq_id in self._incoming:
                self._incoming[seq_id].put_nowait(receipt)

    async def receive(
        self,
        shipments: AsyncIterator[pb.Shipment],
        context: grpc.aio.ServicerContext[pb.Shipment, pb.Receipt],
    ) -> None:
        """Serve one `Transfer` call, until its sender closes it."""
        await accept(context)
        first = await anext(shipments, None)
        if first is None or not first.HasField("offer"):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a transfer opens with an offer")
        seq_id = first.offer.request.seq_id
        receipts = self._incoming[seq_id] = asyncio.Queue()
        try:
            self._events.on_offer(first.offer)
            await duplex(
                shipments,
                lambda shipment: self._events.on_frame(seq_id, shipment.frame),
                receipts,
                context.write,
            )
        finally:
            del self._incoming[seq_id]
            self._events.on_closed(seq_id)

    async def close(self) -> None:
        for outgoing in self._outgoing.values():
            outgoing.task.cancel()
        for channel in list(self._channels.values()):
            await channel.close()

    async def _send(self, seq_id: int, address: str, shipments: asyncio.Queue[pb.Shipment]) -> None:
        if address not in self._channels:
            self._channels[address] = grpc.aio.insecure_channel(address, CLIENT_OPTIONS)
        channel = self._channels[address]
        call = WorkerStub(channel).Transfer()
        try:
            await duplex(
                call,
                lambda receipt: self._events.on_receipt(seq_id, receipt),
                shipments,
                call.write,
            )
            reason = "the receiver closed the stream"
        except grpc.aio.AioRpcError as error:
            reason = error.details() or error.code().name
            # A channel that has failed backs off, and would fail the next transfer without trying.
            if self._channels.get(address) is channel:
                del self._channels[address]
        finally:
            call.cancel()
        self._events.on_broken(seq_id, reason)
