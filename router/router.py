"""What the HTTP routes share: the tokenizer, the fleet, and whether requests are taken."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from twinpool.proto.settings import RouterSettings
from twinpool.router.choice import Choice
from twinpool.router.errors import ApiError
from twinpool.router.fleet import Fleet
from twinpool.router.generation import Generation, TextSettings
from twinpool.router.metrics import Metrics
from twinpool.router.text.tokenizer import Tokenizer

_T = TypeVar("_T")
_TOKENIZER_THREADS = 8  # enough that short prompts need not queue behind a few long ones


class Router:
    def __init__(self, settings: RouterSettings, tokenizer: Tokenizer) -> None:
        self.settings = settings
        self.tokenizer = tokenizer
        self._metrics = Metrics(settings)
        self.fleet = Fleet(settings, self._metrics)
        self._threads = ThreadPoolExecutor(_TOKENIZER_THREADS, thread_name_prefix="tokenizer")
        self._is_draining = False
        self._num_requests = 0
        self._is_idle = asyncio.Event()

    def check_accepting(self) -> None:
        if self._is_draining:
            raise ApiError(503, "the server is shutting down")
        if not self.fleet.is_warm.is_set():
            raise ApiError(503, "the workers are still starting")

    @contextmanager
    def accept(self) -> Iterator[None]:
        """Refuse a request, or count it as in flight until its last byte is written."""
        self.check_accepting()
        self._num_requests += 1
        self._is_idle.clear()
        try:
            yield
        finally:
            self._num_requests -= 1
            if not self._num_requests:
                self._is_idle.set()

    async def off_loop(self, work: Callable[[], _T]) -> _T:
        """Run parsing and tokenizing where they cannot hold up the streams."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def generate(self, prompts: Sequence[Sequence[Choice]], text: TextSettings) -> Generation:
        return Generation(self.fleet, self._metrics, self.tokenizer.vocabulary, prompts, text)

    def status(self) -> dict[str, Any]:
        return {
            "model": self.settings.served_model_name,
            "max_sequence_len": self.fleet.max_sequence_len,
            "requests_in_flight": self._num_requests,
            "workers": self.fleet.worker_statuses(),
        }

    async def drain(self, grace_s: float) -> None:
        """Take no more requests, wait for those in flight, and end the rest with an error."""
        self._is_draining = True
        if self._num_requests:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_idle.wait(), grace_s)
        self.fleet.fail_all(ApiError(503, "the server shut down before the answer was finished"))
