"""Putting a worker together: load the model on its own thread, and serve an engine over it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from twinpool.proto.fingerprint import Fingerprint, fingerprint
from twinpool.proto.settings import WorkerSettings
from twinpool.workers.calibration import time_steps
from twinpool.workers.engine.engine import Engine
from twinpool.workers.engine.step import Plan, StepResult
from twinpool.workers.model.runner import ModelRunner
from twinpool.workers.service import WorkerService


@dataclass(frozen=True)
class ThreadExecutor:
    """Runs plans on the thread that loaded the model: thread counts and devices are per thread."""

    runner: ModelRunner
    thread: ThreadPoolExecutor

    def execute(self, plan: Plan) -> Future[StepResult]:
        return self.thread.submit(self.runner.run, plan)


@dataclass(frozen=True)
class Worker:
    service: WorkerService
    runner: ModelRunner
    fingerprint: Fingerprint
    thread: ThreadPoolExecutor

    def retune(self, settings: WorkerSettings) -> None:
        """Take new targets, scheduler keys and a new share of the cores, from the next step on."""
        self.thread.submit(self.runner.use_threads, settings.num_threads)
        self.service.retune(settings)


async def load_worker(
    worker_id: str, settings: WorkerSettings, on_progress: Callable[[str], None] = lambda _: None
) -> Worker:
    """A warm worker, which needs no Ray. Call its service's `listen` and then `run`."""
    thread = ThreadPoolExecutor(1, thread_name_prefix="model")
    runner = await asyncio.wrap_future(thread.submit(ModelRunner, settings, on_progress))
    ours = fingerprint(settings, runner.kv_dtype)
    engine = Engine(worker_id, settings, ours, runner.num_blocks)
    on_progress("timing steps")
    timings = thread.submit(time_steps, runner.run, settings.engine, runner.num_blocks)
    engine.step_model.calibrate(await asyncio.wrap_future(timings))
    tick_s = settings.transfer_timeout_s / 8
    service = WorkerService(engine, ThreadExecutor(runner, thread), tick_s)
    return Worker(service, runner, ours, thread)
