"""The Ray actors: thin shells that run a worker or a router, and tell the supervisor how it goes.

Each imports its own half of the product when it starts, and neither pays for the other's.
"""

import asyncio
import gc
import logging
import os
import sys
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from twinpool.proto.errors import StartupError
from twinpool.proto.fingerprint import Fingerprint
from twinpool.proto.settings import RouterSettings, WorkerInfo, WorkerSettings

_LOOPBACK = "127.0.0.1"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Running:
    node: str
    pid: int


@dataclass(frozen=True)
class Progress:
    phase: str


@dataclass(frozen=True)
class WorkerReady:
    address: str
    fingerprint: Fingerprint


@dataclass(frozen=True)
class RouterListening:
    port: int


@dataclass(frozen=True)
class RouterWarm:
    max_sequence_len: int


@dataclass(frozen=True)
class Ended:
    reason: str


Event = Running | Progress | WorkerReady | RouterListening | RouterWarm | Ended


def _freeze_heap() -> None:
    """A full collection would walk all that start-up made, and stall every stream for 100 ms."""
    gc.collect()
    gc.freeze()


class _Actor:
    def __init__(self, user_home: str, main: Coroutine[Any, Any, None]) -> None:
        os.environ["HOME"] = user_home  # not Ray's private one: compiled kernels are cached here
        logging.basicConfig(format="%(levelname)s %(message)s")
        logging.getLogger("twinpool").setLevel(logging.INFO)
        self._main = main
        self._task: asyncio.Task[None] | None = None
        self._events: asyncio.Queue[Event] = asyncio.Queue()

    async def next_event(self) -> Event:
        """The supervisor always has one of these calls waiting, so it sees a death at once."""
        self._task = self._task or asyncio.create_task(self._run())
        return await self._events.get()

    async def _run(self) -> None:
        try:
            await self._main
            reason = "it stopped"
        except StartupError as error:
            reason = str(error)
        except Exception as error:
            log.exception("crashed")
            reason = f"it crashed: {error!r}"
        self._events.put_nowait(Ended(reason))


class WorkerActor(_Actor):
    def __init__(self, user_home: str, worker_id: str, settings: WorkerSettings) -> None:
        super().__init__(user_home, self._serve(worker_id, settings))
        self._events.put_nowait(Running(_LOOPBACK, os.getpid()))

    async def _serve(self, worker_id: str, settings: WorkerSettings) -> None:
        from twinpool.workers.worker import load_worker

        loop = asyncio.get_running_loop()

        def on_progress(phase: str) -> None:
            loop.call_soon_threadsafe(self._events.put_nowait, Progress(phase))

        worker = await load_worker(worker_id, settings, on_progress)
        _freeze_heap()
        address = await worker.service.listen(_LOOPBACK)
        self._events.put_nowait(WorkerReady(address, worker.fingerprint))
        await worker.service.run()


class RouterActor(_Actor):
    def __init__(self, user_home: str, settings: RouterSettings) -> None:
        super().__init__(user_home, self._serve(settings))
        # transformers imports torch wherever it finds it: seconds, and 200 MB, for a tokenizer.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        os.environ.update(TRANSFORMERS_NO_ADVISORY_WARNINGS="1", TOKENIZERS_PARALLELISM="false")

    async def set_workers(self, workers: Sequence[WorkerInfo]) -> None:
        self._server.router.fleet.set_workers(workers)

    async def stop(self, grace_s: float) -> None:
        await self._server.stop(grace_s)
        if self._task:
            await self._task

    async def _serve(self, settings: RouterSettings) -> None:
        from twinpool.router.server import RouterServer

        self._server = RouterServer(settings)
        _freeze_heap()
        self._events.put_nowait(RouterListening(self._server.port))
        announcing = asyncio.create_task(self._announce_warm())
        await self._server.run()
        announcing.cancel()

    async def _announce_warm(self) -> None:
        fleet = self._server.router.fleet
        await fleet.is_warm.wait()
        self._events.put_nowait(RouterWarm(fleet.max_sequence_len))
