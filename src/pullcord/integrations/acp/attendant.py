"""Shows one turn to the client, and brings it the client's decisions and its stop."""

import asyncio
import contextlib
import json
import re
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from pullcord.core import events as ev
from pullcord.core.errors import ErrorKind, NotFound, PullcordError
from pullcord.core.outcomes import Status, StopReason
from pullcord.core.reports import Approval, Question
from pullcord.integrations.acp import forms, params, updates
from pullcord.integrations.acp.rpc import INTERNAL_ERROR, Json, Peer, RpcError
from pullcord.runtime.api.runtime import Runtime
from pullcord.runtime.control.answers import DECLINED
from pullcord.runtime.control.turn import Result, Turn
from pullcord.runtime.hosting import hosting
from pullcord.tools.results import ToolError
from pullcord.work.waiting import Changes

_OPTIONS = [
    {"optionId": kind, "kind": kind, "name": name}
    for kind, name in (
        ("allow_once", "Allow"),
        ("allow_always", "Always allow this tool in this session"),
        ("reject_once", "Reject"),
    )
]


@dataclass(kw_only=True)
class Client:
    """What all the sessions of one connection share."""

    peer: Peer
    runtime: Runtime
    principal: str
    approves_all: bool
    shows_forms: bool = False


class Screen:
    """One session's updates. Hold `lock` to send, so that none lands in the middle of a replay."""

    def __init__(self, peer: Peer, session_id: str) -> None:
        self._peer, self.session_id, self.lock = peer, session_id, asyncio.Lock()

    async def send(self, shown: Iterable[Json]) -> None:
        for update in shown:
            message = {"sessionId": self.session_id, "update": update}
            await self._peer.notify("session/update", message)


class Attendant:
    """Attends one turn, on the runtime's loop. A stop ends `attend` only through the turn's end."""

    def __init__(self, client: Client, screen: Screen, turn_id: str) -> None:
        self._client, self._screen, self.turn_id = client, screen, turn_id
        self.updates = updates.Updates()
        self.shown: list[Json] = []
        """The turn so far, for a client that loads the session again meanwhile."""
        self._opening: asyncio.Future[Turn[Any]] | None = None
        self._turn: Turn[Any] | None = None
        self._stop: StopReason | None = None
        self._changes = Changes()

    async def attend(self, opening: Awaitable[Turn[Any]]) -> Json:
        """Show the turn to its end, and return the response to its prompt."""
        if (turn := await self._open(opening)) is None:
            return {"stopReason": "cancelled"}
        for why in hosting.missing_tools(turn):
            await self.say(updates.notice(f"{why} This turn begins without its tools."))
        async for event in turn.events(self.updates.seq):
            async with self._screen.lock:
                if isinstance(event, ev.TurnCreated):
                    self.shown += updates.from_user(event.prompt)
                new = list(self.updates.of(event))
                if not isinstance(event, ev.CallProgress):
                    self.shown += new
                await self._screen.send(new)
            self._changes.announce()
        result = await turn.result()
        if result.receipt and not result.receipt.confirmed:
            doubt = "Not everything was seen to end. `pullcord ps` lists what still runs."
            await self.say(updates.notice(f"{doubt}\n\n{updates.fenced(str(result.receipt))}"))
        return _response(result, stopped=self._stop is not None)

    async def _open(self, opening: Awaitable[Turn[Any]]) -> Turn[Any] | None:
        self._opening = asyncio.ensure_future(opening)
        if self._stop is not None:
            self.stop(self._stop)
        await asyncio.wait([self._opening])
        if self._opening.cancelled():
            try:  # It may have been stored by then.
                client = self._client
                self._turn = await client.runtime.turn(self.turn_id, principal=client.principal)
            except NotFound:
                return None
        else:
            self._turn = self._opening.result()
        if self._stop is not None:
            hosting.signal(self._turn, self._stop)
        return self._turn

    def stop(self, reason: StopReason) -> None:
        self._stop = self._stop or reason
        if self._turn is not None:
            hosting.signal(self._turn, reason)
        elif self._opening is not None and not self.updates.seq:
            # A turn that is being resumed is left to open, or it would have no owner to end it.
            self._opening.cancel()

    async def leave(self) -> None:
        """The client has gone. A turn that only waits for its user is kept for the next load."""
        turn = self._turn
        waits = turn is not None and turn.status is Status.WAITING and self._stop is None
        if turn and waits and await waits_for_user(self._client, turn.id):
            await hosting.suspend(turn)
        else:
            self.stop(StopReason.SHUTDOWN)

    async def say(self, update: Json) -> None:
        async with self._screen.lock:
            await self._screen.send([update])

    async def approve(self, approval: Approval) -> bool | str:
        """Ask for permission. A stop, or a decision that is stored elsewhere, cancels this."""
        if self._client.approves_all:
            return True
        runtime, who, diff = self._client.runtime, approval.principal, ""
        with contextlib.suppress(PullcordError):  # The arguments stand in full in any case.
            diff = await runtime.diff(approval.id, principal=who)
        whole = json.dumps(approval.arguments, indent=2, ensure_ascii=False)
        details = updates.fenced(diff, "diff") if diff else updates.fenced(whole, "json")
        id = await self._shown_call(approval.id)
        call = {"toolCallId": id, "content": [updates.content(details)]}
        call |= updates.described(approval.name, approval.arguments)
        try:
            given = await self._ask("session/request_permission", toolCall=call, options=_OPTIONS)
            choice = msgspec.convert(given, params.Permission).outcome
        except (RpcError, msgspec.ValidationError) as error:
            return f"The client gave no decision: {error}"
        if id != approval.id:
            restored = {"status": "in_progress", "content": [], **self.updates.calls[id]}
            await self.say(updates.call_update(id, **restored))
        if choice.outcome == "cancelled":
            # This can overtake the client's `session/cancel`, and a rejection would let it go on.
            self.stop(StopReason.USER)
            await asyncio.Event().wait()
        if choice.option_id == "allow_always":
            await runtime.approve(approval.id, principal=who, remember=True)
        return choice.option_id in ("allow_once", "allow_always") or "The user said no."

    async def answer(self, question: Question) -> object:
        """Ask with a form, or raise `ToolError`. It is cancelled as `approve` is."""
        if not self._client.shows_forms:
            raise ToolError(forms.CANNOT_ASK)
        form, id = forms.form_for(question), await self._shown_call(question.id)
        try:
            given = await self._ask("elicitation/create", toolCallId=id, **form)
            filled = msgspec.convert(given, params.FilledForm)
        except (RpcError, msgspec.ValidationError) as error:
            raise ToolError(f"The client gave no answer: {error}") from None
        if filled.action != "accept":
            raise ToolError(DECLINED)
        return forms.answer_in(filled.content or {}, question)

    async def _shown_call(self, request_id: str) -> str:
        """Wait until the client has the turn's own call that led to a request, and give its id."""
        match = re.match(r"[^.]+\.\d+", request_id)
        assert match is not None
        await self._changes.until(lambda: self._turn and match[0] in self.updates.calls)
        async with self._screen.lock:
            return match[0]

    async def _ask(self, method: str, **fields: Any) -> Any:
        asked = {"sessionId": self._screen.session_id, **fields}
        return await self._client.peer.request(method, asked)


async def waits_for_user(client: Client, turn_id: str) -> bool:
    """Whether the turn, or a sub-agent of it, has an approval or a question open."""
    approvals = await client.runtime.approvals(principal=client.principal)
    questions = await client.runtime.questions(principal=client.principal)
    open_ids = [each.id for each in approvals] + [each.id for each in questions]
    return any(id.startswith(f"{turn_id}.") for id in open_ids)


def _response(result: Result[Any], *, stopped: bool) -> Json:
    facts: Json = {"turnId": result.id, "status": result.status}
    if result.receipt is not None:
        facts["receipt"] = msgspec.to_builtins(result.receipt)
    if stopped or result.status is Status.CANCELLED:
        reason = "cancelled"
    elif result.error and result.error.kind is ErrorKind.REFUSED:
        reason = "refusal"
    elif result.status is not Status.COMPLETED:
        why = result.error or "its time ran out."
        raise RpcError(INTERNAL_ERROR, f"The turn did not finish: {why}", {"pullcord": facts})
    elif result.finish is ev.Finish.LENGTH:
        reason = "max_tokens"
    else:
        reason = "max_turn_requests" if result.out_of_steps else "end_turn"
    return {"stopReason": reason, "_meta": {"pullcord": facts}}
