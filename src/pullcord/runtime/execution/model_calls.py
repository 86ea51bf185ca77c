"""A turn's model calls: the request that each one sends, and the step that is in flight."""

import logging
from collections.abc import Sequence

from pullcord.core import events as ev
from pullcord.core.events import Event
from pullcord.core.model import ModelRequest
from pullcord.models import ModelClient, ModelSession
from pullcord.models.providers.model import can_be_priced
from pullcord.runtime.execution.checks import CallChecker
from pullcord.runtime.execution.context import ContextSession
from pullcord.runtime.execution.halts import Halts
from pullcord.runtime.execution.hooks import HookRunner
from pullcord.runtime.execution.info import TurnInfo
from pullcord.runtime.execution.model_step import ModelStep
from pullcord.runtime.execution.tasks import TurnTasks
from pullcord.runtime.execution.turn_log import TurnLog
from pullcord.runtime.setup.points import Point
from pullcord.turn.machine import Halt

logger = logging.getLogger("pullcord")


class ModelCalls:
    """Starts a `ModelStep` for each `AskModel` command, and builds its request.

    It owns the turn's model session and its current step, on the turn's loop. A stop of the whole
    turn is passed to the step, which closes its request.
    """

    def __init__(
        self,
        info: TurnInfo,
        halts: Halts,
        log: TurnLog,
        tasks: TurnTasks,
        hooks: HookRunner,
        checker: CallChecker,
        models: ModelClient,
    ) -> None:
        self._info, self._halts, self._log, self._tasks = info, halts, log, tasks
        self._hooks, self._checker, self._models = hooks, checker, models
        self._session = ContextSession(
            info, log, hooks, self.request, self._new_session, checker.toolbox.reader_size
        )
        self._step: ModelStep | None = None
        self._has_asked = False

    def start(self) -> None:
        """Begin the model call that the machine asked for. A `ModelStep` starts its own task."""
        self._log.reach(Point.BEFORE_MODEL)
        if not self._has_asked:
            self._has_asked = True
            self._warn_if_unpriced()
        self._step = ModelStep(
            self._info,
            self._halts,
            self._log,
            self._tasks,
            self._hooks,
            self._checker,
            self._session,
            self.request,
        )

    def halt(self, halt: Halt) -> None:
        if halt.work_id is None and self._step is not None:
            self._step.halt(halt)

    def stored(self, events: Sequence[Event]) -> None:
        """Free a step that has its reply, and warn that the cost cap cannot hold."""
        for event in events:
            if isinstance(event, ev.ModelReplied):
                self._step = None
            elif isinstance(event, ev.CostUnknown):
                logger.warning(
                    "Budget(cost_usd=...) cannot hold in turn %s: no price is known for %s, so "
                    "its requests count as free unless its server reports their cost. Limit the "
                    "turn with Budget(tokens=...) instead.",
                    *(self._info.id, event.model),
                )

    def request(self) -> ModelRequest:
        """The request for the conversation as it is stored now, before any hook has seen it."""
        transcript, agent = self._log.transcript, self._info.agent
        assert transcript is not None
        # A schema that is enforced would make the model start its JSON again.
        output = None if self._log.state.continuations else agent.output
        return ModelRequest(
            messages=transcript.view.messages.copy(),
            instructions="\n\n".join(filter(None, [self._info.instructions, transcript.system])),
            tools=self._checker.toolbox.offered(),
            provider_tools=agent.provider_tools,
            tool_choice="none" if self._withholds_tools() else agent.asked_tool_choice,
            output_schema=output.schema if output else None,
            output_instructions=agent.output.instructions if agent.output else "",
        )

    def _withholds_tools(self) -> bool:
        # A turn of one step whose model is made to call a tool exists for the sake of that call.
        forced = self._info.agent.tool_choice not in (None, "auto", "none")
        state, output = self._log.state, self._info.agent.output
        if state.must_answer:
            return not (forced and state.step == 1)
        # A model that has used its tools and then answered in the wrong shape needs the grammar
        # more than the tools. One that has used none may only have been announcing a call.
        if output is None or not (state.misfit and state.call_count):
            return False
        return self._session.enforces_only_without_tools(output.schema)

    def _warn_if_unpriced(self) -> None:
        state, model = self._log.state, self._info.agent.model
        if state.created.budget.cost_usd and not state.warned_of_cost and not can_be_priced(model):
            self._log.record(ev.CostUnknown(model=str(model)))

    def _new_session(self) -> ModelSession:
        return self._models.session(
            self._info.agent.model, deadline=self._log.state.deadline, watcher=self._log.requests
        )
