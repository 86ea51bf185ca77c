"""A session, which is a conversation in the journal."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from typing import Any

from pullcord.core import events as ev
from pullcord.core import ids
from pullcord.core.errors import Busy, NotFound, PullcordError, UsageError
from pullcord.core.messages import Attachment
from pullcord.core.outcomes import StopReason
from pullcord.integrations.acp import updates
from pullcord.integrations.acp.attendant import Attendant, Client, Screen, waits_for_user
from pullcord.integrations.acp.rpc import Json
from pullcord.journal import Store, TurnRow
from pullcord.runtime.api.agent import Agent
from pullcord.runtime.control import branching
from pullcord.runtime.control.turn import Turn
from pullcord.runtime.hosting import hosting
from pullcord.tools.mcp.endpoint import Endpoint

FOLDER = "folder"
_HANDOVER_S, _HANDOVER_CHECK_S = 2.0, 0.05
"""An editor may start this process while the one before it is still putting its turn away."""


@dataclass(frozen=True)
class Equipped:
    """The agent for one folder, and the metadata of its turns, which has that folder."""

    agent: Agent[Any]
    metadata: dict[str, Any]
    servers: frozenset[Endpoint] = frozenset()
    """The agent's MCP servers that the client named."""


class Session:
    """Runs a session's turns one at a time, on the runtime's loop. It owns their attendant."""

    def __init__(self, client: Client, id: str, equipped: Equipped) -> None:
        self._client, self.id, self.equipped = client, id, equipped
        self.servers = set(equipped.servers)
        """The client's MCP servers from every load, since a turn keeps those that it began with."""
        self._screen = Screen(client.peer, id)
        self._attendant: Attendant | None = None
        self._attending: asyncio.Task[Json] | None = None
        self._prompted = False
        """Whether a `session/prompt` waits for the attendant's turn."""

    async def prompt(self, parts: Sequence[str | Attachment]) -> Json:
        """Run a turn. It supersedes one that a load took up, for which the client has no Stop."""
        if self._attendant is not None and self._prompted:
            raise Busy("The session has a prompt running; wait for it, or send session/cancel.")
        earlier = self._attending
        self.stop(StopReason.SUPERSEDED)
        client, equipped = self._client, self.equipped
        attendant = Attendant(client, self._screen, ids.new_id("turn"))

        async def start() -> Turn[Any]:
            return await client.runtime.start(
                equipped.agent,
                parts,
                conversation=self.id,
                principal=client.principal,
                turn_id=attendant.turn_id,
                metadata=equipped.metadata,
                approve=attendant.approve,
                answer=attendant.answer,
            )

        async def attend() -> Json:
            if earlier is not None:
                await asyncio.wait([earlier])
            return await attendant.attend(start())

        return await self._begin(attendant, attend(), prompted=True)

    async def load(self, *, replay: bool, must_exist: bool) -> None:
        """Settle a turn that an earlier process left, and with `replay` send the whole history."""
        journal = await hosting.journal_of(self._client.runtime)
        async with self._screen.lock:
            rows = await journal.read(lambda store: self._exchanges(store, every=replay))
            who = self._client.principal
            copied = await journal.read(lambda store: branching.copied_history(store, who, self.id))
            if must_exist and not (rows or copied):
                raise NotFound(f"There is no session {self.id!r:.200}.")
            if replay:
                await self._screen.send(updates.Updates().of_copied(copied))
            current = self._attendant
            left = None
            if rows and current is None and not rows[-1].status.ended:
                left = await self._settle(rows[-1])
            for row in rows:
                if current is not None and row.id == current.turn_id:
                    continue
                events = await journal.read(lambda store, row=row: store.events(row.key))  # type: ignore[misc]
                if left is not None and row.id == left.turn_id:
                    left.shown += left.updates.of_stored(events)
                    current = left
                elif replay:
                    await self._screen.send(_history(events))
            if current is not None and replay:
                await self._screen.send(current.shown)
            if left is not None and self._attendant is None:
                self._begin(left, self._take_up(left), prompted=False)

    def stop(self, reason: StopReason) -> None:
        if self._attendant is not None:
            self._attendant.stop(reason)

    async def close(self) -> Json:
        """Stop the turn, and what earlier turns left running, unless another process runs it.

        The result lists each of the session's turns that has work which was not seen to end.
        """
        self.stop(StopReason.USER)
        if self._attending is not None:
            await asyncio.wait([self._attending])
        runtime, who = self._client.runtime, self._client.principal
        rows = await (await hosting.journal_of(runtime)).read(self._turns)

        async def confirm(row: TurnRow) -> bool:
            ours = row.ownerless or hosting.runs_here(runtime, who, row.id)
            if row.summary.active and not ours and await still_active(row):
                return False
            return (await runtime.cancel(row.id, principal=who)).confirmed

        async def still_active(row: TurnRow) -> bool:
            """Work of this process may have ended since `row` was read."""
            journal = await hosting.journal_of(runtime)
            latest = await journal.read(lambda store: store.turn_again(row))
            return latest is not None and latest.summary.active

        active = [row for row in rows if row.summary.active]
        seen = await asyncio.gather(*map(confirm, active))
        unconfirmed = [row.id for row, ended in zip(active, seen, strict=True) if not ended]
        # For a turn that is over, a cancel only reads its receipt.
        unconfirmed += [row.id for row in rows if not (row.summary.active or await confirm(row))]
        return {"_meta": {"pullcord": {"unconfirmed": unconfirmed}}}

    async def leave(self) -> None:
        """The client has gone. See `Attendant.leave`."""
        if self._attendant is not None and self._attending is not None:
            attending = self._attending
            try:
                await self._attendant.leave()
            finally:
                attending.cancel()

    def _begin(
        self, attendant: Attendant, attending: Awaitable[Json], *, prompted: bool
    ) -> asyncio.Task[Json]:
        async def attend() -> Json:
            try:
                return await attending
            finally:
                if self._attendant is attendant:
                    self._attendant = self._attending = None

        self._attendant, self._prompted = attendant, prompted
        self._attending = asyncio.create_task(attend())
        return self._attending

    def _turns(self, store: Store) -> list[TurnRow]:
        """The session's exchanges, and any other turn of it that is active."""
        who = self._client.principal
        rows = [*store.active_in(who, self.id), *branching.latest_exchanges(store, who, self.id)]
        return list({row.id: row for row in rows}.values())

    def _exchanges(self, store: Store, *, every: bool) -> list[TurnRow]:
        """The session's exchanges, or only its latest."""
        latest = branching.latest_exchanges(store, self._client.principal, self.id)
        rows = list(itertools.islice(latest, None if every else 1))[::-1]
        had = (branching.created(store, rows[-1]).metadata or {}).get(FOLDER) if rows else None
        if had is not None and had != self.equipped.metadata[FOLDER]:
            raise UsageError(f"That session's folder is {had}; load it with that cwd.")
        return rows

    async def _settle(self, row: TurnRow) -> Attendant | None:
        """Return an attendant for a turn that waits for its user. Any other orphan is stopped.

        Opening a session must not set work going that the client shows no Stop for.
        """
        client = self._client
        journal, latest = await hosting.journal_of(client.runtime), None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HANDOVER_S):
                while latest := await journal.read(lambda store: store.turn_again(row)):
                    if latest.status.ended or latest.ownerless:
                        break
                    await asyncio.sleep(_HANDOVER_CHECK_S)
        if latest is None or latest.status.ended or not latest.ownerless:
            return None
        if await waits_for_user(client, row.id):
            return Attendant(client, self._screen, row.id)
        await client.runtime.cancel(row.id, principal=client.principal, reason=StopReason.SHUTDOWN)
        return None

    async def _take_up(self, attendant: Attendant) -> Json:
        """Go on with a waiting turn. No prompt is open, so an error is told in the reply."""
        resuming = self._client.runtime.resume(
            self.equipped.agent,
            attendant.turn_id,
            principal=self._client.principal,
            approve=attendant.approve,
            answer=attendant.answer,
        )
        try:
            return await attendant.attend(resuming)
        except PullcordError as error:
            await attendant.say(updates.notice(str(error)))
            return {}


def _history(events: Sequence[ev.Event]) -> list[Json]:
    shown = list(updates.Updates().of_stored(events))
    ending = next((event for event in events if isinstance(event, ev.TurnEnded)), None)
    if ending is None:
        shown.append(updates.notice("Another process is running this turn; see `pullcord ps`."))
    elif ending.error is not None:
        shown.append(updates.notice(f"The turn did not finish: {ending.error}"))
    elif ending.reason is not None:
        shown.append(updates.notice(f"The turn was told to stop ({ending.reason})."))
    return shown
