"""Checks whether a tool call may go ahead, and with which arguments."""

import fnmatch
import json
from collections.abc import Sequence
from typing import Any

from pullcord.core import events as ev
from pullcord.core import ids
from pullcord.core.events import Event
from pullcord.core.outcomes import Outcome, WorkKind
from pullcord.core.text import describe, one_line, storable
from pullcord.runtime.execution.approvals import arguments_as_dict
from pullcord.runtime.execution.errors import is_unexpected, log_unexpected
from pullcord.runtime.execution.halts import Halts
from pullcord.runtime.execution.hooks import HookDidNotPass, HookRunner
from pullcord.runtime.execution.info import TurnInfo
from pullcord.runtime.execution.toolbox import Toolbox
from pullcord.runtime.execution.turn_log import TurnLog
from pullcord.runtime.setup.definition import definition_of
from pullcord.runtime.setup.services import Settings
from pullcord.tools.base import InvalidArguments, Tool
from pullcord.turn.machine import Halt
from pullcord.turn.reading.arguments import repaired
from pullcord.turn.state import CallState

MAX_CALLS_PER_REPLY = 256
_NOW_GATED = "{} now needs approval. Ask again."
_CHANGED_AFTER_APPROVAL = (
    "A before_tool hook changed the arguments that the approver gave, and nobody has approved its "
    "version."
)


class CallChecker:
    """Checks each call's tool, arguments and need for approval, before the call may start.

    It owns the checked arguments of the current step, on the turn's loop. A call that is stopped
    before its check ends as `not_started`.
    """

    def __init__(
        self, info: TurnInfo, halts: Halts, log: TurnLog, hooks: HookRunner, settings: Settings
    ) -> None:
        self._info, self._halts, self._log, self._hooks = info, halts, log, hooks
        self.toolbox = Toolbox(info, log, hooks)
        self._require_approval = settings.require_approval
        self._passed: dict[str, tuple[Tool, dict[str, Any]]] = {}
        self._unreached: dict[str, CallState] = {}

    async def check(self, calls: Sequence[CallState]) -> None:
        """Record `CallChecked` or `CallEnded` for each call. Only hooks and rules suspend it."""
        # A call whose approver changed its arguments is checked again, maybe beside the others.
        self._passed = {id: each for id, each in self._passed.items() if self._log.state.call(id)}
        self._unreached |= {call.id: call for call in calls}
        hands_off = False
        for index, call in enumerate(calls):
            if self._unreached.pop(call.id, None) is None:
                continue
            try:
                if index >= MAX_CALLS_PER_REPLY:
                    raise InvalidArguments(f"Make at most {MAX_CALLS_PER_REPLY} calls at a time.")
                stopped = self._halts.covering(call.id)
                report = _ended(call, "") if stopped else await self._check(call)
                if isinstance(report, ev.CallChecked) and report.handoff is not None:
                    if hands_off:
                        raise InvalidArguments("A reply can hand the conversation off only once.")
                    hands_off = True
            except HookDidNotPass as error:
                refused = error.outcome is Outcome.REJECTED
                report = _ended(call, str(error), error.outcome if refused else Outcome.NOT_STARTED)
            except Exception as error:
                report = not_started(call, error)
                if is_unexpected(error):
                    log_unexpected(f"The check of {call.name}", call.id, error)
                    text = await self._hooks.explain(error, call.id, call.name)
                    report = report if text is None else _ended(call, text)
            self._log.record(report)

    def halt(self, halt: Halt) -> None:
        """End a stopped call now, so that it does not wait for the hooks of earlier calls."""
        if call := self._unreached.pop(halt.work_id or "", None):
            self._log.record(_ended(call, ""))

    def cleared(self, call: CallState) -> tuple[Tool, dict[str, Any]] | None:
        """The tool and arguments of a call that is about to start, or `InvalidArguments`.

        Time has passed since the check, and perhaps a restart, so the tool may have changed.
        None means that a function must be asked about its approval again: await `recheck` first.
        """
        tool = self._info.requested.get(call.id) or self._tool(call.name)
        _check_not_replaced(call, tool)
        checked, arguments = self._passed.pop(call.id, (None, {}))
        if checked is not tool and self._log.state.kind_of(call.id) is WorkKind.TOOL:
            if not (call.approval or call.allowed) and self._has_rule_function(tool):
                return None
            arguments = self._check_again(call, tool)
        return tool, arguments

    async def recheck(self, call: CallState) -> None:
        """Raise `InvalidArguments` unless the call may still start without approval."""
        tool = self._info.requested.get(call.id) or self._tool(call.name)
        arguments = self._check_again(call, tool)
        try:
            if await self._needs_approval(call, tool, arguments):
                raise InvalidArguments(_NOW_GATED.format(call.name))
        except HookDidNotPass as error:
            raise InvalidArguments(str(error)) from None
        self._passed[call.id] = tool, arguments

    def _check_again(self, call: CallState, tool: Tool) -> dict[str, Any]:
        try:
            arguments = tool.parse(call.arguments)
            if not (call.approval or call.allowed) and self._is_always_gated(tool, arguments):
                raise InvalidArguments(_NOW_GATED.format(call.name))
        except Exception as error:
            if is_unexpected(error):
                log_unexpected(f"The check of {call.name}", call.id, error)
                if "on_error" in self._hooks.stages:  # No hook can be waited for here.
                    raise InvalidArguments(type(error).__name__) from error
            raise
        return arguments

    async def _check(self, call: CallState) -> Event:
        tool = self._info.requested.get(call.id) or self._tool(call.name)
        _check_not_replaced(call, tool)
        approved = call.approval is not None
        # The repair is stored, so hooks, approvals and a resumed turn see what the tool gets.
        changed = None if approved else repaired(call.arguments, tool.spec.parameters)
        text = changed or call.arguments
        arguments = tool.parse(text)
        if "before_tool" in self._hooks.stages:
            given = arguments_as_dict(text)
            passed = await self._hooks.apply("before_tool", given, call.id, call.name)
            if passed != arguments_as_dict(text):
                if approved:
                    return _ended(call, _CHANGED_AFTER_APPROVAL, Outcome.REJECTED)
                changed = storable(json.dumps(passed, ensure_ascii=False))
                arguments = tool.parse(changed)
        self._passed[call.id] = tool, arguments
        gated = not approved and await self._needs_approval(call, tool, arguments)
        allowed_by = await self._log.allowed_by(call.name, tool.fingerprint) if gated else None
        gated = gated and allowed_by is None
        return ev.CallChecked(
            call_id=call.id,
            needs_approval=gated,
            fingerprint=tool.fingerprint,
            footprint=tool.footprint,
            arguments=changed,
            child_id=ids.child_turn_id(call.id) if tool.is_agent else None,
            schema=json.dumps(tool.spec.parameters) if gated else None,
            allowed_by=allowed_by,
            external=self._external(tool, arguments),
            handoff=self._successor(tool),
            sequential=tool.sequential or self._info.agent.sequential,
            ends_turn=tool.ends_turn,
        )

    def _external(self, tool: Tool, arguments: dict[str, Any]) -> ev.External | None:
        if (schema := tool.answer_schema(arguments)) is None:
            return None
        filtered = "after_tool" in self._hooks.stages
        return ev.External(schema=json.dumps(schema), timeout_s=tool.timeout_s, filtered=filtered)

    def _successor(self, tool: Tool) -> ev.Successor | None:
        if (agent := tool.successor()) is None:
            return None
        if self._info.agent.tools.get(tool.name) is not tool:
            raise InvalidArguments("A handoff must be among an agent's own tools, not a plugin's.")
        successor = definition_of(agent)
        return ev.Successor(successor.name, str(successor.model))

    def _tool(self, name: str) -> Tool:
        tools = self.toolbox.callable()
        if name not in tools:
            # The model was offered it before the server's list changed. The server is to decide.
            for source in self._info.agent.sources:
                if tool := source.withdrawn(name):
                    return tool
            shown = ", ".join(spec.name for spec in self.toolbox.offered())
            choices = f"The tools are: {shown}." if tools else "There are no tools."
            raise InvalidArguments(f"There is no tool named {one_line(name, 80)!r}. {choices}")
        return tools[name]

    async def _needs_approval(self, call: CallState, tool: Tool, arguments: dict[str, Any]) -> bool:
        """The application's functions run off the loop, so that they may block."""
        if not tool.gated:
            return False
        rule, ask = self._require_approval, self._hooks.ask_rule
        if callable(rule) and await ask(rule, call.id, call.name, tool.name, arguments):
            return True
        if self._is_always_gated(tool, arguments):
            return True
        return callable(tool.approval) and await ask(
            tool.needs_approval, call.id, call.name, arguments
        )

    def _has_rule_function(self, tool: Tool) -> bool:
        return callable(self._require_approval) or callable(tool.approval)

    def _is_always_gated(self, tool: Tool, arguments: dict[str, Any]) -> bool:
        """Whether it needs approval by a rule that is no function of the application's."""
        patterns = () if callable(self._require_approval) else self._require_approval
        if any(fnmatch.fnmatchcase(tool.name, pattern) for pattern in patterns):
            return True
        return not callable(tool.approval) and tool.needs_approval(arguments)


def _check_not_replaced(call: CallState, tool: Tool) -> None:
    if (call.approval or call.allowed) and tool.fingerprint != call.fingerprint:
        raise InvalidArguments(f"{call.name} was replaced after it was approved. Ask again.")


def not_started(call: CallState, error: Exception) -> ev.CallEnded:
    """The event that ends a call which `error` kept from starting."""
    return _ended(call, str(error) if isinstance(error, InvalidArguments) else describe(error))


def _ended(call: CallState, text: str, outcome: Outcome = Outcome.NOT_STARTED) -> ev.CallEnded:
    return ev.CallEnded(call_id=call.id, name=call.name, outcome=outcome, text=storable(text))
