"""A router behind a port, on the current event loop. It needs no Ray."""

import asyncio

import uvicorn

from twinpool.proto.errors import StartupError
from twinpool.proto.settings import RouterSettings
from twinpool.router.app import create_app
from twinpool.router.port import BACKLOG, open_port
from twinpool.router.records import Exporter
from twinpool.router.router import Router
from twinpool.router.text.tokenizer import Tokenizer

_KEEP_ALIVE_S = 75  # longer than clients and proxies keep theirs, so it is they who hang up
_LAST_WRITE_S = 2


class RouterServer:
    def __init__(self, settings: RouterSettings) -> None:
        self.router = Router(settings, Tokenizer(settings.checkpoint), _exporter(settings))
        self._socket = open_port(settings.host, settings.port)
        self.port: int = self._socket.getsockname()[1]
        config = uvicorn.Config(
            create_app(self.router),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_LAST_WRITE_S,
        )
        self._http = uvicorn.Server(config)

    async def run(self) -> None:
        """Serve until `stop` has drained."""
        fleet = asyncio.create_task(self.router.fleet.run())
        try:
            await self._http.serve([self._socket])
        finally:
            fleet.cancel()
            await asyncio.to_thread(self.router.records.close)

    async def stop(self, grace_s: float) -> None:
        await self.router.drain(grace_s)
        self._http.should_exit = True


def _exporter(settings: RouterSettings) -> Exporter | None:
    if not settings.otlp_traces_endpoint:
        return None
    try:
        from twinpool.router.tracing import SpanExporter
    except ImportError:
        raise StartupError(
            "otlp_traces_endpoint needs the tracing extra: pip install '.[tracing]' in the checkout"
        ) from None
    return SpanExporter(settings.otlp_traces_endpoint, settings.served_model_name)
