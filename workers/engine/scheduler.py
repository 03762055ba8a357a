"""Which sequences hold memory, and which of their tokens the next step computes.

There are no phases: each step spends one token budget, on decodes first and then on prompts.
Everything goes by rank (priority, then arrival). The best-ranked waiting sequence is admitted
first, and the worst-ranked holder gives up its memory first, so the oldest always advances.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from twinpool.proto import worker_pb2 as pb
from twinpool.proto.settings import EngineSettings
from twinpool.workers.engine.blocks import BlockPool
from twinpool.workers.engine.sequence import Role, Sequence, State
from twinpool.workers.engine.step import Chunk

_rank = attrgetter("rank")


@dataclass
class Schedule:
    budget: int  # tokens that are left
    chunks: list[Chunk] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)
    evicted: list[Sequence] = field(default_factory=list)  # hand-offs that lost their memory


class Scheduler:
    def __init__(self, settings: EngineSettings, num_blocks: int, totals: pb.Totals) -> None:
        self._settings = settings
        self._block_size = settings.block_size
        # With no more sequences than tokens a step, every decode advances at every step.
        self._num_slots = min(settings.max_num_seqs, settings.max_num_batched_tokens)
        self._blocks = BlockPool(num_blocks)
        self._totals = totals
        self.sequences: dict[int, Sequence] = {}
        # Each sequence is in one of these lists, and each list is sorted by rank.
        self._prompts: list[Sequence] = []  # waiting, to be computed
        self._offers: list[Sequence] = []  # waiting, to receive their KV
        self._running: list[Sequence] = []
        self._receiving: list[Sequence] = []  # parked ones too; each has its slot already
        self._sending: list[Sequence] = []

    def load(self) -> pb.Load:
        return pb.Load(
            running=len(self._running),
            waiting=len(self._prompts) + len(self._offers) + len(self._receiving),
            blocks_held=self._blocks.num_held,
            blocks_total=self._blocks.num_blocks,
            block_size=self._block_size,
        )

    def add(self, seq: Sequence) -> str | None:
        """Queue a sequence, or give the reason why it could never run here."""
        needed = len(seq.prompt_ids) + seq.params.max_tokens
        capacity = min(self._blocks.num_blocks * self._block_size, self._settings.max_model_len)
        if needed > capacity:
            return f"the sequence may reach {needed} tokens, and this worker holds {capacity}"
        if seq.id in self.sequences:
            return "the sequence is here already"
        self.sequences[seq.id] = seq
        insort(self._list_of(seq), seq, key=_rank)
        return None

    def hold(self, seq: Sequence) -> None:
        """Stop computing an outbound sequence, and keep its KV."""
        self._move(seq, State.HOLDING)

    def resume(self, seq: Sequence) -> None:
        """Start computing an inbound sequence, as one of this worker's own."""
        self._move(seq, State.RUNNING)
        seq.role = Role.LOCAL

    def remove(self, seq: Sequence) -> None:
        if seq.state is not State.ENDED:
            self._move(seq, State.ENDED)
            del self.sequences[seq.id]
            self._release_if_unused(seq)

    def pin(self, sequences: Iterable[Sequence]) -> None:
        """Keep the blocks of these sequences, even if they end, until `unpin`."""
        for seq in sequences:
            seq.num_plans_in_flight += 1

    def unpin(self, sequences: Iterable[Sequence]) -> None:
        for seq in sequences:
            seq.num_plans_in_flight -= 1
            self._release_if_unused(seq)

    def advance(self, seq: Sequence, num_tokens: int) -> None:
        """Note that the KV of the next tokens is in the cache, computed or received."""
        first = seq.num_computed_tokens // self._block_size
        seq.num_computed_tokens += num_tokens
        last = seq.num_computed_tokens // self._block_size
        if last > first and self._settings.enable_prefix_caching:
            hashes = seq.block_hashes(self._block_size, first, last)
            for block, block_hash in zip(seq.block_ids[first:last], hashes, strict=True):
                self._blocks.publish(block, block_hash)

    def schedule(self, now: float) -> Schedule:
        """Choose the next step. No plan may be in flight: a preempted block is reused at once."""
        step = Schedule(self._settings.max_num_batched_tokens)
        for seq in self._running.copy():
            self._grow(seq, step)
        for seq in sorted(self._running, key=lambda seq: seq.num_uncomputed_tokens > 1):
            self._spend(seq, step)
        while (waiting := self._next_in_line(step)) and self._admit(waiting, step, now):
            pass
        return step

    def _grow(self, seq: Sequence, step: Schedule) -> None:
        """Find blocks for every known token, from worse-ranked sequences if need be."""
        while seq.state is State.RUNNING:
            missing = self._num_blocks_for(seq.num_tokens) - len(seq.block_ids)
            if missing <= 0:
                return
            if blocks := self._blocks.acquire(missing):
                seq.block_ids += tuple(blocks)
                return
            holders = (self._running, self._receiving, self._sending)
            self._preempt(max((each[-1] for each in holders if each), key=_rank), step)

    def _preempt(self, seq: Sequence, step: Schedule) -> None:
        self._totals.preemptions += 1
        if seq.role is Role.LOCAL:
            self._move(seq, State.WAITING)
            self._release(seq)
        else:
            self.remove(seq)
            step.evicted.append(seq)

    def _spend(self, seq: Sequence, step: Schedule) -> None:
        if num_tokens := min(seq.num_uncomputed_tokens, step.budget):
            step.chunks.append(seq.next_chunk(num_tokens))
            step.budget -= num_tokens

    def _next_in_line(self, step: Schedule) -> Sequence | None:
        if len(self._running) + len(self._receiving) >= self._num_slots:
            return None
        # An offer needs none of the budget, so it does not queue behind a prompt that does.
        heads = self._offers[:1] + (self._prompts[:1] if step.budget else [])
        return min(heads, key=_rank, default=None)

    def _admit(self, seq: Sequence, step: Schedule, now: float) -> bool:
        """Give a sequence blocks for all of its tokens, or nothing."""
        inbound = seq.role is Role.INBOUND
        # The last known token is always computed, for its logits. For an inbound sequence that is
        # the one that the sender is about to sample.
        num_tokens = seq.num_tokens + inbound
        hashes = seq.block_hashes(self._block_size, 0, (num_tokens - 1) // self._block_size)
        prefix = self._blocks.find_prefix(hashes)
        num_cached = len(prefix) * self._block_size
        may_be_partial = inbound or self._settings.enable_chunked_prefill
        if not may_be_partial and num_tokens - num_cached > step.budget:
            return False
        blocks = self._blocks.acquire(self._num_blocks_for(num_tokens) - len(prefix), prefix)
        if blocks is None:
            return False

        seq.block_ids, seq.num_computed_tokens = tuple(blocks), num_cached
        self._move(seq, State.HOLDING if inbound else State.RUNNING)
        step.admitted.append(seq)
        if not inbound:
            self._note_first_admission(seq, now)
            self._spend(seq, step)
        return True

    def _note_first_admission(self, seq: Sequence, now: float) -> None:
        if seq.admitted_at is None and seq.num_output_tokens == 0:
            seq.admitted_at, seq.num_cached_tokens = now, seq.num_computed_tokens
            if self._settings.enable_prefix_caching:
                self._totals.prefix_cache_queries += seq.num_tokens
                self._totals.prefix_cache_hits += seq.num_cached_tokens

    def _move(self, seq: Sequence, state: State) -> None:
        """The one place where a sequence's state changes."""
        source = self._list_of(seq)
        del source[bisect_left(source, seq.rank, key=_rank)]
        seq.state = state
        if state is not State.ENDED:
            insort(self._list_of(seq), seq, key=_rank)

    def _list_of(self, seq: Sequence) -> list[Sequence]:
        inbound = seq.role is Role.INBOUND
        if seq.state is State.WAITING:
            return self._offers if inbound else self._prompts
        if seq.state is State.HOLDING:
            return self._receiving if inbound else self._sending
        return self._running

    def _release_if_unused(self, seq: Sequence) -> None:
        if seq.state is State.ENDED and not seq.num_plans_in_flight:
            self._release(seq)

    def _release(self, seq: Sequence) -> None:
        self._blocks.release(seq.block_ids)
        seq.block_ids, seq.num_computed_tokens = (), 0

    def _num_blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)
