"""A link's own thread and, on a GPU, its own stream, so that no step waits for it.

All of a transfer's CUDA streams and events, outside NCCL's own, are in this file.
"""

import asyncio
import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

_T = TypeVar("_T")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class Parcel:
    """KV that the model's stream has gathered, or will have when `event` is reached."""

    kv: Tensor
    event: torch.cuda.Event | None

    @classmethod
    def just_gathered(cls, kv: Tensor) -> "Parcel":
        return cls(kv, torch.cuda.current_stream(kv.device).record_event() if kv.is_cuda else None)


def keep_freed_memory() -> None:
    """glibc would give each frame's buffers back, and page faults would take most of the time."""
    with suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def gpu_uuid(device: torch.device) -> str:
    """Under Ray every process calls its own GPU number 0."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def hand_to_model(kv: Tensor) -> Tensor:
    """Its memory belongs to another stream, and must not be reused while the model's reads it."""
    if kv.is_cuda:
        kv.record_stream(torch.cuda.current_stream(kv.device))
    return kv


@cache
def _staging_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _allocate(num_bytes: int, device: torch.device) -> Tensor:
    """torch keeps freed memory for the stream that took it, so all links take theirs on one.

    A link is done with a buffer before it lets go of it, so no stream need wait for another.
    """
    with torch.cuda.stream(_staging_stream(device)):
        return torch.empty(num_bytes, dtype=torch.uint8, device=device)


class Side:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="link")
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def on_stream(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    async def run(self, work: Callable[..., _T], *arguments: Any) -> _T:
        def on_stream() -> _T:
            with self.on_stream():
                return work(*arguments)

        return await asyncio.wrap_future(self._thread.submit(on_stream))

    async def empty(self, num_bytes: int) -> Tensor:
        if self._stream is None:
            return torch.from_numpy(np.empty(num_bytes, np.uint8))
        return await self.run(_allocate, num_bytes, self.device)

    async def cut(self, parcel: Parcel, heads: slice) -> Tensor:
        """Some of its heads, as flat bytes."""
        part = parcel.kv[:, :, heads]
        if self._stream is None and part.is_contiguous():
            return part.view(-1)
        return await self.run(self._cut, part, parcel.event)

    async def copy(self, target: Tensor, source: Tensor) -> None:
        """It is complete on return. Within the host, torch would wake a pool of threads for it."""
        if target.is_cuda or source.is_cuda:
            await self.run(target.copy_, source)
        else:
            await self.run(np.copyto, target.numpy(), source.numpy())

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _cut(self, part: Tensor, event: torch.cuda.Event | None) -> Tensor:
        if self._stream is None or event is None:
            return torch.from_numpy(np.ascontiguousarray(part.numpy())).view(-1)
        self._stream.wait_event(event)
        part.record_stream(self._stream)  # the parcel may be dropped before this stream has read it
        return part.contiguous().view(-1)
