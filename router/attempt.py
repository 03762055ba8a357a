"""One placement of a choice: who owns it, how far it has got, and the load that it has booked."""

from twinpool.proto import worker_pb2 as pb
from twinpool.router.choice import Choice
from twinpool.router.placement import Option
from twinpool.router.worker_view import WorkerView


class Attempt:
    """A split attempt begins on the prefill worker.

    It passes to the decode worker once the router has both the sender's token and the receiver's
    word that the KV is parked, in either order.
    """

    def __init__(self, attempt_id: int, choice: Choice, option: Option) -> None:
        self.id = attempt_id
        self.choice = choice
        self.owner = option.prefill.worker  # the only worker whose tokens are accepted
        self._option = option
        self._num_earlier_tokens = len(choice.output_ids)
        self._has_token = self._is_reserved = self._is_parked = False
        self.owner.prompts[self.id] = option.prefill.booking
        if decode := option.decode:
            decode.worker.booked.add(decode.num_context_tokens)

    @property
    def workers(self) -> list[WorkerView]:
        """Those that may hold something for it."""
        return list(dict.fromkeys((self.owner, self._option.last_worker)))

    @property
    def is_decoding(self) -> bool:
        return self._has_token and self.owner is self._option.last_worker

    def submit(self, now: float) -> pb.Command:
        submit = pb.Submit(request=self.choice.to_wire(self.id, now))
        if len(self.workers) > 1:
            peer = self._option.last_worker.info
            submit.hand_off_to.CopyFrom(pb.Peer(worker_id=peer.id, address=peer.address))
        return pb.Command(submit=submit)

    def on_progress(self, worker: WorkerView, num_computed_tokens: int, now: float) -> None:
        if worker is self.owner:
            self._option.prefill.booking.num_computed_tokens = num_computed_tokens
            self.choice.timeline.enter("prefill", now)
            if self.choice.num_cached_tokens is None:
                self.choice.num_cached_tokens = num_computed_tokens
        elif worker in self.workers:
            self._is_reserved = True
            if self._has_token:
                self.choice.timeline.enter("transfer", now)

    def on_tokens(self, now: float) -> pb.Command | None:
        """This and `on_parked` return the command for the new owner, if it is time to resume."""
        if not self._has_token:
            self._has_token = True
            del self.owner.prompts[self.id]
            if decode := self._option.decode:
                decode.worker.streaming.add(decode.num_context_tokens)
        if self.is_decoding:
            self.choice.timeline.enter("decode", now)
            return None
        self.choice.timeline.enter("transfer" if self._is_reserved else "memory", now)
        return self._resume(now) if self._is_parked else None

    def on_parked(self, now: float) -> pb.Command | None:
        self._is_parked = True
        return self._resume(now) if self._has_token else None

    def unbook(self) -> None:
        self._option.prefill.worker.prompts.pop(self.id, None)
        if decode := self._option.decode:
            decode.worker.booked.remove(decode.num_context_tokens)
            if self._has_token:
                decode.worker.streaming.remove(decode.num_context_tokens)

    def _resume(self, now: float) -> pb.Command:
        self.owner = self._option.last_worker
        self.choice.timeline.enter("decode", now)
        sampled = self.choice.output_ids[self._num_earlier_tokens :]
        waited_s = self.choice.waited_s(now)
        return pb.Command(resume=pb.Resume(seq_id=self.id, token_ids=sampled, waited_s=waited_s))
