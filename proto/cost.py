"""The cost model: what a step and a transfer take, in seconds.

It sizes prefill chunks, orders prompts, picks workers and decides whether to split.
"""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from operator import mul
from typing import NamedTuple, Self

from twinpool.proto import worker_pb2 as pb
from twinpool.proto.fit import LinearFit

_REFIT_AFTER_S = 0.1  # of steps
_NUM_OVERRUNS = 200
_LOOPBACK_BYTE_S = 1 / 0.5e9  # about what gRPC does; assumed until a link has carried some bulk
_BULK_BYTES = 1 << 20
_FIRST_MARGIN = 1.3  # until real steps have shown how noisy this machine is


class Work(NamedTuple):
    """The sums in which one step's time is close to linear."""

    steps: float = 1
    tokens: float = 0  # new ones
    pairs: float = 0  # of a new token and one that it attends to
    context: float = 0  # tokens whose KV is read
    samples: float = 0

    @classmethod
    def of_chunks(cls, chunks: Iterable[tuple[int, int, bool]]) -> Self:
        """Each chunk is its first position, its length, and whether a token is sampled after it."""
        tokens = pairs = context = samples = 0.0
        for start, length, is_sampled in chunks:
            tokens += length
            pairs += length * (start + length / 2)
            context += start + length
            samples += is_sampled
        return cls(1, tokens, pairs, context, samples)

    @classmethod
    def of_streams(cls, num_streams: int, num_context_tokens: float) -> Self:
        return cls(1, num_streams, num_context_tokens, num_context_tokens, num_streams)


@dataclass(frozen=True)
class StepCosts:
    """Seconds for one unit of each field of `Work`, and how far to trust them."""

    step_s: float = 0.0
    token_s: float = 0.0
    pair_s: float = 0.0
    context_s: float = 0.0
    sample_s: float = 0.0
    margin: float = 1.0  # 99 in 100 steps that read a prompt end within this times their prediction
    median_error: float | None = None

    def of(self, work: Work) -> float:
        rates = (self.step_s, self.token_s, self.pair_s, self.context_s, self.sample_s)
        return float(sum(map(mul, rates, work)))

    def of_chunk(self, start: int, length: int) -> float:
        """What a prompt's tokens from `start` add to a step, the sample at their end included."""
        arithmetic = length * (self.token_s + self.pair_s * (start + length / 2))
        return arithmetic + self.context_s * (start + length) + self.sample_s

    def longest_chunk(self, start: int, seconds: float) -> float:
        """The inverse of `of_chunk`, which is a quadratic in the length."""
        linear = self.token_s + self.pair_s * start + self.context_s
        if not (linear or self.pair_s):
            return math.inf
        left = seconds - self.of_chunk(start, 0)
        if left <= 0:
            return 0
        return 2 * left / (linear + math.sqrt(linear**2 + 2 * self.pair_s * left))

    def to_wire(self) -> pb.Costs:
        return pb.Costs(**asdict(self))

    @classmethod
    def from_wire(cls, wire: pb.Costs) -> Self:
        values = {each.name: getattr(wire, each.name) for each in fields(cls)}
        if not wire.HasField("median_error"):
            del values["median_error"]
        return cls(**values)


class StepModel:
    """A worker's costs, fitted at warm-up and corrected from each real step."""

    def __init__(self, itl_s: float) -> None:
        self.costs = StepCosts()
        self._fit = LinearFit(len(Work._fields))
        self._long_step_s = itl_s / 2
        self._overruns = deque([_FIRST_MARGIN] * 2, maxlen=_NUM_OVERRUNS)
        self._unfitted_s = 0.0

    def calibrate(self, timings: Iterable[tuple[Work, float]]) -> None:
        for work, seconds in timings:
            self._fit.observe(_kind(work), work, seconds)
        self._refit()

    def observe(self, work: Work, seconds: float) -> None:
        if work.tokens > work.samples and (predicted := self.costs.of(work)):
            # The margin is for steps near the ITL target. A hiccup that doubles a short step says
            # that a long one may be late by as many seconds, not that it may take twice as long.
            self._overruns.append(1 + (seconds - predicted) / max(predicted, self._long_step_s))
        self._fit.observe(_kind(work), work, seconds)
        self._unfitted_s += seconds
        if self._unfitted_s >= _REFIT_AFTER_S:
            self._refit()

    def _refit(self) -> None:
        self._unfitted_s = 0.0
        self._fit.refit()
        p99 = sorted(self._overruns)[int(0.99 * len(self._overruns))]
        step_s, token_s, pair_s, context_s, sample_s = self._fit.rates
        error = self._fit.median_error
        self.costs = StepCosts(step_s, token_s, pair_s, context_s, sample_s, max(1, p99), error)


def _kind(work: Work) -> tuple[int, int, bool]:
    """Steps within a factor of two in tokens, and of four in context, are of one kind."""
    context_class = (int(work.context) >> 8).bit_length() // 2
    return int(work.tokens).bit_length(), context_class, work.tokens > work.samples


class LinkModel:
    """The time that KV takes from one worker to another, corrected from each real transfer."""

    def __init__(self) -> None:
        self._fit = LinearFit(2)
        self.num_transfers = 0

    @property
    def median_error(self) -> float | None:
        return self._fit.median_error

    @property
    def rates(self) -> tuple[float, float]:
        """Seconds for a transfer, and for a byte."""
        transfer_s, byte_s = self._fit.rates
        return transfer_s, byte_s or _LOOPBACK_BYTE_S

    def of(self, num_bytes: float) -> float:
        transfer_s, byte_s = self.rates
        return transfer_s + byte_s * num_bytes

    def observe(self, num_bytes: int, seconds: float) -> None:
        self.num_transfers += 1
        # A small transfer is all latency, and would say nonsense about the time for a byte.
        amounts = (1, num_bytes if num_bytes >= _BULK_BYTES else 0)
        self._fit.observe(num_bytes.bit_length() // 2, amounts, seconds)
        self._fit.refit()
