"""One answer that a client is waiting for. A request has `n` of them for each of its prompts."""

from dataclasses import dataclass, field

from twinpool.proto import worker_pb2 as pb
from twinpool.proto.sampling import SamplingParams


@dataclass(eq=False)
class Choice:
    """Its tokens and settings are all that is needed to go on with it on any worker."""

    prompt_ids: list[int]
    params: SamplingParams
    arrival_s: float
    index: int = 0  # among the choices of its prompt
    priority: int = 0
    cache_salt: str = ""
    output_ids: list[int] = field(default_factory=list)

    prefill: pb.Prefill = field(default_factory=pb.Prefill)
    first_token_s: float | None = None
    last_token_s: float | None = None
    longest_gap_s: float = 0.0

    @property
    def num_tokens(self) -> int:
        return len(self.prompt_ids) + len(self.output_ids)

    @property
    def num_tokens_left(self) -> int:
        return self.params.max_tokens - len(self.output_ids)

    def to_wire(self, seq_id: int) -> pb.Request:
        return pb.Request(
            seq_id=seq_id,
            choice=self.index,
            prompt_ids=self.prompt_ids,
            output_ids=self.output_ids,
            sampling=self.params.to_wire(),
            cache_salt=self.cache_salt,
            priority=self.priority,
            arrival_s=self.arrival_s,
        )

    def accept(self, output: pb.Output, now: float) -> float | None:
        """Take the next tokens. Returns the time since the last ones, if there were any."""
        self.output_ids += (token.id for token in output.tokens)
        previous, self.last_token_s = self.last_token_s, now
        if previous is None:
            self.first_token_s = now
            self.prefill.CopyFrom(output.prefill)
            return None
        self.longest_gap_s = max(self.longest_gap_s, now - previous)
        return now - previous
