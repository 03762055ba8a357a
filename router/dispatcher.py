"""The life of every choice: the router alone says which worker owns a sequence.

Each placement of a choice is an attempt with an id of its own. Whatever goes wrong with one, the
answer is the same: cancel it on both sides, and start another from the choice's tokens.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count

from twinpool.proto import worker_pb2 as pb
from twinpool.proto.settings import RouterSettings, WorkerInfo
from twinpool.router.admission import Backlog, overloaded, size_of
from twinpool.router.attempt import Attempt
from twinpool.router.choice import Choice, Route
from twinpool.router.errors import ApiError
from twinpool.router.placement import Placement, Placer
from twinpool.router.worker_view import WorkerView

MAX_SPLIT_FAILURES = 2  # after these, a choice is computed where it is decoded
MAX_FAILURES = 5
_PLACED_AT_ONCE = 8  # a thousand in one go would stall every stream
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
    route: Route


@dataclass(frozen=True, slots=True)
class Rebuilt:
    choice: Choice
    reason: str


@dataclass(frozen=True, slots=True)
class PlaceSoon:
    """Call `place_some`, after whatever else is waiting to be done."""


Action = Send | Deliver | Fail | Placed | Rebuilt | PlaceSoon


@dataclass
class _Life:
    followers: list[Choice] = field(default_factory=list)
    attempt: Attempt | None = None
    num_failures: int = 0


class Dispatcher:
    def __init__(self, settings: RouterSettings, first_attempt_id: int) -> None:
        self._settings = settings
        self._placer = Placer(settings.slo, settings.checkpoint.shape.kv_bytes_per_token)
        self._attempt_ids = count(first_attempt_id)
        self.workers: dict[str, WorkerView] = {}
        self.backlog = Backlog(settings)
        self._lives: dict[Choice, _Life] = {}
        self._attempts: dict[int, Attempt] = {}
        self._pending: deque[Choice] = deque()
        self._unplaced: dict[Choice, float] = {}  # for want of a worker, with their deadlines
        self._actions: list[Action] = []

    @property
    def num_choices(self) -> int:
        return len(self._lives)

    def take_actions(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions

    def check_room(self, num_choices: int, num_tokens: int, num_unparsed: int = 0) -> None:
        if objection := self.backlog.objection(num_choices, num_tokens, num_unparsed):
            raise overloaded(objection, self.workers.values())

    def submit(self, prompts: Sequence[Sequence[Choice]], now: float) -> None:
        """Start a request, given the choices of each prompt, or raise a 429 and start nothing."""
        self.check_room(*size_of(prompts))
        if self._settings.refuse_late_requests and self._lives:
            self._check_on_time(prompts[0][0], now)
        # A prompt's first choice goes ahead, so that the others find it cached.
        for leader, *followers in prompts:
            self.backlog.add((leader, *followers))
            self._lives.update({choice: _Life() for choice in followers})
            self._lives[leader] = _Life(followers)
        first, *others = (choices[0] for choices in prompts)
        self._start(first, now)
        self._start_soon(others)

    def place_some(self, now: float) -> None:
        for _ in range(min(_PLACED_AT_ONCE, len(self._pending))):
            if (choice := self._pending.popleft()) in self._lives:
                self._start(choice, now)
        if self._pending:
            self._actions.append(PlaceSoon())

    def cancel(self, choices: Sequence[Choice]) -> None:
        for choice in choices:
            self._end(choice)

    def attach(self, info: WorkerInfo, snapshot: pb.Report, now: float) -> None:
        worker = self.workers[info.id] = WorkerView(info)
        worker.update(snapshot, now)
        self._start_soon(self._unplaced)
        self._unplaced.clear()

    def detach(self, worker_id: str, now: float) -> None:
        worker = self.workers.pop(worker_id)
        for other in self.workers.values():
            other.links.pop(worker_id, None)
        for attempt in [each for each in self._attempts.values() if worker in each.workers]:
            self._rebuild(attempt, f"worker {worker_id} is gone", now)

    def on_report(self, worker_id: str, report: pb.Report, now: float) -> None:
        worker = self.workers[worker_id]
        worker.update(report, now)
        for progress in report.progress:
            if attempt := self._attempts.get(progress.seq_id):
                attempt.on_progress(worker, progress.num_computed_tokens, now)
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
        for worker in self.workers.values():
            worker.forget_idle_links(now)
        for choice in [each for each, deadline in self._unplaced.items() if now >= deadline]:
            self._fail(choice, ApiError(503, f"no worker was ready in {WORKER_WAIT_S:g} s"))

    def _check_on_time(self, choice: Choice, now: float) -> None:
        placement = self._place(choice, 0, now)
        if placement and placement.option.score.num_misses:
            objection = "this request would be likely to miss its targets, or to make another miss"
            raise overloaded(objection, self.workers.values())

    def _place(self, choice: Choice, num_failures: int, now: float) -> Placement | None:
        mode = self._settings.disaggregation if num_failures < MAX_SPLIT_FAILURES else "never"
        return self._placer.place(choice, self.workers.values(), mode, now)

    def _start(self, choice: Choice, now: float) -> None:
        life = self._lives[choice]
        placement = self._place(choice, life.num_failures, now)
        if placement is None:
            self._unplaced.setdefault(choice, now + WORKER_WAIT_S)
            return
        attempt = life.attempt = Attempt(next(self._attempt_ids), choice, placement.option)
        self._attempts[attempt.id] = attempt
        self._send(attempt.owner, attempt.submit(now))
        if choice.route is None:
            choice.route = placement.route
            self._actions.append(Placed(placement.route))

    def _on_output(self, attempt: Attempt, output: pb.Output, now: float) -> None:
        choice = attempt.choice
        if output.index != len(choice.output_ids):
            self._rebuild(attempt, f"token {output.index} came out of turn", now)
            return
        self._actions.append(Deliver(choice, output, choice.accept(output, now)))
        if output.finish:
            self._placer.note_answer(len(choice.output_ids))
            self._end(choice)
            return
        if attempt.is_decoding:
            self._lives[choice].num_failures = 0
        self._go_on(attempt, attempt.on_tokens(now))
        if output.index == 0:
            self._start_followers(self._lives[choice])

    def _go_on(self, attempt: Attempt, resume: pb.Command | None) -> None:
        if resume:
            self._send(attempt.owner, resume)
        if attempt.is_decoding:
            self.backlog.discard(attempt.choice)

    def _on_notice(self, attempt: Attempt, notice: pb.Notice, now: float) -> None:
        match notice.kind:
            case pb.Notice.PARKED:
                self._go_on(attempt, attempt.on_parked(now))
            case pb.Notice.PREEMPTED:
                attempt.choice.timeline.enter("memory", now)
            case pb.Notice.YIELDED:
                self._rebuild(attempt, "it gave way to an older sequence", now, is_failure=False)
            case pb.Notice.BROKEN:
                self._rebuild(attempt, notice.reason, now)
            case _:
                self._fail(attempt.choice, ApiError(500, notice.reason))

    def _rebuild(self, attempt: Attempt, reason: str, now: float, is_failure: bool = True) -> None:
        choice = attempt.choice
        life = self._lives[choice]
        self._abandon(life)
        life.num_failures += is_failure
        if life.num_failures >= MAX_FAILURES:
            message = f"gave up after {MAX_FAILURES} failures in a row; in the last, {reason}"
            self._fail(choice, ApiError(500, message))
        else:
            choice.num_rebuilds += 1
            choice.timeline.enter("queue", now)
            self._actions.append(Rebuilt(choice, reason))
            self._start_soon([choice])

    def _fail(self, choice: Choice, error: ApiError) -> None:
        self._actions.append(Fail(choice, error))
        self._end(choice)

    def _end(self, choice: Choice) -> None:
        if life := self._lives.pop(choice, None):
            self.backlog.discard(choice)
            self._unplaced.pop(choice, None)
            self._abandon(life)
            self._start_followers(life)

    def _start_followers(self, life: _Life) -> None:
        followers, life.followers = life.followers, []
        self._start_soon(followers)

    def _start_soon(self, choices: Iterable[Choice]) -> None:
        was_idle = not self._pending
        self._pending.extend(choices)
        if was_idle and self._pending:
            self._actions.append(PlaceSoon())

    def _abandon(self, life: _Life) -> None:
        attempt, life.attempt = life.attempt, None
        if attempt is None:
            return
        del self._attempts[attempt.id]
        attempt.unbook()
        for worker in attempt.workers:
            self._send(worker, pb.Command(cancel=pb.Cancel(seq_id=attempt.id)))

    def _send(self, worker: WorkerView, command: pb.Command) -> None:
        if self.workers.get(worker.info.id) is worker:
            self._actions.append(Send(worker.info.id, command))
