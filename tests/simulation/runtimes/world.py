"""One seeded life of a few runtimes on one journal: a storm, a calm in which all must end, a check.

All of the runtime is real, down to the journal's SQL. Only the clock, the model, the tools' bodies,
Temporal, and the order in which things happen are made up.
"""

import contextlib
import functools
import logging
import random
import time
from collections import Counter
from types import SimpleNamespace
from unittest import mock

from pullcord import Runtime
from pullcord.core import events as ev
from pullcord.journal import Store, lease
from pullcord.runtime.api import runtime as runtime_module
from pullcord.runtime.hosting import hosting
from pullcord.runtime.hosting.claims import Claims
from pullcord.runtime.lifecycle import resumer
from pullcord.work import off_loop
from pullcord.work.jobs import executor, job
from pullcord.work.workers import steps
from tests.simulation import world as one_turn
from tests.simulation.checker import of, require
from tests.simulation.runtimes import rules
from tests.simulation.runtimes.agents import SUBAGENTS, Models, front_agent
from tests.simulation.runtimes.node import FOR_EVER_S, Node, empty_database
from tests.simulation.runtimes.people import People
from tests.simulation.runtimes.tickets import Tickets
from tests.simulation.world import situation

MAX_MOVES = 20_000
MAX_CALM_ROUNDS = 60
APPROVAL_TIMEOUT_S = 300


class World:
    COMMAND = "python -m tests.simulation --runtimes"

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.now, self.calm, self.seen = 1000.0, False, Counter()
        self.db = empty_database()
        self.setup = rng.choice(["plain", "resumes", "resumes", "cluster"])
        """Whether runtimes have neither `resumes=` nor a dispatcher, or which of them."""
        self.networked = self.setup == "cluster" or rng.random() < 0.4
        self.nodes, self.all_nodes = [], []
        self.people, self.tickets = People(self), Tickets(self)
        self.events, self.logs = [], {}
        """Every stored event in the order of the commits, and those of each turn by its key."""
        self.work, self.working, self.complaints, self.statuses = [], [], [], []
        self._names, self._steps, self._moves = 0, Counter(), 0
        people = self.people
        # Each seed has only some kinds of request and fault, so that none hides the rest.
        requests = [people.start, people.start, people.cancel, people.pause, people.pause]
        requests += [people.resume, people.steer]
        faults = [self._deploy, self._deploy, self._crash, self._freeze, self._pass_time]
        faults += [self._cut_off] if self.networked else []
        self._surprises = [people.decide, people.answer]
        self._surprises += [each for each in requests if rng.random() < 0.5]
        self._surprises += [each for each in faults if rng.random() < 0.35]
        self._surprise_rate = rng.choice([0.02, 0.05, 0.12])
        self._write_failure_rate = rng.choice([0] * 9 + [0.05])
        self._approval_timeout_s = rng.choice([None, APPROVAL_TIMEOUT_S])
        self._people_leave = self._approval_timeout_s and rng.random() < 0.2
        self._steps_of_work = rng.choice([1, 1, 2])
        self._subagent_weight = rng.choice([0, 1, 4])
        # A sweep also finds a turn whose wake-up was lost, so most seeds must do without one.
        self._sweep_every_s = rng.choice([resumer.SWEEP_EVERY_S, *[FOR_EVER_S] * 3])

    def run(self):
        with self._in_charge():
            try:
                self._live()
                rules.check(self)
            finally:
                self.calm = True
                for node in self.all_nodes:
                    node.bury()
                for _, task in self.people.tasks:
                    if task.done() and not task.cancelled():
                        task.exception()

    def situations(self):
        return {*+self.seen, self.setup, *map(situation, self.events)}

    def history(self):
        """Each stored event, with its turn."""
        ids = {id(event): log[0].turn_id for log in self.logs.values() for event in log}
        return [(ids[id(event)], event) for event in self.events]

    @contextlib.contextmanager
    def _in_charge(self):
        """Put the world in place of the clocks and of the threads that a runtime would start."""
        handler = logging.Handler(logging.ERROR)
        handler.emit = lambda record: self.complaints.append(handler.format(record))
        timers = SimpleNamespace(call_later=self._call_later)
        nothing = SimpleNamespace(hold=lambda: None, release=lambda: None)
        changes = [
            (time, "time", lambda: self.now),
            (time, "monotonic", lambda: self.now),
            (time, "process_time", lambda: 0),
            (lease, "clock", lambda: self.now),
            (random, "sample", self.rng.sample),
            (off_loop, "try_blocking", lambda work: work() or True),
            (job, "deadlines", lambda: timers),
            (executor.Executor, "clock_of", lambda *_: timers),
            # Set at the world's time, the process's one patrol might be due long after the test.
            (steps, "_start_patrol", lambda: None),
            (executor, "reserves", nothing),
            (resumer, "SWEEP_EVERY_S", self._sweep_every_s),
            (runtime_module, "journal_at", lambda *_, **__: self.nodes[-1].journal),
            (runtime_module, "ModelClient", Models),
            (logging.getLogger("pullcord"), "handlers", [handler]),
            (logging.getLogger("pullcord"), "propagate", False),
        ]
        with contextlib.ExitStack() as stack:
            for owner, name, value in changes:
                stack.enter_context(mock.patch.object(owner, name, value))
            yield

    def _call_later(self, delay_s, callback):
        return callback.__self__.loop.call_later(delay_s, callback)

    # What nodes, agents and people ask

    def fresh(self, kind):
        self._names += 1
        return f"{kind} {self._names}"

    def any_node(self):
        healthy = [node for node in self.nodes if node.is_healthy]
        return self.rng.choice(healthy) if healthy else None

    def next_calls(self, turn_id, tools):
        self._steps[turn_id] += 1
        if self._steps[turn_id] > (1 if "." in turn_id else self._steps_of_work):
            return []
        usual = {"gated": 3, "transfer_to_billing": 2}
        weights = [self._subagent_weight if n in SUBAGENTS else usual.get(n, 1) for n in tools]
        return self.rng.choices(tools, weights, k=self.rng.choice([1, 1, 2, 2, 3]))

    def write_fails(self):
        return not self.calm and self.rng.random() < self._write_failure_rate

    def begin(self, work):
        self.work.append(work)
        self.working.append(work)

    def end(self, work):
        if work.ended is None:
            work.ended = self.now
            self.working.remove(work)

    def committed(self, appended):
        for key, events in appended:
            self.events += events
            self.logs.setdefault(key, []).extend(events)
        for node in self.nodes:
            node.journal.note_commit()
        if appended:
            for node in self.nodes:
                node.journal.has_news |= any(node.journal.watchers.mark(k) for k, _ in appended)
            rules.note_statuses(self, {key for key, _ in appended})

    # The run

    def _live(self):
        rng = self.rng
        for _ in range(rng.choice([1, 2])):
            self._open_node()
        self.people.start()
        quiet_moves = rng.choice([20, 40, 80])
        for move in range(quiet_moves + rng.choice([50, 150, 300])):
            if move > quiet_moves and rng.random() < self._surprise_rate:
                rng.choice(self._surprises)()
            elif not self._move():
                if self._all_over() and self.people.start not in self._surprises:
                    break
                if rng.random() < 0.4:
                    rng.choice(self._surprises)()
                else:
                    self._wait(rng.choice([0.05, 0.05, 0.5, 2.5]))
                if rng.random() < 0.05:
                    rng.choice(self.nodes).recover()
        self.calm = True
        for node in self.nodes:
            node.recover()
        self._calm_down()
        for node in self.nodes.copy():
            self._close(node)
        for _ in range(MAX_CALM_ROUNDS):
            self._settle()
            if not self.nodes:
                return
            self._wait(1)
        require(False, "progress", "a runtime did not close")

    def _calm_down(self):
        for _ in range(MAX_CALM_ROUNDS):
            self._settle()
            waiting = [task for node, task in self.people.tasks if not (node.dead or task.done())]
            if self._all_over() and not waiting and not self.working:
                return
            rules.check_rest(self)
            if not self._help():
                self._wait(2.5)
        active = [(row.id, row.status) for row in Store(self.db).active(None)]
        require(False, "progress", f"these did not end in the calm: {active or waiting}")

    def _help(self):
        """Do one thing that only a person can do. False if none is due, or they dawdle."""
        if (node := self.any_node()) is None or self.rng.random() < 0.3:
            return False
        for row in Store(self.db).active(None):
            is_root, summary = "." not in row.id, row.summary
            pauses = [
                e for e in self.logs[row.key] if isinstance(e, ev.PauseRequested | ev.PauseLifted)
            ]
            is_paused = pauses and isinstance(pauses[-1], ev.PauseRequested)
            requests = [*summary.approvals, *summary.questions]
            requests = [r for r in requests if r.expires_at > self.now]
            if row.status.ended or (not is_root and self._is_stranded(row)):
                if not row.orphaned:
                    continue
                self.people.cancel(row.id, node)
            elif (is_root and row.orphaned and self.setup != "resumes") or (
                is_root and is_paused and summary.status != "stopping"
            ):
                self.people.resume(row.id, node)
            elif not requests:
                continue
            elif self._people_leave:
                self._wait(APPROVAL_TIMEOUT_S)
            elif isinstance(requests[0], ev.ApprovalRequested):
                self.people.decide(requests[0], node)
            else:
                self.people.answer(requests[0], node)
            self._settle()
            self._wait(0.6)
            return True
        return False

    def _is_stranded(self, row):
        """Whether it is an orphaned sub-agent of an ended turn, which no runtime looks for."""
        root = next(log for log in self.logs.values() if row.id.startswith(f"{log[0].turn_id}."))
        return row.orphaned and self.setup != "resumes" and of(ev.TurnEnded, root)

    def _all_over(self):
        begun = self.logs or self.calm
        return begun and not self.db.execute("SELECT 1 FROM active").fetchone()

    def _settle(self):
        while self._move():
            pass

    def _move(self):
        """Let one thing happen. False if nothing can until time has passed."""
        self._moves += 1
        require(self._moves < MAX_MOVES, "progress", "something is going round in circles")
        moves = []
        for node in self.nodes:
            if not node.frozen:
                node.add_moves(moves)
        for work in self.working:
            if work.lasts_until <= self.now and not work.node.frozen:
                moves.append(work.finish)
        if self.setup == "cluster":
            self.tickets.add_moves(moves)
        if moves:
            self.now += 0.0001
            self.rng.choice(moves)()
        return bool(moves)

    def _wait(self, seconds):
        for node in self.nodes:
            node.keep_lease_until(self.now + seconds)
        self.now += seconds

    def _open_node(self):
        node = Node(self, len(self.all_nodes) + 1)
        node.loop.set_exception_handler(lambda _, context: self.complaints.append(str(context)))
        self.nodes.append(node)
        self.all_nodes.append(node)
        runtime = node.runtime = Runtime(
            "simulated",
            resumes=[front_agent()] if self.setup == "resumes" else (),
            deps=str if self.setup == "resumes" else None,
            dispatcher=self.tickets if self.setup == "cluster" else None,
            require_approval=["intern"],
            approval_timeout=self._approval_timeout_s,
            keep_requests=False,
            reach=False,
        )

        async def open():
            await runtime.__aenter__()
            if outbox := hosting.outbox_of(runtime):
                claims = Claims(runtime, outbox, {"front": front_agent()}, deps=None, limit=1)
                await claims.open()
                node.claims = claims

        async def open_somehow():
            while not (node.closing or node.dead):
                with contextlib.suppress(rules.REFUSALS):
                    await open()
                    break

        self.people.tasks.append((node, node.spawn(open_somehow())))

    def _close(self, node):
        async def close():
            if node.claims is not None:
                await node.claims.drain(0)
            with contextlib.suppress(rules.REFUSALS):
                await node.runtime.close()
            # A process exits soon after its runtime has closed.
            node.loop.call_later(node.world.rng.choice([0, 5]), self._remove, node)

        if not node.closing:
            node.closing = True
            self.people.tasks.append((node, node.spawn(close())))

    def _remove(self, node):
        if node.dead:
            return
        if not node.journal.closed:
            node.stop_renewing(self.rng.choice([0, 6]))
        elif node.journal.writes:
            node.stop_renewing(0)
        node.dead = True
        self.nodes.remove(node)
        for work in [work for work in self.working if work.node is node]:
            self.end(work)
            work.cut_short = None
            node.left.append(work)

    # Faults

    def _deploy(self):
        if node := self.any_node():
            self.seen["deploy"] += 1
            self._close(node)
            self._open_node()

    def _crash(self):
        self.seen["crash"] += 1
        node = self.rng.choice(self.nodes)
        self._remove(node)
        if not node.closing:
            self._open_node()

    def _freeze(self):
        if node := self.any_node():
            node.stop_renewing()
            node.frozen = True

    def _cut_off(self):
        if node := self.any_node():
            node.stop_renewing()
            node.cut_off = True

    def _pass_time(self):
        self._wait(self.rng.choice([1, 7, 40, 400]))


simulate = functools.partial(one_turn.simulate, world_of=World)
