"""What this router's requests ask of each pool, wherever they were placed: for the autoscaler."""

from collections.abc import Collection

from twinpool.proto.cost import NO_WORK, Work
from twinpool.proto.pulse import Demand, Flow
from twinpool.router.choice import Choice
from twinpool.router.placement import Option, Placer
from twinpool.router.worker_view import WorkerView


class DemandMeter:
    def __init__(self, placer: Placer, now: float) -> None:
        self._placer = placer
        self._taken_at = now
        self._flows: list[Flow] = []
        # For each choice, how many of its tokens have been counted as expected, and as written.
        self._counted: dict[Choice, tuple[int, int]] = {}

    def on_placed(self, choice: Choice, option: Option | None) -> None:
        """Only the first call for a choice counts. With no option, there was no worker."""
        if choice in self._counted:
            return
        self._counted[choice] = (0, 0)
        start = option.prefill.booking.num_computed_tokens if option else 0
        work = _prompt(start, choice.num_tokens)
        is_short = option is not None and option.is_short_and_local
        self._flows.append(Flow(short_prompts=work) if is_short else Flow(prompts=work))

    def on_ended(self, choice: Choice) -> None:
        if choice in self._counted:
            self._count(choice, len(choice.output_ids))
            del self._counted[choice]

    def take(self, workers: Collection[WorkerView], now: float) -> Demand:
        for choice in self._counted:
            usual = min(choice.params.max_tokens, self._placer.usual_length)
            self._count(choice, max(len(choice.output_ids), usual))
        flow = Flow(*map(Work.total, zip(Flow(), *self._flows, strict=True)))
        seconds, self._taken_at, self._flows = now - self._taken_at, now, []
        prompts = [booking for worker in workers for booking in worker.prompts.values()]
        streams = [choice.num_tokens for choice in self._counted if choice.output_ids]
        return Demand(
            seconds,
            flow,
            backlog=Work.total(_prompt(p.num_computed_tokens, p.num_tokens) for p in prompts),
            backlog_target_s=sum(self._placer.slo.ttft_s(p.num_tokens) for p in prompts),
            streams=Work.of_streams(len(streams), sum(streams)),
            num_choices=len(self._counted),
        )

    def _count(self, choice: Choice, num_expected: int) -> None:
        was_expected, was_written = self._counted[choice]
        self._counted[choice] = num_expected, len(choice.output_ids)
        expected = _decodes(choice, was_expected, num_expected)
        written = _decodes(choice, was_written, len(choice.output_ids))
        self._flows.append(Flow(expected=expected, written=written))


def _prompt(start: int, end: int) -> Work:
    return Work.of_chunks([(start, end - start, True)])


def _decodes(choice: Choice, start: int, end: int) -> Work:
    """Of these tokens of its answer, the first of which the prefill gave. It may be negative."""
    start, end = max(1, start), max(1, end)
    if start == end:
        return NO_WORK
    num_tokens, context = end - start, len(choice.prompt) + (start + end) / 2
    return Work.of_streams(num_tokens, num_tokens * context)._replace(steps=0)
