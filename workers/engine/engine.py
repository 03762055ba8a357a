"""The engine: a worker's decisions. Events and a time go in, and plans and actions come out.

A step is `plan`, then an executor's `execute`, then `apply`. Any other event may come in between,
and is handled at once. The blocks that a plan names stay pinned until it is applied.

Overlap scheduling (vLLM's async scheduling): shortly before a step is expected to end, `plan` gives
the next one. So the model never waits for the engine, and a new request seldom misses a step. KV is
copied by plans of its own, which queue between the steps. Plans are applied in the order given.
"""

from concurrent.futures import Future

from twinpool.cost_model.step_model import StepModel, attention_cap, graph_sizes
from twinpool.models.grammar_tokenizer import GrammarError
from twinpool.proto import worker_pb2 as pb
from twinpool.proto.fingerprint import Fingerprint
from twinpool.proto.heartbeat import WorkerCapacity, WorkerHeartbeat
from twinpool.proto.kv_offload import CacheIdentity
from twinpool.proto.settings import WorkerSettings
from twinpool.proto.step_costs import Work
from twinpool.workers.engine.admission import AdmissionPolicy
from twinpool.workers.engine.grammar_masks import GrammarMasks
from twinpool.workers.engine.grammar_matcher import GrammarMatcher
from twinpool.workers.engine.in_flight import InFlightBatch, InFlightBatches
from twinpool.workers.engine.kv_cache_manager import KVCacheManager
from twinpool.workers.engine.kv_connector.base import KVConnector
from twinpool.workers.engine.kv_connector.offload import KVOffload
from twinpool.workers.engine.kv_connector.offload_context import OffloadContext
from twinpool.workers.engine.kv_connector.receiver import KVReceiver
from twinpool.workers.engine.kv_connector.sender import KVSender
from twinpool.workers.engine.lifecycle import SequenceLifecycle
from twinpool.workers.engine.output_processor import OutputBuffer, OutputProcessor
from twinpool.workers.engine.quarantine import Quarantine
from twinpool.workers.engine.queues import RequestQueues
from twinpool.workers.engine.reports import Action, KVCacheEvents, OtherRoutersLoadReporter, Outbox
from twinpool.workers.engine.scheduler import Scheduler
from twinpool.workers.step import PENDING, Plan, StepResult

# How long before a step's expected end the next is planned: seconds to launch it, and a share of
# the step for an error in the prediction. A CPU's long steps lose little by a late plan, while a
# request that arrives after an early plan waits for a whole step more.
_LEADS = {"cuda": (0.006, 0.1), "cpu": (0.002, 0.0)}
# Once a sequence's KV is received, the router resumes it in 1 or 2 ms. A missed step costs more.
_RESUME_WAIT_S = 0.005
_STEADY_STEPS_OBSERVED = 9  # enough to move the cost model's median of the last 15 steps


class Engine:
    """The transports give their events to `sender`, `receiver` and `offload`. Others come here."""

    def __init__(
        self,
        worker_id: str,
        settings: WorkerSettings,
        fingerprint: Fingerprint,
        num_blocks: int,
        output_buffer: OutputBuffer | None = None,
        identity: CacheIdentity = CacheIdentity(),  # noqa: B008
    ) -> None:
        sizes = graph_sizes(settings)
        self._kv_cache_manager = manager = KVCacheManager(num_blocks, settings)
        self._outbox = outbox = Outbox()
        self.queues = queues = RequestQueues(settings, manager, outbox)
        is_on_gpu = settings.engine.device == "cuda"
        self.step_model = StepModel(settings.slo.step_s, is_on_gpu, sizes, attention_cap(settings))
        self.offload: KVOffload | None = None
        if settings.kv_offload.is_enabled and manager.is_caching:
            context = OffloadContext(worker_id, identity, queues, outbox)
            self.offload = KVOffload(context, self.step_model)
        loader = self.offload.loader if self.offload else None
        admission = AdmissionPolicy(queues, loader)
        self._scheduler = Scheduler(queues, admission, outbox, sizes)
        self.sender = KVSender(settings, fingerprint, queues, outbox)
        self._masks = GrammarMasks(queues, outbox)
        self.receiver = KVReceiver(
            worker_id, settings, fingerprint, queues, admission, outbox, self._masks
        )
        self._connectors: list[KVConnector] = [self.receiver, self.sender]
        self._connectors += self.offload.connectors if self.offload else []
        self._quarantine = Quarantine(queues, outbox)
        self._lifecycle = SequenceLifecycle(
            queues, outbox, self.sender, self.receiver, self._quarantine, self._masks, loader
        )
        self.in_flight_batches = InFlightBatches(manager)
        self._output_buffer = output_buffer
        self._output_processor = OutputProcessor(manager, outbox, self.sender, self._lifecycle)
        self._kv_cache_events = KVCacheEvents(manager.all_pools, self.step_model, outbox)
        self._load_reporter = OtherRoutersLoadReporter(queues.sequences.values(), outbox)
        self._has_just_copied = False
        self._last_step_s = 0.0
        self._lead_s, self._lead_share = _LEADS[settings.engine.device]
        self._resume_deadline: float | None = None
        self.plan_again_at: float | None = None

    def plan(self, now: float) -> Plan | None:
        """The next plan, or None until another event, an `apply` or the time `plan_again_at`."""
        self.plan_again_at = None
        self._poll_connectors(now)
        computing = self.in_flight_batches.computing
        if (begins_at := self._next_begins_at(computing, now)) is None:
            plan = self._plan_copies(now, may_gather=False)  # received KV is written at once
        elif self._has_just_copied and not computing:
            # A step that must preempt needs nothing in flight, and more copies could starve it.
            plan = self._plan_compute(begins_at, now)
            plan = plan or (None if self.in_flight_batches else self._plan_copies(now))
        else:
            plan = self._plan_copies(now) or self._plan_compute(begins_at, now)
        if plan:
            self._has_just_copied = not plan.chunks
            sequences = [self.queues.sequences[each] for each in plan.seq_ids]
            self.in_flight_batches.begin(plan, sequences, plan.work, now)
        if self.receiver.resumed and (computing := self.in_flight_batches.computing):
            self.receiver.on_step_begun(computing[0].sequences, now)
        if (poll_at := self._poll_connectors(now)) is not None:
            self.plan_again_at = min(poll_at, self.plan_again_at or poll_at)
        self._load_reporter.report(now)
        return plan

    def apply(self, plan: Plan, result: StepResult, now: float) -> None:
        """Process the result of the oldest plan in flight, which ended at `now`."""
        batch = self.in_flight_batches.mark_computed()
        for connector in self._connectors if plan.scatters else ():
            connector.scattered(plan.scatters, now)
        computed = zip(batch.sequences, plan.chunks, strict=False)
        if self._output_buffer:
            self._output_processor.emit_buffered(self._output_buffer, computed, result, now)
        else:
            self._output_processor.emit(computed, result, now)
        for span, data in zip(plan.gathers, result.gathered, strict=True):
            for connector in self._connectors:
                connector.gathered(span, data, now)
        timing = self.in_flight_batches.end(now)
        if plan.chunks:
            self._last_step_s = timing.seconds
            self.step_model.observe(*timing)
        elif not plan.scatters:
            self.sender.observe_gathers(plan.gathers, timing.seconds)

    def _next_begins_at(self, computing: list["InFlightBatch"], now: float) -> float | None:
        """Overlap scheduling: when a step planned now would begin, or None if it is too soon."""
        running = computing[0] if computing else None
        seconds = self.step_model.predict(running.step.work) if running else 0
        if not self._masks.is_idle or (running and running.plan.late_masks):
            plan, sequences = (running.plan, running.sequences) if running else (Plan(), [])
            self.plan_again_at = self._masks.wait_until(plan, sequences, seconds, now)
        if self.plan_again_at is not None or len(computing) > 1:
            return None
        if running is None:
            return now
        ends_at = self.in_flight_batches.began_at(running) + seconds
        if now < (plan_at := ends_at - self._lead_s - self._lead_share * seconds):
            self.plan_again_at = plan_at
            return None
        return max(now, ends_at)

    def _plan_compute(self, begins_at: float, now: float) -> Plan | None:
        quarantine, sender = self._quarantine, self.sender
        if (quarantine.suspects and self.in_flight_batches.computing) or self._awaits_resume(now):
            return None
        costs = self.step_model.costs
        if quarantine.suspects:
            quarantine.review()
        if not self.in_flight_batches:
            for seq in self._scheduler.preempt_as_needed(now, not quarantine.suspects):
                self._lifecycle.preempted(seq)
        elif self._must_make_way:
            return None
        only = quarantine.admissible if quarantine.suspects else None
        is_critical = bool(sender.active) and sender.is_latency_critical(now)
        leaving = sender.leaving if sender.active else ()
        chunks, admitted = self._scheduler.schedule(costs, begins_at, only, is_critical, leaving)
        for seq in admitted:
            self._lifecycle.admitted(seq, now)
        if not chunks:
            return None
        sequences = self.queues.sequences
        has_late_masks = any(
            sequences[c.seq_id].has_late_mask for c in chunks if c.token_ids[0] == PENDING
        )
        return Plan(chunks=tuple(chunks), late_masks=Future() if has_late_masks else None)

    @property
    def _must_make_way(self) -> bool:
        return not self._quarantine.suspects and self._scheduler.admission.to_preempt() is not None

    def _plan_copies(self, now: float, may_gather: bool = True) -> Plan | None:
        """A plan has the gathers of one connector, so that the urgent ones are not held up."""
        scatters = tuple([each for c in self._connectors for each in c.take_scatters()])
        for seq in self.offload.loader.take_loaded() if self.offload else ():
            self._lifecycle.admitted(seq, now)
        last = self.in_flight_batches.last.plan if self.in_flight_batches else None
        for connector in self._connectors if may_gather else ():
            if gathers := connector.take_gathers(self._last_step_s, last, now):
                return Plan(scatters=scatters, gathers=gathers)
        return Plan(scatters=scatters) if scatters else None

    def _poll_connectors(self, now: float) -> float | None:
        return min(filter(None, [each.poll(now) for each in self._connectors]), default=None)

    def _awaits_resume(self, now: float) -> bool:
        """A step waits once, however many sequences receive their KV during the wait."""
        if self.receiver.expected_resumes:
            self._resume_deadline = self._resume_deadline or now + _RESUME_WAIT_S
            if now < self._resume_deadline:
                self.plan_again_at = self._resume_deadline
                return True
            self.receiver.stop_expecting_resumes()
        self._resume_deadline = None
        return False

    def attach(self, router_id: str) -> None:
        self._kv_cache_events.attach(router_id)
        self._load_reporter.invalidate()
        if self.offload:
            self.offload.attach(router_id)

    def detach(self, router_id: str) -> None:
        if self.offload:
            self.offload.context.detach(router_id)
        self._lifecycle.drop_all_of(router_id)
        self._outbox.detach(router_id)

    def on_command(self, router_id: str, command: pb.Command, now: float) -> None:
        match command.WhichOneof("kind"):
            case "submit":
                self._lifecycle.submit(router_id, command.submit, now)
            case "proceed":
                self._lifecycle.proceed(command.proceed.seq_id, now)
            case "resume":
                self.receiver.resume(command.resume, now)
            case "migrate":
                self._lifecycle.migrate(command.migrate, now)
            case "recall":
                self._lifecycle.recall(command.recall.seq_id)
            case "cancel":
                self._lifecycle.cancel(command.cancel.seq_id)
            case _ if self.offload:
                self.offload.on_command(router_id, command, now)

    def on_matcher(self, seq_id: int, matcher: GrammarMatcher | GrammarError, now: float) -> None:
        """Take the result of a `CompileGrammar`."""
        self._lifecycle.grammar_compiled(seq_id, matcher, now)

    def on_mask(self, seq_id: int, error: GrammarError | None, cpu_s: float) -> None:
        """Take the result of a `ComputeMask`, and the processor time that it took."""
        self._lifecycle.mask_computed(seq_id, error, cpu_s)

    def tick(self, now: float) -> None:
        """Call several times within each transfer timeout, whether or not a step is running."""
        for connector in self._connectors:
            connector.tick(now)

    def reconfigure(self, settings: WorkerSettings) -> None:
        """Take new targets and scheduler keys, as for another pool. The cache stays as it is."""
        self.queues.settings = settings
        self.step_model.itl_s = settings.slo.step_s

    def take_actions(self) -> list[Action]:
        self._kv_cache_events.publish()
        return self._outbox.take(self.load(), self.in_flight_batches.busy_s)

    def load(self) -> pb.Load:
        return self.queues.load()

    def heartbeat(self) -> WorkerHeartbeat:
        load = self.load()
        kv_tokens = load.blocks_total * load.block_size
        pools = kv_tokens, tuple(load.window_tokens), load.block_size
        capacity = WorkerCapacity(self.step_model.costs, load.max_num_seqs, *pools)
        step = self.in_flight_batches.running.step if self.in_flight_batches else None
        return WorkerHeartbeat(
            capacity, len(self.queues.sequences), step, dict(self.step_model.totals)
        )

    # The rest lets a simulator, which gives an `OutputBuffer`, take many decode steps at once.

    @property
    def num_steady_steps(self) -> int:
        """How many steps, from the one in flight, only give each running sequence a held token.

        That holds if no event comes. The step after them has the same sequences too.
        """
        queues, batches, buffer = self.queues, self.in_flight_batches, self._output_buffer
        running, manager = queues.running, self._kv_cache_manager
        if (
            not (buffer and len(batches) == 1)
            or not 0 < len(running) == len(buffer.held) == batches.running.step.work.tokens
            or any(each.needs_each_step for each in self._connectors)
            or (self._quarantine.suspects or self._must_make_way)
            or (queues.has_waiting and (self._scheduler.admission.has_room() or queues.receiving))
        ):
            return 0
        to_first_end = min([seq.max_num_tokens - len(seq.token_ids) for seq in running]) - 1
        return min(to_first_end, (manager.num_free // len(running) - 1) * manager.block_size)

    def steady_work(self, num_steps: int) -> Work:
        """The work of the step that comes this many steady steps after the one in flight."""
        steps, tokens, pairs, context, samples = self.in_flight_batches.running.step.work
        grown = num_steps * tokens
        return Work(steps, tokens, pairs + grown, context + grown, samples)

    def advance_steady(self, end_times: list[float]) -> None:
        """Apply up to `num_steady_steps` steps. The plan in flight then stands for the next."""
        batches, manager, num_steps = self.in_flight_batches, self._kv_cache_manager, len(end_times)
        plan, _, _, sequences = batches.mark_computed()
        next_work = self.steady_work(num_steps)
        # A window frees a block for each that it takes, so it must not take them all at once.
        stride = manager.block_size if manager.windows else num_steps
        for done in range(0, num_steps, stride):
            token_ids = [0] * min(stride, num_steps - done)
            for seq in sequences:
                seq.token_ids += token_ids
                seq.last_token_at = end_times[-1]
                if len(seq.token_ids) > seq.num_slots:
                    manager.reserve(seq, seq.num_tokens)
            for seq in sequences:
                manager.advance(seq, len(token_ids))
        if manager.states:
            for seq in sequences:
                manager.states.skip_steps(seq, seq.num_computed_tokens - num_steps)
        times, first = (
            [batches.running_since, *end_times],
            max(0, num_steps - _STEADY_STEPS_OBSERVED),
        )
        self.step_model.skip(times[first] - times[0])
        for index in range(first, num_steps):
            self.step_model.observe(self.steady_work(index), times[index + 1] - times[index])
        batches.end(times[-1])
        batches.begin(plan, sequences, next_work, times[-2])

    @property
    def must_preempt(self) -> bool:
        """The next step may need a place or blocks that are taken, and no plan is in flight."""
        running, manager = self.queues.running, self._kv_cache_manager
        if not self.in_flight_batches and self._must_make_way:
            return True
        is_tight = not self.in_flight_batches and manager.num_free < len(running)
        return is_tight and manager.num_free < len(manager.outgrown(running))

    def report_held_tokens(self) -> None:
        assert self._output_buffer
        for seq in self._output_buffer.held:
            self._output_buffer.write(seq, self._outbox.report_for(seq))
