"""`Runtime`: runs turns on a journal, and reaches those that other processes run on it."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from pullcord.core import ids
from pullcord.core.durations import seconds
from pullcord.core.effects import UndoReport
from pullcord.core.events import Budget, Event
from pullcord.core.messages import UserMessage
from pullcord.core.outcomes import StopMode, StopReason
from pullcord.core.reports import Approval, Question, Receipt, Work
from pullcord.journal import Store, default_location, journal_at
from pullcord.models import Clock, Model, ModelClient
from pullcord.models.client import Connections
from pullcord.runtime.api import options, resuming, rewinding
from pullcord.runtime.api.lifecycle import Lifecycle
from pullcord.runtime.api.tracking import TrackedRun
from pullcord.runtime.control import (
    answers,
    branching,
    control,
    housekeeping,
    listing,
    notebook,
    requests,
)
from pullcord.runtime.control.branching import Rewind
from pullcord.runtime.control.deleting import Remnant, log_remnant
from pullcord.runtime.control.housekeeping import Conversation
from pullcord.runtime.control.listing import Stats
from pullcord.runtime.control.turn import Turn, TurnHandle
from pullcord.runtime.dispatch.outbox import Dispatcher, check_dispatchable
from pullcord.runtime.execution.approvals import Answer, Approve, Approver
from pullcord.runtime.lifecycle import closing
from pullcord.runtime.lifecycle.live_turns import LiveTurns
from pullcord.runtime.lifecycle.opening import IfBusy, NewTurn, check_agent
from pullcord.runtime.lifecycle.resumes import MakeDeps
from pullcord.runtime.requests.reading import SentRequest, sent_requests
from pullcord.runtime.setup.cancel_source import CancelSource, label
from pullcord.runtime.setup.definition import (
    AnyOutput,
    BaseAgent,
    Definition,
    Deps,
    Output,
    definition_of,
)
from pullcord.runtime.setup.principals import (
    Principal,
    check_principal,
    find_turn,
    not_found,
    scope_of,
)
from pullcord.runtime.setup.services import ApprovalPolicy, Services, Settings
from pullcord.runtime.telemetry.switch import tracers
from pullcord.runtime.undo import files, undoing
from pullcord.tools.plugins import PluginHost
from pullcord.turn.imported import History, Prompt, as_history, as_user_message
from pullcord.work.cancel import current_signal
from pullcord.work.jobs.executor import Executor

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

LEASE_S = 10.0
DISPATCHED_LEASE_S = 6.0
"""Bounds the wait for a handover from another machine, where no pid proves a death."""


class Runtime:
    """Runs turns and stores them in a journal, where other processes can read and stop them.

    Use it as `async with Runtime("agents.db") as runtime`, on one event loop. It owns the turns
    that it starts, their tools' threads and processes, and its connections to models.

    Leaving the block stops its turns, waits up to `close_timeout` seconds for abandoned work, and
    logs the survivors. It can then be entered again, on any loop. docs/reference/python.md
    describes each option.

    The turns of the agents in `resumes` outlive the runtime: closing suspends them, and an open
    runtime picks up those that were suspended, orphaned or answered. `deps` is a function, plain or
    async, from a principal to the `deps` of such a turn.

    Methods that take a `principal` reach only that principal's work, or with an `Operator`
    everyone's. Any other id raises `NotFound`.
    """

    def __init__(
        self,
        journal: str | os.PathLike[str] | None = None,
        *,
        default_stop: StopMode | str = StopMode.INTERRUPT,
        max_calls: int | None = None,
        max_waiting: int | None = None,
        slot_classes: Mapping[str, int] | None = None,
        require_approval: ApprovalPolicy | Iterable[str] = (),
        approval_timeout: float | None = 300.0,
        plugins: Iterable[str] | Mapping[str, Mapping[str, Any]] = (),
        profile: Literal["strict", "permissive"] = "strict",
        cancel_source: CancelSource | None = None,
        require_live_cancel: bool = False,
        lease: float | None = None,
        close_timeout: float = 2.0,
        clock: Clock | None = None,
        dispatcher: Dispatcher | None = None,
        reach: bool = True,
        keep_requests: bool = True,
        otel: "bool | TracerProvider" = False,
        resumes: Iterable[BaseAgent[Any]] = (),
        deps: MakeDeps | None = None,
    ) -> None:
        settings = Settings(
            default_stop=StopMode(options.one_of("default_stop", default_stop, StopMode)),
            require_approval=options.approval_policy(require_approval),
            approval_timeout_s=options.approval_timeout(approval_timeout),
            permissive=options.one_of("profile", profile, ("strict", "permissive")) == "permissive",
            cancel_source=cancel_source,
            keep_requests=options.switch("keep_requests", keep_requests),
        )
        plugins = options.plugin_settings(plugins)
        agents = options.resumed_agents(resumes, deps)
        if lease is None:
            lease = LEASE_S if dispatcher is None else DISPATCHED_LEASE_S
        location = default_location() if journal is None else os.fspath(journal)
        lease_s, classes = seconds("lease=", lease), options.slot_classes(slot_classes)
        close_timeout_s = seconds("close_timeout=", close_timeout, zero=True)

        def new_lifecycle() -> Lifecycle:
            nonlocal location
            journal = journal_at(location, lease_s=lease_s)
            if not journal.shared:
                location = journal.location  # The same file, whatever the folder is by then.
            executor = self._executor(
                max_calls=max_calls, max_waiting=max_waiting, slot_classes=classes, reach=reach
            )
            services = Services(
                settings=settings,
                journal=journal,
                new_journal=functools.partial(journal_at, location),
                executor=executor,
                models=ModelClient(clock, runtime=self, connections=self._connections()),
                plugins=PluginHost(executor, plugins),
            )
            lifecycle = Lifecycle(
                services,
                dispatcher=dispatcher,
                resumes=agents,
                deps=deps,
                require_live_cancel=require_live_cancel,
                close_timeout_s=close_timeout_s,
                close_executor=self._close_executor,
            )
            lifecycle.turns.observers += tracers(otel)
            return lifecycle

        self._new_lifecycle, self._lifecycle = new_lifecycle, new_lifecycle()
        notebook.listen()

    @property
    def _turns(self) -> LiveTurns:
        return self._lifecycle.turns

    @property
    def journal(self) -> str:
        """Where the journal is."""
        return self._turns.journal.location

    async def __aenter__(self) -> Self:
        if await (earlier := self._lifecycle).is_over() and self._lifecycle is earlier:
            renew(self)
        try:
            await self._ready()
            await self._lifecycle.resumer.caught_up()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> list[Work]:
        """Stop this runtime's turns and return the work that outlasted `close_timeout`.

        The turns of the agents in `resumes` are suspended instead. The survivors' real endings are
        still journaled. A cancel takes effect after the close.
        """
        return await self._lifecycle.close()

    async def start(
        self,
        agent: BaseAgent[Output, Deps],
        prompt: Prompt,
        *,
        conversation: str | None = None,
        principal: str = ids.LOCAL,
        turn_id: str | None = None,
        history: History | None = None,
        deps: Deps | None = None,
        approve: Approve | None = None,
        answer: Answer | None = None,
        budget: Budget | None = None,
        if_busy: IfBusy = "refuse",
        model: Model | str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Turn[Output]:
        """Store a new turn and start it. Cancelling this call stops the turn, if it exists.

        Without `approve`, a call that needs approval waits for `approve` or `reject`. Without
        `answer`, a call of an external tool waits for `answer`.
        With a `dispatcher` a worker runs it, unless a tool starts it; closing does not stop it.
        """
        definition, lifecycle = definition_of(agent).on_model(model), self._lifecycle
        messages, system = as_history(history or ())
        new = NewTurn(
            id=options.turn_id(turn_id),
            principal=check_principal(principal),
            conversation=options.conversation(conversation),
            prompt=as_user_message(prompt),
            budget=options.budget(budget) or definition.budget,
            history=messages,
            system=system,
            if_busy=options.one_of("if_busy", if_busy, get_args(IfBusy)),
            metadata=options.metadata(metadata),
        )
        definition.check(new.prompt)
        if lifecycle.outbox is not None and current_signal.get() is None:
            check_dispatchable(definition, deps, approve, answer)
            await lifecycle.ready()
            return await lifecycle.outbox.start(definition, new, unattended=bool(approve))
        approver = _approver(approve, answer)
        with self._turns.starting.noting(new.principal, turn_id):
            setup = await lifecycle.prepare(definition, deps, approver, new.principal)
            run = await self._turns.start(setup, new)
        return Turn(TurnHandle(self._turns, run.info.row, principal, run))

    async def resume(
        self,
        agent: BaseAgent[Output, Deps],
        turn_id: str,
        *,
        principal: Principal = ids.LOCAL,
        deps: Deps | None = None,
        approve: Approve | None = None,
        model: Model | str | None = None,
        answer: Answer | None = None,
    ) -> Turn[Output]:
        """Go on with a paused turn, or take over an orphaned one.

        Raises `Conflict` if it has ended, or is not paused and its owner is alive. A call that was
        in flight at a crash becomes `unknown`, unless its tool is `idempotent`. A stop that was
        stored before the crash still holds. A turn that was started with a `Model` as `model`
        needs it again.
        """
        definition, approver = definition_of(agent).on_model(model), _approver(approve, answer)
        await self._ready()
        return await resuming.resume(
            self._lifecycle, definition, turn_id, principal, deps, approver
        )

    def track(
        self,
        *,
        turn_id: str | None = None,
        conversation: str | None = None,
        principal: str = ids.LOCAL,
        name: str = "tracked",
        timeout: float | None = None,
        if_busy: IfBusy = "refuse",
        metadata: Mapping[str, Any] | None = None,
    ) -> TrackedRun:
        """Make a `with` or `async with` block, such as another framework's run, one turn.

        The calls of `stoppable` tools in it are that turn's. A stop from any process, or
        `timeout` seconds, ends the block and all that it started. No exception of that stop
        leaves the block, and the run's `receipt` says what was seen to end.
        """
        new = NewTurn(
            id=options.turn_id(turn_id),
            principal=check_principal(principal),
            conversation=options.conversation(conversation),
            prompt=UserMessage(()),
            budget=Budget(seconds=None if timeout is None else seconds("timeout=", timeout)),
            if_busy=options.one_of("if_busy", if_busy, get_args(IfBusy)),
            metadata=options.metadata(metadata),
        )
        return TrackedRun(self._lifecycle, ids.check_name("A run's name", name), new)

    async def turn(
        self,
        id: str,
        *,
        principal: Principal = ids.LOCAL,
        agent: BaseAgent[AnyOutput] | None = None,
    ) -> Turn[AnyOutput]:
        """A handle on a turn of any process: to read, steer, await or cancel it.

        With the turn's `agent`, the result's `output` is of its `output_type`, and not text.
        """
        definition = None if agent is None else definition_of(agent)
        services = await self._ready()
        row = await services.journal.read(lambda store: find_turn(store, id, principal))
        if row.id != id:
            raise not_found(id)
        if definition is not None:
            check_agent(row, definition)
        run = self._turns.run_to_watch(row)
        return Turn(TurnHandle(self._turns, row, principal, run, definition))

    async def cancel(
        self,
        id: str,
        *,
        principal: Principal = ids.LOCAL,
        reason: StopReason | str | None = None,
        after_step: bool = False,
        grace: bool = True,
        timeout: float = control.CANCEL_TIMEOUT_S,
        remember: float | None = None,
        undo: bool = False,
    ) -> Receipt:
        """Stop a turn, or one call while its turn goes on, and say what was seen to end.

        `after_step` lets what is in flight finish, and `grace=False` kills at once. A repeat can
        only raise the urgency. After `timeout` seconds the receipt comes unconfirmed, and the
        stop stands. `remember` keeps the stop for that many seconds if the turn has yet to start.
        With `undo` it goes on to take the turn's effects back, and the receipt has that report.
        """
        undoing.check_request(id, undo)
        stop = control.stop_request(id, principal, reason, after_step=after_step, grace=grace)
        timeout_s = seconds("timeout=", timeout, zero=True)
        turns = await self._ready_turns()
        if remember is not None:
            remember_s = seconds("remember=", remember)
            if early := await control.cancel_early(turns, id, principal, stop, remember_s):
                return early
        receipt = await control.cancel(turns, id, principal, stop, timeout_s)
        return await undoing.after_stop(turns, receipt, principal) if undo else receipt

    async def undo(
        self,
        turn_id: str,
        *,
        agent: BaseAgent[Any] | None = None,
        deps: Any = None,
        principal: Principal = ids.LOCAL,
    ) -> UndoReport:
        """Take back the effects of a turn and its sub-agents, the last first, and say what remains.

        Nothing is undone while any of the turn's work still runs, and nothing is undone twice.
        Pass `agent`, and any `deps`, for the tools' own undos if another runtime ran the turn.
        Raises `Busy` while the conversation has a turn under way. Cancelling this call stops the
        undo, and another call carries on from there.
        """
        owner = None if agent is None else definition_of(agent)
        await self._lifecycle.ready_for_turns()
        return await undoing.undo(self._turns, turn_id, principal, owner, deps)

    async def diff(self, id: str, *, principal: Principal = ids.LOCAL) -> str:
        """What a turn or a call has changed in its workspaces, as a unified diff.

        For a write or an edit that waits for approval, it is what that would change.
        """
        return await files.diff(await self._ready(), id, principal)

    async def work(self, *, principal: Principal = ids.LOCAL) -> list[Work]:
        """What runs now in any process, abandoned work included: each turn, then its work."""
        return await listing.work(await self._ready_turns(), scope_of(principal))

    async def stats(self, *, principal: Principal = ids.LOCAL) -> Stats:
        """The running work, how abandoned calls ended, and this runtime's slots and plugins."""
        services, scope = await self._ready(), scope_of(principal)
        return Stats(
            work=await listing.work(self._turns, scope),
            late_endings=await services.journal.read(lambda s: s.late_endings.counts(scope)),
            tools=services.executor.stats(),
            plugins=services.plugins.loaded(),
            cancel_source=label(services.settings.cancel_source),
        )

    async def approvals(self, *, principal: Principal = ids.LOCAL) -> list[Approval]:
        """The calls that wait for a decision, in any process."""
        return await listing.approvals(await self._ready(), scope_of(principal))

    async def approve(
        self,
        call_id: str,
        *,
        principal: Principal = ids.LOCAL,
        arguments: Mapping[str, Any] | None = None,
        remember: bool = False,
        id: str | None = None,
    ) -> None:
        """Let a waiting call run, with `arguments` in place of all the model's if they are given.

        With `remember`, later calls of this tool in the conversation need no approval. Raises
        `UsageError` if the arguments do not fit the tool, and `Conflict` if the call was decided
        already, has expired, or a stop withdrew it. A resend with the same `id` is stored once.
        """
        decision = answers.approval(call_id, principal, arguments, remember=remember, id=id)
        await answers.decide(await self._ready_turns(), decision, principal, self._agents())

    async def reject(
        self,
        call_id: str,
        *,
        reason: str = "",
        principal: Principal = ids.LOCAL,
        id: str | None = None,
    ) -> None:
        """Refuse a waiting call, and tell the model `reason`. It raises as `approve` does."""
        decision = answers.rejection(call_id, principal, reason, id=id)
        await answers.decide(await self._ready_turns(), decision, principal, ())

    async def forget_approvals(
        self, conversation: str, *, principal: Principal = ids.LOCAL
    ) -> list[str]:
        """Take back the conversation's remembered approvals, and return their tools' names.

        It stops no call that has already been let through.
        """
        journal = (await self._ready()).journal
        return await journal.write(
            lambda store: housekeeping.forget_approvals(store, conversation, principal)
        )

    async def questions(self, *, principal: Principal = ids.LOCAL) -> list[Question]:
        """The calls that wait for an answer, in any process."""
        return await listing.questions(await self._ready(), scope_of(principal))

    async def answer(
        self,
        question_id: str,
        value: object = None,
        *,
        error: str | None = None,
        principal: Principal = ids.LOCAL,
        id: str | None = None,
    ) -> None:
        """Answer a question with `value`, or decline it and tell the model `error`.

        Raises `UsageError` if the value does not fit, and `Conflict` if the question was answered
        already, has expired, or a stop withdrew it. A resend with the same `id` is stored once.
        """
        given = answers.reply(question_id, principal, value, error, id=id)
        await answers.answer(await self._ready_turns(), given, principal, self._agents())

    async def log(self, id: str, *, principal: Principal = ids.LOCAL) -> list[Event]:
        """Every event stored so far in the turn that `id` names or belongs to, late ones too."""

        def read(store: Store) -> list[Event]:
            return requests.events_with(store, find_turn(store, id, principal), id)

        return await (await self._ready()).journal.read(read)

    async def requests(
        self, id: str, *, principal: Principal = ids.LOCAL, step: int | None = None
    ) -> list[SentRequest]:
        """What the turn that `id` names or belongs to has sent to its model, one item a request.

        `step` picks those of one step, counted from 1. A request that a stop cut short is included.
        """
        turns, step = await self._ready_turns(), options.step(step)
        row = await turns.journal.read(lambda store: find_turn(store, id, principal))
        if (run := turns.run_to_watch(row)) is not None:
            run.log.requests.flush()
            await run.driver.settled()
        return await turns.journal.read(lambda store: sent_requests(store, row, step))

    async def load_plugin(self, name: str, /, **settings: Any) -> None:
        """Start an installed plugin. Agents that name it get its tools from their next step."""
        await (await self._ready_turns()).load_plugin(name, settings)

    async def unload_plugin(self, name: str, *, timeout: float = 5.0) -> list[Work]:
        """Refuse the plugin's new calls, stop the rest, and return those that outlast `timeout`.

        The reason of the stop is `unload`. It also reaches calls that wait for approval.
        """
        timeout_s = seconds("timeout=", timeout, zero=True)
        survivors = await (await self._ready_turns()).unload_plugin(name, timeout_s)
        return [closing.as_work(job) for job in survivors]

    async def conversations(
        self,
        *,
        principal: Principal = ids.LOCAL,
        limit: int = 1000,
        before: Conversation | None = None,
    ) -> list[Conversation]:
        """The stored conversations, the latest first. For more, pass the last one as `before`.

        One that is written to between two pages moves to the front, so no later page has it.
        """
        cursor = options.page_cursor(before)
        journal, scope = (await self._ready()).journal, scope_of(principal)
        limit = options.limit(limit)
        rows = await journal.read(lambda s: s.conversations(scope, before=cursor, limit=limit))
        return [Conversation(*row) for row in rows]

    async def rewind(
        self,
        conversation: str,
        *,
        before: str,
        undo: bool = False,
        agent: BaseAgent[Any] | None = None,
        deps: Any = None,
        principal: Principal = ids.LOCAL,
    ) -> Rewind:
        """Take the turn `before`, and all after it, out of the history that later turns get.

        The journal keeps them. Their effects stay too, unless `undo` first takes those back, as
        `Runtime.undo` does with `agent` and `deps`. Cancelling this during an undo rewinds nothing.
        Raises `Busy` while a turn of the conversation has not ended.
        """
        journal, undo = (await self._ready()).journal, options.switch("undo", undo)
        undo_turn = functools.partial(self.undo, agent=agent, deps=deps) if undo else None
        return await rewinding.rewind(journal, conversation, before, principal, undo_turn)

    async def fork(
        self,
        conversation: str,
        *,
        after: str,
        name: str | None = None,
        principal: Principal = ids.LOCAL,
    ) -> str:
        """Begin a new conversation with the history up to the turn `after`, and return its name.

        The two are independent from then on, and a stop in one does not reach the other. Raises
        `Busy` if that turn has not ended, and `Conflict` if `name` is taken.
        """
        new = options.conversation(name)
        journal = (await self._ready()).journal
        await journal.write(lambda s: branching.fork(s, conversation, after, new, principal))
        return new

    async def export(self, conversation: str, *, principal: Principal = ids.LOCAL) -> list[str]:
        """Every event of a conversation and its sub-agents, as JSON Lines without the newlines."""
        journal = (await self._ready()).journal
        return await journal.read(lambda s: housekeeping.export(s, conversation, principal))

    async def delete(
        self,
        conversation: str,
        *,
        principal: Principal = ids.LOCAL,
        on_remnant: Callable[[Remnant], object] | None = None,
    ) -> None:
        """Delete a conversation and its sub-agents. Raises `Busy` while any of its work runs.

        Each place that may still hold some of it is passed to `on_remnant`, or else logged as a
        warning. Cancelling the wait leaves a deletion that has begun to go on.
        """
        report = on_remnant or log_remnant
        await housekeeping.delete(await self._ready(), conversation, principal, report)

    async def prune(
        self,
        *,
        older_than: float,
        principal: Principal = ids.LOCAL,
        on_remnant: Callable[[Remnant], object] | None = None,
    ) -> int:
        """Delete the conversations that have been over for that many seconds. Returns how many.

        `on_remnant` is as for `delete`. After a cancel it begins no more deletions, but still
        reports on those that it made.
        """
        services = await self._ready()
        age_s = seconds("older_than=", older_than, zero=True)
        return await housekeeping.prune(services, principal, age_s, on_remnant or log_remnant)

    def _agents(self) -> list[Definition]:
        return self._lifecycle.resumes.definitions()

    def _executor(self, **limits: Any) -> Executor:
        return Executor(**limits)

    def _connections(self) -> Connections | None:
        return None

    async def _close_executor(self, executor: Executor) -> None:
        await executor.close(0)

    async def _ready(self) -> Services:
        return await self._lifecycle.ready()

    async def _ready_turns(self) -> LiveTurns:
        await self._lifecycle.ready()
        return self._turns


def lifecycle_of(runtime: Runtime) -> Lifecycle:
    """The internal side of a `Runtime`, which leads to its services, turns and outbox."""
    return runtime._lifecycle


def renew(runtime: Runtime) -> None:
    """Make a runtime as it was before its first use, leaving what it had as it is."""
    runtime._lifecycle = runtime._new_lifecycle()


def _approver(approve: Approve | None, answer: Answer | None) -> Approver | None:
    return None if approve is None and answer is None else Approver(approve, answer)
