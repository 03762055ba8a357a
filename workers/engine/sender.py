"""The sending end of hand-offs: offer, send what the receiver lacks, release when it has all.

A transfer's deadline runs only while the receiver owes an answer, to the offer or to a frame, and
any receipt restarts it. So a long prefill or a long wait for memory is no failure, and silence is.
"""

from collections import Counter
from dataclasses import dataclass

from twinpool.proto import worker_pb2 as pb
from twinpool.proto.fingerprint import Fingerprint
from twinpool.proto.settings import WorkerSettings
from twinpool.workers.engine.outbox import CloseTransfer, OpenTransfer, Outbox, SendFrame
from twinpool.workers.engine.roster import Roster
from twinpool.workers.engine.sequence import Sequence, State
from twinpool.workers.engine.step import KvSpan

FRAME_BYTES = 1 << 20  # gRPC is a third as fast with frames of 64 KiB


@dataclass
class _Transfer:
    seq: Sequence
    address: str
    offer: pb.Offer
    delivery: pb.Delivery
    num_tokens: int
    is_open: bool = False
    is_reserved: bool = False
    # held <= arrived <= sent <= gathered <= num_tokens
    num_held: int = 0
    num_arrived: int = 0
    num_sent: int = 0
    num_gathered: int = 0
    waiting_since: float = 0.0
    on_link_since: float = 0.0

    @property
    def is_owed_answer(self) -> bool:
        return self.is_open and (not self.is_reserved or self.num_sent > self.num_held)


class Sender:
    def __init__(
        self,
        settings: WorkerSettings,
        fingerprint: Fingerprint,
        roster: Roster,
        outbox: Outbox,
    ) -> None:
        shape = settings.checkpoint.shape
        self._num_kv_heads = shape.num_kv_heads
        self._frame_tokens = max(1, FRAME_BYTES // shape.kv_bytes_per_token)
        # For each peer: one step's KV can be on its way while the next step's is gathered.
        self._window_tokens = 2 * settings.engine.max_num_batched_tokens
        self._timeout_s = settings.transfer_timeout_s
        self._fingerprint = fingerprint
        self._roster = roster
        self._outbox = outbox
        self._planned: dict[int, _Transfer] = {}  # their prefill has not started
        self._transfers: dict[int, _Transfer] = {}

    def add(self, seq: Sequence, submit: pb.Submit) -> None:
        peer = submit.hand_off_to
        offer = pb.Offer(
            request=submit.request,
            router_id=seq.router_id,
            receiver_id=peer.worker_id,
            fingerprint=self._fingerprint,
        )
        delivery = pb.Delivery(receiver_id=peer.worker_id)
        self._planned[seq.id] = _Transfer(seq, peer.address, offer, delivery, seq.num_tokens)

    def admitted(self, seq: Sequence, now: float) -> None:
        """The prefill starts, with blocks for the whole prompt: now it is worth a reservation."""
        transfer = self._transfers[seq.id] = self._planned.pop(seq.id)
        transfer.is_open, transfer.waiting_since = True, now
        self._outbox.progress(seq)
        self._outbox.put(OpenTransfer(seq.id, transfer.address, transfer.offer))

    def prefilled(self, seq: Sequence) -> None:
        self._roster.hold(seq)
        self._release_if_done(self._transfers[seq.id])

    def evicted(self, seq: Sequence) -> None:
        self._give_up(seq, pb.Notice.YIELDED)

    def drop(self, seq: Sequence) -> None:
        self._planned.pop(seq.id, None)
        if transfer := self._transfers.pop(seq.id, None):
            self._close(transfer)

    def take_gathers(self) -> tuple[KvSpan, ...]:
        """A span for each frame that is computed, wanted, and within its peer's window."""
        transfers = [each for each in self._transfers.values() if each.is_reserved]
        unanswered: Counter[str] = Counter()
        for each in transfers:
            unanswered[each.address] += each.num_gathered - each.num_held
        spans = []
        for each in transfers:
            room = self._window_tokens - unanswered[each.address]
            end = min(each.seq.num_computed_tokens, each.num_gathered + room)
            for start in range(each.num_gathered, end, self._frame_tokens):
                each.num_gathered = min(start + self._frame_tokens, end)
                unanswered[each.address] += each.num_gathered - start
                spans.append(each.seq.span(start, each.num_gathered))
        return tuple(spans)

    def gathered(self, span: KvSpan, data: bytes, now: float) -> None:
        if transfer := self._transfers.get(span.seq_id):
            if not transfer.is_owed_answer:
                transfer.waiting_since = now
            if transfer.num_arrived == transfer.num_sent:
                transfer.on_link_since = now
            transfer.num_sent = span.end
            transfer.delivery.num_bytes += len(data)
            frame = pb.Frame(start=span.start, end=span.end, head_end=self._num_kv_heads, data=data)
            self._outbox.put(SendFrame(span.seq_id, frame))

    def on_receipt(self, seq_id: int, receipt: pb.Receipt, now: float) -> None:
        transfer = self._transfers.get(seq_id)
        if transfer is None or not transfer.is_open:
            return
        transfer.waiting_since = now
        match receipt.WhichOneof("kind"):
            case "arrived":
                transfer.delivery.in_flight_s += now - transfer.on_link_since
                transfer.num_arrived, transfer.on_link_since = receipt.arrived, now
            case "held":
                self._on_held(transfer, receipt.held)
            case "yielded":
                self._give_up(transfer.seq, pb.Notice.YIELDED)
            case "refused":
                self.on_broken(seq_id, f"refused: {receipt.refused}")

    def on_broken(self, seq_id: int, reason: str) -> None:
        transfer = self._transfers.get(seq_id)
        if transfer and transfer.is_open:
            reason = f"the transfer to {transfer.offer.receiver_id} ended: {reason}"
            self._give_up(transfer.seq, pb.Notice.BROKEN, reason)

    def tick(self, now: float) -> None:
        for each in list(self._transfers.values()):
            if each.is_owed_answer and now - each.waiting_since > self._timeout_s:
                self.on_broken(each.seq.id, f"no answer in {self._timeout_s:g} s")

    def _on_held(self, transfer: _Transfer, num_held: int) -> None:
        if not transfer.is_reserved:
            transfer.is_reserved = True
            transfer.num_arrived = transfer.num_sent = transfer.num_gathered = num_held
        transfer.num_held = num_held
        if num_held == transfer.num_tokens:
            self._outbox.report_for(transfer.seq).deliveries.append(transfer.delivery)
            self._close(transfer)
            self._release_if_done(transfer)

    def _release_if_done(self, transfer: _Transfer) -> None:
        # Either may come last: a receiver that has the prompt cached is done before we are.
        if transfer.seq.state is State.HOLDING and not transfer.is_open:
            self.drop(transfer.seq)
            self._roster.remove(transfer.seq)

    def _give_up(self, seq: Sequence, kind: pb.Notice.Kind, reason: str = "") -> None:
        self.drop(seq)
        self._roster.remove(seq)
        self._outbox.notify(seq, kind, reason)

    def _close(self, transfer: _Transfer) -> None:
        if transfer.is_open:
            transfer.is_open = False
            self._outbox.put(CloseTransfer(transfer.seq.id))
