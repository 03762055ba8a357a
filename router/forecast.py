"""What would follow from giving one more prompt, or one more stream, to a worker."""

from dataclasses import dataclass
from itertools import islice

from twinpool.proto.cost import Work
from twinpool.proto.pacing import Job, most_streams, pace, triage
from twinpool.proto.settings import Slo
from twinpool.router.choice import Choice
from twinpool.router.worker_view import PromptBooking, WorkerView

_HORIZON = 64  # a worker's newest prompts; any before them are late, and give way
_CAUTION = 1.25  # a forecast knows nothing of the streams and the shorter prompts still to come


@dataclass(frozen=True)
class PrefillForecast:
    worker: WorkerView
    booking: PromptBooking
    ttft_s: float  # from now
    is_late: bool
    num_misses: int  # of TTFT targets: its own or others'
    delay_s: float  # its own wait, plus all that it adds to others'


@dataclass(frozen=True)
class DecodeForecast:
    worker: WorkerView
    num_context_tokens: int
    num_cached_tokens: int
    step_s: float
    num_misses: int
    delay_s: float


def forecast_prefill(worker: WorkerView, choice: Choice, slo: Slo, now: float) -> PrefillForecast:
    """The worker's own scheduling rule, run on the prompts that it has, with and without this."""
    costs, streams = worker.costs, worker.streaming
    decodes = Work.of_streams(streams.num_streams, streams.num_tokens)
    its_pace = pace(costs, slo, decodes, 0 if worker.booked.num_streams else None)
    deadline = now - choice.waited_s(now) + slo.ttft_s(choice.num_tokens)
    cached = min(worker.num_cached_tokens(choice.prompt), choice.num_tokens - 1)
    booking = PromptBooking(choice.priority, deadline, choice.num_tokens, cached)

    bookings = [*islice(reversed(worker.prompts.values()), _HORIZON), booking]
    jobs = [
        Job(
            each.priority,
            (each.deadline - now) / _CAUTION,
            its_pace.elapsed_s(each.prefill_s(costs)),
        )
        for each in bookings
    ]
    before, after = triage(jobs[:-1]), triage(jobs)
    own = next(turn for turn in after if turn.job == len(jobs) - 1)
    unseen_s = (len(worker.prompts) + 1 - len(jobs)) * after[-1].done_in_s / len(jobs)
    ttft_s = own.done_in_s + (unseen_s if own.is_late else 0)
    others_s = sum(t.done_in_s for t in after) - own.done_in_s - sum(t.done_in_s for t in before)

    # What fits in one step costs a stream nothing that it was promised. Beyond that, each loses
    # the time that the prompt takes, and an idle decode worker answers for the stream to come.
    num_harmed = max(streams.num_streams, worker.info.pool == "decode")
    harm_s = num_harmed * max(0, booking.prefill_s(costs) - its_pace.room_s)
    num_misses = sum(turn.is_late for turn in after) - sum(turn.is_late for turn in before)
    delay_s = ttft_s + others_s + harm_s
    return PrefillForecast(worker, booking, ttft_s, own.is_late, num_misses, delay_s)


def forecast_decode(
    worker: WorkerView, choice: Choice, slo: Slo, num_output_tokens: int
) -> DecodeForecast:
    costs, booked, load = worker.costs, worker.booked, worker.load
    context = choice.num_tokens + num_output_tokens // 2
    num_streams, num_tokens = booked.num_streams + 1, booked.num_tokens + context
    step_s = costs.of(Work.of_streams(num_streams, num_tokens))
    added_s = step_s - costs.of(Work.of_streams(booked.num_streams, booked.num_tokens))
    must_wait = (
        num_streams > min(load.slots_total, most_streams(costs, slo, num_tokens / num_streams))
        or num_tokens > load.blocks_total * load.block_size
    )
    delay_s = num_output_tokens * (step_s + booked.num_streams * added_s)
    cached = worker.num_cached_tokens(choice.prompt)
    return DecodeForecast(worker, context, cached, step_s, must_wait, delay_s)
