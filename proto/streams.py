"""How every gRPC stream to a worker is opened and driven, from either end."""

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import grpc

_In = TypeVar("_In")
_Out = TypeVar("_Out")

_COMMON: list[tuple[str, int]] = [
    # A frame holds at least one token, and a request a whole prompt: both may pass gRPC's 4 MiB.
    ("grpc.max_receive_message_length", 256 << 20),
    ("grpc.max_send_message_length", 256 << 20),
    # A peer that vanishes without closing its socket ends its streams within a minute.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.http2.ping_timeout_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
]

CLIENT_OPTIONS = [
    *_COMMON,
    ("grpc.enable_http_proxy", 0),  # `http_proxy` in the environment is not meant for these
    # By default channels to one address share a connection, and with it a dead peer's back-off.
    ("grpc.use_local_subchannel_pool", 1),
]

SERVER_OPTIONS = [
    *_COMMON,
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ("grpc.so_reuseport", 0),
]


async def accept(context: grpc.aio.ServicerContext[Any, Any]) -> None:
    """Send the headers now. With a first write that is then cancelled, gRPC sends them twice."""
    await context.send_initial_metadata(())


async def duplex(
    incoming: AsyncIterable[_In],
    handle: Callable[[_In], None],
    outgoing: asyncio.Queue[_Out],
    write: Callable[[_Out], Awaitable[None]],
) -> None:
    """Read and write a stream at once, until reading ends. Only reading tells why it ended."""

    async def write_all() -> None:
        with suppress(grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
            while True:
                await write(await outgoing.get())

    writer = asyncio.create_task(write_all())
    try:
        async for message in incoming:
            handle(message)
    finally:
        writer.cancel()
