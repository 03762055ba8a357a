"""Where a sequence's prompt is computed, and where its answer is written."""

from collections.abc import Collection
from dataclasses import dataclass, field

from twinpool.proto import worker_pb2 as pb
from twinpool.proto.settings import Disaggregation, WorkerInfo
from twinpool.router.choice import Choice


@dataclass(eq=False)
class WorkerView:
    """What a router knows of a worker that it is attached to."""

    info: WorkerInfo
    load: pb.Load = field(default_factory=pb.Load)
    # Booked when a sequence is placed, so that a burst is spread before any report comes back.
    num_prefill_tokens: int = 0
    num_decoding: int = 0


@dataclass(frozen=True)
class Placement:
    prefill: WorkerView
    decode: WorkerView

    @property
    def is_split(self) -> bool:
        return self.prefill is not self.decode


def place(
    choice: Choice, workers: Collection[WorkerView], mode: Disaggregation
) -> Placement | None:
    """The least-loaded worker of each pool. When a pool is empty, the other does its work."""
    ready = [worker for worker in workers if worker.info.state == "ready"]
    if not ready:
        return None
    prefillers = [worker for worker in ready if worker.info.pool == "prefill"]
    decoders = [worker for worker in ready if worker.info.pool == "decode"]
    decode = min(decoders or ready, key=lambda each: (each.num_decoding, each.num_prefill_tokens))
    is_idle = not (decode.num_decoding or decode.num_prefill_tokens)
    if not (prefillers and decoders) or mode == "never" or (mode == "auto" and is_idle):
        return Placement(decode, decode)
    prefill = min(prefillers, key=lambda each: each.num_prefill_tokens)
    return Placement(prefill, decode if choice.num_tokens_left > 1 else prefill)
