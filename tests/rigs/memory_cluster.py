"""The real dispatcher and engines, joined by queues, on a virtual clock.

A seed decides what happens next: which stream delivers a message, and which worker starts or ends
a step. Each stream keeps its own order, as gRPC's do, and that is all that may be relied on.
"""

import math
import random
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from functools import partial

from tests.rigs.fake_model import CHECKPOINT, FREE, FakeModel, calibrate, expected_output
from twinpool.proto import worker_pb2 as pb
from twinpool.proto.cost import StepCosts
from twinpool.proto.fingerprint import fingerprint
from twinpool.proto.sampling import SamplingParams
from twinpool.proto.settings import RouterSettings, WorkerInfo
from twinpool.router import dispatcher as routing
from twinpool.router.choice import Choice, Prompt
from twinpool.router.worker_view import StreamCount
from twinpool.workers.engine import outbox
from twinpool.workers.engine.engine import Engine
from twinpool.workers.engine.step import Plan

ROUTER = "router"


@dataclass(eq=False)
class Node:
    info: WorkerInfo
    engine: Engine
    model: FakeModel
    costs: StepCosts
    plan: Plan | None = None
    plan_ends_at: float = 0.0
    may_have_work: bool = True
    plans: list[Plan] = field(default_factory=list)
    totals: object = None


class MemoryCluster:
    def __init__(self, seed=0, mode="always", **router):
        self.random = random.Random(seed)
        self.now = 0.0
        self.settings = RouterSettings(CHECKPOINT, "fake", 4096, disaggregation=mode, **router)
        self.dispatcher = routing.Dispatcher(self.settings, first_attempt_id=1)
        self.nodes = {}
        self.streams = defaultdict(deque)  # by (kind, worker or sequence)
        self.transfers = {}  # by sequence: the sender and the receiver
        self.stalled = set()  # kinds of stream that deliver nothing, and workers that do not step
        self.received = defaultdict(list)
        self.endings = Counter()
        self.errors = {}
        self.rebuilds = []
        self.num_tokens_sent = 0
        self._cancelled = set()

    def add_worker(self, worker_id, pool, settings, costs=FREE):
        """`costs` is what its steps really take on the virtual clock; by default no time at all."""
        ours = fingerprint(settings, "float16")
        engine = Engine(worker_id, settings, ours, settings.engine.num_blocks)
        info = WorkerInfo(worker_id, pool, "ready", address=worker_id)
        self.nodes[worker_id] = Node(info, engine, FakeModel(settings), costs)
        calibrate(engine, costs)
        engine.attach(ROUTER)
        [snapshot] = engine.take_actions()
        self.nodes[worker_id].totals = snapshot.report.totals
        self.dispatcher.attach(info, snapshot.report, self.now)
        self._collect()
        return self.nodes[worker_id]

    def submit(self, prompt_ids, max_tokens, n=1, priority=0, cache_salt="", **sampling):
        self.now += 1e-6
        params = SamplingParams(max_tokens=max_tokens, **sampling)
        prompt = Prompt(list(prompt_ids), cache_salt)
        choices = [Choice(prompt, params, self.now, index, priority) for index in range(n)]
        self.dispatcher.submit([choices], self.now)
        self.received.update({choice: [] for choice in choices})
        self._collect()
        return choices[0]

    def cancel(self, choice):
        self._cancelled.add(choice)
        self.dispatcher.cancel([choice])
        self._collect()

    def report(self, worker_id, **fields):
        """Put words in a worker's mouth."""
        report = pb.Report(load=self.dispatcher.workers[worker_id].load, **fields)
        self.dispatcher.on_report(worker_id, report, self.now)
        self._collect()

    def kill(self, worker_id):
        node = self.nodes.pop(worker_id)
        for seq_id, ends in list(self.transfers.items()):
            if node in ends:
                self.break_transfer(seq_id)
        self.streams["reports", worker_id].append(
            lambda: self.dispatcher.detach(worker_id, self.now)
        )

    def break_transfer(self, seq_id):
        sender, receiver = self.transfers.pop(seq_id)
        on_closed = partial(receiver.engine.receiver.on_closed, seq_id)
        on_broken = partial(sender.engine.sender.on_broken, seq_id, "connection reset")
        self.streams["frames", seq_id] = deque([on_closed])
        self.streams["receipts", seq_id] = deque([on_broken])

    def pass_time(self, seconds):
        """In ticks of a second, with all that can happen between them."""
        for _ in range(seconds):
            self.now += 1
            self.dispatcher.tick(self.now)
            for node in self.nodes.values():
                node.engine.tick(self.now)
            self._wake()
            self.run()

    def run(self, until=lambda: False, limit=200_000):
        for _ in range(limit):
            if until() or not self.advance():
                return
        raise AssertionError("the cluster is busy and never finishes")

    def run_to(self, time):
        while self.advance(time):
            pass
        self.now = max(self.now, time)

    def advance(self, latest=math.inf):
        """Let one thing happen, moving the clock to a step's end if need be. False if none can."""
        streams = [queue for key, queue in self.streams.items() if queue and self._flows(key)]
        nodes = [
            node
            for name, node in self.nodes.items()
            if (node.plan or node.may_have_work) and name not in self.stalled
        ]
        next_end = min((node.plan_ends_at for node in nodes), default=math.inf)
        if not streams:
            if not nodes or next_end > latest:
                return False
            self.now = max(self.now, next_end)
        due = [node for node in nodes if node.plan_ends_at <= self.now]
        chosen = self.random.choice([*streams, *due])
        if isinstance(chosen, Node):
            self._step(chosen)
            self._collect()
        else:
            chosen.popleft()()
            self._wake()
        return True

    def assert_right_and_clean(self):
        for choice, tokens in self.received.items():
            expected = expected_output(choice.prompt.token_ids, choice.params, choice.index)
            if choice in self._cancelled or choice in self.errors:
                assert tokens == expected[: len(tokens)]
            else:
                assert (tokens, self.endings[choice]) == (expected, 1)
        assert self.dispatcher.num_choices == 0
        for node in self.nodes.values():
            load = node.engine.load()
            assert (load.running, load.waiting, load.blocks_held) == (0, 0, 0)
            view = self.dispatcher.workers[node.info.id]
            assert (view.load, view.prompts) == (load, {})
            assert view.booked == view.streaming == StreamCount()
        assert not self.transfers

    def _flows(self, key):
        return key[0] not in self.stalled and key not in self.stalled

    def _step(self, node):
        if node.plan:
            plan, node.plan = node.plan, None
            node.engine.apply(plan, node.model.run(plan), self.now)
            node.plans.append(plan)
        else:
            node.plan = node.engine.plan(self.now)
            node.may_have_work = node.plan is not None
            is_timed = node.plan and node.plan.chunks
            node.plan_ends_at = self.now + (node.costs.of(node.plan.work) if is_timed else 0)

    def _wake(self):
        for node in self.nodes.values():
            node.may_have_work = True
        self._collect()

    def _collect(self):
        for action in self.dispatcher.take_actions():
            self._route(action)
        for node in self.nodes.values():
            for action in node.engine.take_actions():
                self._carry(node, action)
        self.streams = defaultdict(deque, {k: v for k, v in self.streams.items() if v})

    def _route(self, action):
        match action:
            case routing.Send(worker_id, command) if node := self.nodes.get(worker_id):
                self.streams["commands", worker_id].append(
                    lambda: node.engine.on_command(ROUTER, command, self.now)
                )
            case routing.Deliver(choice, output):
                self.received[choice] += [token.id for token in output.tokens]
                self.endings[choice] += bool(output.finish)
            case routing.PlaceSoon():
                self.streams["router", ROUTER].append(lambda: self.dispatcher.place_some(self.now))
            case routing.Fail(choice, error):
                self.errors[choice] = error
            case routing.Rebuilt(_, reason):
                self.rebuilds.append(reason)

    def _carry(self, node, action):
        match action:
            case outbox.SendReport(_, report):
                node.totals = report.totals
                self.streams["reports", node.info.id].append(
                    lambda: self.dispatcher.on_report(node.info.id, report, self.now)
                )
            case outbox.OpenTransfer(seq_id, address, offer) if peer := self.nodes.get(address):
                self.transfers[seq_id] = (node, peer)
                self.streams["frames", seq_id].append(
                    lambda: peer.engine.receiver.on_offer(offer, self.now)
                )
            case outbox.OpenTransfer(seq_id):
                on_broken = partial(node.engine.sender.on_broken, seq_id, "connection refused")
                self.streams["receipts", seq_id].append(on_broken)
            case outbox.SendFrame(seq_id, frame) if seq_id in self.transfers:
                self.num_tokens_sent += frame.end - frame.start
                receiver = self.transfers[seq_id][1].engine.receiver
                self.streams["frames", seq_id].append(
                    lambda: receiver.on_frame(seq_id, frame, self.now)
                )
            case outbox.CloseTransfer(seq_id) if seq_id in self.transfers:
                receiver = self.transfers.pop(seq_id)[1].engine.receiver
                self.streams["frames", seq_id].append(partial(receiver.on_closed, seq_id))
            case outbox.SendReceipt(seq_id, receipt) if seq_id in self.transfers:
                sender = self.transfers[seq_id][0].engine.sender
                self.streams["receipts", seq_id].append(
                    lambda: sender.on_receipt(seq_id, receipt, self.now)
                )
