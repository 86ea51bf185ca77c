"""A simulated owner: the real `Driver`, stepped by hand, with made-up models and tools."""

from collections import deque
from concurrent.futures import Future
from functools import partial

from pullcord.core import events as ev
from pullcord.core.errors import ErrorKind, JournalError
from pullcord.core.messages import AssistantMessage, Text, ToolCall
from pullcord.core.outcomes import Outcome, Urgency, WorkKind
from pullcord.core.usage import Usage
from pullcord.runtime.log import releasing
from pullcord.runtime.log.driver import Driver
from pullcord.turn.fold import calls_of
from pullcord.turn.machine import AskModel, AskPerson
from pullcord.turn.state import Phase
from pullcord.turn.transcript import Transcript
from tests.simulation.checker import Run, of

TOOLS = ["write", "read", "gated", "gated_read", "spawn", "question", "gated_question"]
IDEMPOTENT = {"read", "gated_read", "question", "gated_question"}
USAGE = Usage(requests=1, input_tokens=90, output_tokens=10)


class Wake:
    """Stands in for the driver's `Waker`, so that the simulation chooses when it runs."""

    def __init__(self, world, loop):
        self.loop = loop
        self._world, self._woken, self.at = world, True, None

    def wake(self):
        self._woken = True

    wake_from_thread = wake

    def sleep(self, timeout_s):
        self._woken = False
        self.at = None if timeout_s is None else self._world.now + timeout_s
        return self

    def __await__(self):
        yield

    @property
    def due(self):
        return self._woken or (self.at is not None and self.at <= self._world.now)


class Process:
    """To its driver it is the event loop, the journal and the effects."""

    def __init__(self, world, number):
        self.world, self.rng, self.number = world, world.rng, number
        self.has_lease, self.frozen = True, False
        self.halted = None
        self.gave_up = False
        self.jobs = {}
        """Each unfinished run with its generator, by id."""
        self.signals = {}
        self._stopped = set()
        self._callbacks, self._writes, self._chores = deque(), deque(), []
        self._listener = None

    def own(self):
        storage = self.world.storage
        self._row = storage.turn()
        self.epoch, self.transcript = storage.epoch, Transcript()
        self.transcript.extend(storage.log)
        self.wake = Wake(self.world, self)
        self.driver = Driver(self, self._row, storage.log, self, self.wake)
        self.drive = self.driver.drive()
        state = self.driver.state
        if not state.started:
            self._chores.append(partial(self.driver.record, ev.TurnStarted()))
        for call in state.calls:
            if call.phase is Phase.UNCHECKED:
                self._chores.append(partial(self._check, call))

    def moves(self):
        """Everything that could happen next in this process."""
        moves = [partial(self._work, id) for id in self.jobs if not self.world.holds_up(self, id)]
        if self._callbacks:
            moves.append(self._run_callback)
        if self._writes:
            moves.append(self._commit)
        if self._chores:
            moves.append(self._do_chore)
        if self._listener and self._heard < len(self.world.storage.log):
            moves.append(self._hear)
        if not self.driver.retired and self.wake.due:
            moves.append(self._step_driver)
        return moves

    def die(self):
        self.has_lease = False
        for run, _ in self.jobs.values():
            run.ended = len(self.world.storage.log)
        self.drive.close()

    # The event loop

    def call_soon_threadsafe(self, callback, *arguments):
        self._callbacks.append(partial(callback, *arguments))

    def is_closed(self):
        return False

    def _run_callback(self):
        self._callbacks.popleft()()

    def _do_chore(self):
        self._chores.pop(self.rng.randrange(len(self._chores)))()

    def _step_driver(self):
        driver, record = self.driver, self.world.record
        try:
            self.drive.send(None)
        except StopIteration:
            if driver.unstored is not None:
                record.cut_off.add(self.number)
        if driver.unstored is not None and driver.state.ending is None and not self.gave_up:
            self.gave_up = True
            self.world.seen["unstored exit"] += 1
            status, untouched = driver.unstored.state.status, self.jobs.keys() - self.signals.keys()
            record.unstored_exits.append((self.number, status, driver.state.seq, untouched))

    # The journal

    def submit(self, action):
        self.post(action, future := Future())
        return future

    def post(self, action, receiver):
        self._writes.append((action, receiver))

    def append(self, turn, seq, events, summary, receiver, requests):
        self.post(lambda store: store.append(turn.key, turn.epoch, seq, events, summary), receiver)

    def watch(self, key, seq, listener):
        self._listener, self._heard = listener, seq
        return partial(setattr, self, "_listener", None)

    def _commit(self):
        action, future = self._writes.popleft()
        storage = self.world.storage
        storage.writer = self.number
        try:
            if self.world.write_fails():
                raise JournalError("The disk is full.")
            with storage.transaction():
                result = action(storage)
            future.set_result(result)
        except JournalError as error:
            if self.driver.retired:
                self.world.record.cut_off.add(self.number)
            future.set_exception(error)
        storage.writer = None

    def _hear(self):
        log = self.world.storage.log
        news, self._heard = log[self._heard :], len(log)
        self._listener(news)

    # The effects

    def halt(self, halt):
        if halt.work_id is None:
            self.halted = self.halted or halt
        else:
            self._stopped.add(halt.work_id)
        if halt.urgency is not Urgency.AFTER_STEP:
            for id in self.jobs:
                if halt.work_id in (None, id):
                    self.signals.setdefault(id, halt.reason)

    def idle(self):
        if self.world.releases and not self._chores and not self.halted:
            self.driver.release()
            self._store_release([releasing.Idle(self._row, self.driver.state)])

    def _store_release(self, tree):
        self.world.seen["released"] += 1
        write = self.submit(lambda store: releasing.release(store, tree, keeper=None, shared=True))
        write.add_done_callback(lambda _: write.exception() and self._store_release(tree))

    def storing(self, events):
        pass

    def stored(self, events):
        self.transcript.extend(events)
        for decision in of(ev.ApprovalDecided, events):
            if (call := self.driver.state.call(decision.call_id)) and call.phase is Phase.UNCHECKED:
                self._chores.append(partial(self._check, call))

    def carry_out(self, command):
        report = self.driver.record
        if isinstance(command, AskModel):
            if self.halted:
                report(ev.ModelInterrupted(outcome=Outcome.NOT_STARTED))
                return
            run = self._begin(f"t.model{command.step}", "model", self._model)
            run.history = self.transcript.messages.copy()
        elif isinstance(command, AskPerson):
            if self.rng.random() < 0.5:
                self._chores.append(partial(report, self.world.reply_to(command.request)))
        elif self.halted or command.call.id in self._stopped:
            call = command.call
            report(ev.CallEnded(call_id=call.id, name=call.name, outcome=Outcome.NOT_STARTED))
        elif (call := command.call).answer is not None:
            ended = ev.CallEnded(call_id=call.id, name=call.name, outcome=Outcome.COMPLETED)
            self._chores.append(partial(report, ended))
        else:
            name = command.call.name
            run = self._begin(command.call.id, "tool", partial(self._tool, name))
            run.idempotent = name in self.idempotent

    def _begin(self, id, kind, behaviour):
        run = Run(id, kind, self.number, len(self.world.storage.log))
        run.after_giving_up = self.gave_up and kind != "background"
        self.world.record.runs.append(run)
        self.jobs[id] = run, behaviour(run)
        return run

    def _work(self, id):
        run, steps = self.jobs[id]
        if next(steps, "over") == "over":
            run.ended = len(self.world.storage.log)
            del self.jobs[id]

    def _model(self, run):
        rng, report = self.rng, self.driver.record
        while run.id not in self.signals and rng.random() < 0.1:
            report(ev.AttemptEnded(model="m", outcome=Outcome.FAILED, usage=USAGE))
            report(ev.Parked(kind=ErrorKind.THROTTLED, wait_s=1, model="m"))
            yield
            report(ev.Woken())
        text = self.world.fresh("reply")
        if (reason := self.signals.get(run.id)) and rng.random() < 0.7:
            run.text = rng.choice(["", text])
            message = AssistantMessage((Text(text),), partial=True) if run.text else None
            report(ev.ModelInterrupted(outcome=reason.outcome, message=message))
            return
        if rng.random() < 0.02:
            report(ev.TurnFaulted(error=ev.Failure(ErrorKind.AUTH, "Wrong key.")))
            report(ev.ModelInterrupted(outcome=Outcome.FAILED))
            return
        report(ev.AttemptEnded(model="m", outcome=Outcome.COMPLETED, usage=USAGE))
        yield
        # Providers' ids repeat from one reply to the next.
        calls = [ToolCall(f"c{n}", name, "{}") for n, name in enumerate(self.world.next_calls())]
        finishes = [ev.Finish.STOP, ev.Finish.LENGTH, ev.Finish.PAUSED, ev.Finish.FILTERED]
        finish = rng.choices(finishes, [60, 8, 2, 1])[0]
        reply = ev.ModelReplied(message=AssistantMessage((Text(text), *calls)), finish=finish)
        run.text, states = text, calls_of(reply, "t", self.driver.state.call_count)
        report(reply)
        if not calls and finish in finishes[:2] and rng.random() < 0.15:
            kind = rng.choice(["schema", "schema", "validator", "written_call", "unchecked"])
            report(ev.OutputRejected(problem="It will not do.", kind=kind))
        for call in states:
            if rng.random() < 0.8:
                self._check(call)
            else:
                self._chores.append(partial(self._check, call))

    def _check(self, call):
        if self.halted or self.rng.random() < 0.03:
            fact = ev.CallEnded(call_id=call.id, name=call.name, outcome=Outcome.NOT_STARTED)
        else:
            fact = ev.CallChecked(
                call_id=call.id,
                needs_approval=call.name.startswith("gated") and call.approval is None,
                external=ev.External(schema="{}") if call.name.endswith("question") else None,
            )
        self.driver.record(fact)

    def _tool(self, name, run):
        if name == "spawn" and run.id not in self.signals:
            id, kind = f"{run.id}-bg", WorkKind.BACKGROUND
            self._begin(id, "background", self._background)
            self.driver.record(ev.WorkDetached(work_id=id, kind=kind, name=name))
        ended = partial(ev.CallEnded, call_id=run.id, name=name)
        settled = partial(ev.WorkSettled, work_id=run.id, kind=WorkKind.TOOL, name=name)
        yield from self._live(run, ended, settled)

    def _background(self, run):
        settled = partial(ev.WorkSettled, work_id=run.id, kind=WorkKind.BACKGROUND, name="spawn")
        yield from self._live(run, settled, settled, linger=self.rng.choice([0.8, 0.995]))

    def _live(self, run, verdict, late_verdict, linger=0.5):
        rng = self.rng
        while run.id not in self.signals and not self.world.calm and rng.random() < linger:
            yield
        reason = self.signals.get(run.id)
        if reason and rng.random() < 0.3:
            self.driver.record(verdict(outcome=Outcome.ABANDONED))
            verdict = late_verdict
            while rng.random() < 0.85:
                yield
        cut_short = reason and rng.random() < 0.7
        whole = Outcome.FAILED if rng.random() < 0.1 else Outcome.COMPLETED
        run.outcome = reason.outcome if cut_short else whole
        run.text = "same" if self.world.in_a_rut else self.world.fresh("result")
        self.driver.record(verdict(outcome=run.outcome, text=run.text))
