"""The life of every choice: the router alone says which worker owns a sequence.

Each placement of a choice is an attempt with an id of its own. A split attempt begins on the
prefill worker, and passes to the decode worker when the router has both the sender's token and the
receiver's word that the KV is parked, in either order. Whatever else happens to an attempt, the
answer is the same: cancel it on both sides, and start another from the choice's tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from twinpool.proto import worker_pb2 as pb
from twinpool.proto.settings import Disaggregation, WorkerInfo
from twinpool.router.choice import Choice
from twinpool.router.errors import ApiError
from twinpool.router.placement import Placement, WorkerView, place

MAX_SPLIT_FAILURES = 2  # after these, a choice is computed where it is decoded
MAX_FAILURES = 5
WORKER_WAIT_S = 120.0  # how long a choice waits when there is no worker at all


@dataclass(frozen=True, slots=True)
class Send:
    worker_id: str
    command: pb.Command


@dataclass(frozen=True, slots=True)
class Deliver:
    choice: Choice
    output: pb.Output
    gap_s: float | None  # since its last tokens


@dataclass(frozen=True, slots=True)
class Fail:
    choice: Choice
    error: ApiError


@dataclass(frozen=True, slots=True)
class Placed:
    choice: Choice
    placement: Placement


@dataclass(frozen=True, slots=True)
class Rebuilt:
    choice: Choice
    reason: str


Action = Send | Deliver | Fail | Placed | Rebuilt


@dataclass(eq=False)
class _Attempt:
    id: int
    choice: Choice
    placement: Placement
    owner: WorkerView  # the only worker whose tokens are accepted
    num_tokens: int  # that the choice had at the start
    has_token: bool = False
    is_parked: bool = False

    @property
    def workers(self) -> list[WorkerView]:
        """Those that may hold something for it."""
        return list(dict.fromkeys((self.owner, self.placement.decode)))


@dataclass
class _Life:
    followers: list[Choice] = field(default_factory=list)
    attempt: _Attempt | None = None
    was_placed: bool = False
    num_failures: int = 0


class Dispatcher:
    def __init__(self, mode: Disaggregation, first_attempt_id: int) -> None:
        self._mode = mode
        self._attempt_ids = count(first_attempt_id)
        self.workers: dict[str, WorkerView] = {}
        self._lives: dict[Choice, _Life] = {}
        self._attempts: dict[int, _Attempt] = {}
        self._unplaced: dict[Choice, float] = {}  # with their deadlines
        self._actions: list[Action] = []

    @property
    def num_choices(self) -> int:
        return len(self._lives)

    def take_actions(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions

    def submit(self, choices: Sequence[Choice], now: float) -> None:
        """Start the choices of one prompt. The first goes ahead, so the rest find it cached."""
        leader, *followers = choices
        self._lives.update({choice: _Life() for choice in followers})
        self._lives[leader] = _Life(followers)
        self._start(leader, now)

    def cancel(self, choices: Sequence[Choice], now: float) -> None:
        # Followers go first, or the end of their leader would start them.
        for choice in reversed(choices):
            self._end(choice, now)

    def attach(self, info: WorkerInfo, now: float) -> None:
        self.workers[info.id] = WorkerView(info)
        for choice in list(self._unplaced):
            self._start(choice, now)

    def detach(self, worker_id: str, now: float) -> None:
        worker = self.workers.pop(worker_id)
        for attempt in [each for each in self._attempts.values() if worker in each.workers]:
            self._rebuild(attempt, f"worker {worker_id} is gone", now)

    def on_report(self, worker_id: str, report: pb.Report, now: float) -> None:
        worker = self.workers[worker_id]
        worker.load = report.load
        for output in report.outputs:
            attempt = self._attempts.get(output.seq_id)
            if attempt and attempt.owner is worker:
                self._on_output(attempt, output, now)
        for notice in report.notices:
            attempt = self._attempts.get(notice.seq_id)
            if attempt and worker in attempt.workers:
                self._on_notice(attempt, notice, now)
            elif notice.kind == pb.Notice.PARKED:
                self._send(worker, pb.Command(cancel=pb.Cancel(seq_id=notice.seq_id)))

    def tick(self, now: float) -> None:
        for choice in [each for each, deadline in self._unplaced.items() if now >= deadline]:
            self._fail(choice, ApiError(503, f"no worker was ready in {WORKER_WAIT_S:g} s"), now)

    def _start(self, choice: Choice, now: float) -> None:
        life = self._lives[choice]
        mode = self._mode if life.num_failures < MAX_SPLIT_FAILURES else "never"
        placement = place(choice, self.workers.values(), mode)
        if placement is None:
            self._unplaced.setdefault(choice, now + WORKER_WAIT_S)
            return
        self._unplaced.pop(choice, None)
        seq_id = next(self._attempt_ids)
        attempt = _Attempt(seq_id, choice, placement, placement.prefill, choice.num_tokens)
        life.attempt = self._attempts[seq_id] = attempt
        placement.prefill.num_prefill_tokens += attempt.num_tokens
        placement.decode.num_decoding += 1

        submit = pb.Submit(request=choice.to_wire(seq_id))
        if placement.is_split:
            peer = placement.decode.info
            submit.hand_off_to.CopyFrom(pb.Peer(worker_id=peer.id, address=peer.address))
        self._send(placement.prefill, pb.Command(submit=submit))
        if not life.was_placed:
            life.was_placed = True
            self._actions.append(Placed(choice, placement))

    def _on_output(self, attempt: _Attempt, output: pb.Output, now: float) -> None:
        choice = attempt.choice
        if output.index != len(choice.output_ids):
            self._rebuild(attempt, f"token {output.index} came out of turn", now)
            return
        self._actions.append(Deliver(choice, output, choice.accept(output, now)))
        if output.finish:
            self._end(choice, now)
        elif not attempt.has_token:
            attempt.has_token = True
            attempt.placement.prefill.num_prefill_tokens -= attempt.num_tokens
            self._resume_if_ready(attempt)
            self._start_followers(self._lives[choice], now)

    def _on_notice(self, attempt: _Attempt, notice: pb.Notice, now: float) -> None:
        match notice.kind:
            case pb.Notice.PARKED:
                attempt.is_parked = True
                self._resume_if_ready(attempt)
            case pb.Notice.YIELDED:
                self._rebuild(attempt, "it gave way to an older sequence", now, is_failure=False)
            case pb.Notice.BROKEN:
                self._rebuild(attempt, notice.reason, now)
            case _:
                self._fail(attempt.choice, ApiError(500, notice.reason), now)

    def _resume_if_ready(self, attempt: _Attempt) -> None:
        if attempt.has_token and attempt.is_parked:
            choice = attempt.choice
            sampled = choice.output_ids[attempt.num_tokens - len(choice.prompt_ids) :]
            attempt.owner = attempt.placement.decode
            resume = pb.Resume(seq_id=attempt.id, token_ids=sampled)
            self._send(attempt.owner, pb.Command(resume=resume))

    def _rebuild(self, attempt: _Attempt, reason: str, now: float, is_failure: bool = True) -> None:
        choice = attempt.choice
        life = self._lives[choice]
        self._abandon(life)
        life.num_failures += is_failure
        if life.num_failures >= MAX_FAILURES:
            message = f"gave up after {MAX_FAILURES} failed attempts; in the last, {reason}"
            self._fail(choice, ApiError(500, message), now)
        else:
            self._actions.append(Rebuilt(choice, reason))
            self._start(choice, now)

    def _fail(self, choice: Choice, error: ApiError, now: float) -> None:
        self._actions.append(Fail(choice, error))
        self._end(choice, now)

    def _end(self, choice: Choice, now: float) -> None:
        if life := self._lives.pop(choice, None):
            self._unplaced.pop(choice, None)
            self._abandon(life)
            self._start_followers(life, now)

    def _start_followers(self, life: _Life, now: float) -> None:
        followers, life.followers = life.followers, []
        for follower in followers:
            if follower in self._lives:
                self._start(follower, now)

    def _abandon(self, life: _Life) -> None:
        attempt, life.attempt = life.attempt, None
        if attempt is None:
            return
        del self._attempts[attempt.id]
        attempt.placement.decode.num_decoding -= 1
        if not attempt.has_token:
            attempt.placement.prefill.num_prefill_tokens -= attempt.num_tokens
        for worker in attempt.workers:
            self._send(worker, pb.Command(cancel=pb.Cancel(seq_id=attempt.id)))

    def _send(self, worker: WorkerView, command: pb.Command) -> None:
        if self.workers.get(worker.info.id) is worker:
            self._actions.append(Send(worker.info.id, command))
