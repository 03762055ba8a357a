"""In-flight batches: the order of the plans that are running, their pins and their timing."""

import math
from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from twinpool.cost_model.step_model import Timing
from twinpool.proto.heartbeat import StepInFlight
from twinpool.proto.step_costs import Work
from twinpool.workers.engine.kv_cache_manager import KVCacheManager
from twinpool.workers.engine.sequence import Sequence
from twinpool.workers.step import Plan


class InFlightBatch(NamedTuple):
    plan: Plan
    step: StepInFlight
    planned_at: float
    sequences: list[Sequence]  # of its chunks, in order, and then of its spans


class InFlightBatches:
    """The plans that have been given out and not yet applied. Each pins its sequences' blocks."""

    def __init__(self, kv_cache_manager: KVCacheManager) -> None:
        self._kv_cache_manager = kv_cache_manager
        self._batches: deque[InFlightBatch] = deque()
        self._numbers = count()
        self.busy_s = 0.0  # that all plans have taken
        self._last_ended_at = self._last_computed_at = -math.inf

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[InFlightBatch]:
        return iter(self._batches)

    @property
    def running(self) -> InFlightBatch:
        return self._batches[0]

    @property
    def last(self) -> InFlightBatch:
        return self._batches[-1]

    @property
    def computing(self) -> list[InFlightBatch]:
        """The batches that have chunks. The others only copy KV."""
        return [each for each in self._batches if each.plan.chunks]

    @property
    def running_since(self) -> float:
        return self.began_at(self.running)

    def began_at(self, batch: InFlightBatch) -> float:
        """An overlapped plan began when the one before it ended."""
        return max(batch.planned_at, self._last_ended_at)

    def begin(self, plan: Plan, sequences: list[Sequence], work: Work, now: float) -> None:
        self._kv_cache_manager.pin(sequences, plan.chunks)
        step = StepInFlight(next(self._numbers), work)
        self._batches.append(InFlightBatch(plan, step, now, sequences))

    def mark_computed(self) -> InFlightBatch:
        """The running batch has its result. It stays pinned until `end`."""
        batch = self._batches[0]
        self._kv_cache_manager.mark_computed(batch.sequences, batch.plan.chunks)
        return batch

    def end(self, now: float) -> Timing:
        seconds, self._last_ended_at = now - self.running_since, now
        self.busy_s += max(0, seconds)
        batch = self._batches.popleft()
        is_overlapped = batch.planned_at < self._last_computed_at
        if batch.plan.chunks:
            self._last_computed_at = now
        self._kv_cache_manager.unpin(batch.sequences)
        return Timing(batch.step.work, seconds, is_overlapped)
