"""A page's chat, which is a conversation of its caller's.

A page sends its whole history with each request, and anyone can write that. So only its newest
message is taken from it, and its answers to requests that the journal has open.
"""

import asyncio
import contextlib
import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, Self

from msgspec.structs import replace

from pullcord.core import events as ev
from pullcord.core import ids
from pullcord.core.errors import Conflict, NotFound
from pullcord.core.messages import UserMessage
from pullcord.core.outcomes import StopReason
from pullcord.core.reports import Receipt
from pullcord.journal import Store
from pullcord.journal.tables.served import Served
from pullcord.runtime.control import branching, control
from pullcord.runtime.control.turn import Turn
from pullcord.runtime.hosting import client_tools
from pullcord.runtime.hosting.service import ShuttingDown
from pullcord.runtime.setup.definition import definition_of
from pullcord.server.http.errors import ApiError
from pullcord.server.http.request_context import RequestContext
from pullcord.server.protocols.pages import copied
from pullcord.server.protocols.pages.early_stops import ChatStops
from pullcord.server.protocols.pages.exchanges import Exchange, Exchanges
from pullcord.server.protocols.pages.feed import Feed
from pullcord.server.protocols.pages.following import closing_updates, with_sub_agents
from pullcord.server.protocols.pages.updates import Passage, Update
from pullcord.turn.machine import RUNTIME

Settlement = ev.ApprovalDecided | ev.QuestionAnswered


class Reading(NamedTuple):
    """An exchange as the journal has it so far, with the feed that can go on from there."""

    exchange: Exchange
    prompt: UserMessage
    updates: list[Update]
    feed: Feed

    @property
    def passage(self) -> Passage:
        return Passage(self.exchange.row.id, self.exchange.message_id, self.prompt, self.updates)


class Requests(NamedTuple):
    """The ids of all that a turn and its sub-agents have asked. True means not yet settled."""

    approvals: dict[str, bool]
    questions: dict[str, bool]
    expired: set[str]


class Chat:
    """One request's view of a chat, on the server's loop. It owns no turn: see `Attendance`."""

    def __init__(self, context: RequestContext, agent: str, id: str) -> None:
        self.context, self.principal = context, context.caller.principal
        self.agent = context.agent(agent, "name")
        self.id = ids.check_name("A chat's id", id)
        self.journal = context.service.journal
        self.latest: Exchange | None = None
        self._exchanges = Exchanges(self.principal, self.id, 0)
        self._read_at = 0.0
        """When that was read, by the journal's clock."""

    @classmethod
    async def open(cls, context: RequestContext, agent: str, id: str) -> Self:
        chat = cls(context, agent, id)
        await chat._load()
        # The page did not choose such a name, so it cannot be that of a new chat.
        if not chat._exchanges.last_key and ids.is_generated(chat.id):
            raise NotFound(f"There is no chat {chat.id!r}.")
        return chat

    async def _load(self, last_key: int | None = None) -> None:
        def read(store: Store) -> tuple[float, Exchanges, Exchange | None]:
            now, key = store.now(), last_key or store.last_key(self.principal, self.id) or 0
            found = Exchanges(self.principal, self.id, key)
            return now, found, found.latest(store)

        self._read_at, self._exchanges, self.latest = await self.journal.read(read)

    async def exchanges(self, before: Exchange | None = None) -> list[Exchange]:
        """All of them, or those before one."""
        key = before.row.key if before else None
        return await self.journal.read(lambda store: self._exchanges.between(store, before=key))

    async def find(self, message_id: str) -> Exchange | None:
        if self.latest is None or self.latest.has(message_id):
            return self.latest
        return await self.journal.read(lambda store: self._exchanges.find(store, message_id))

    async def require(self, message_id: str | None) -> Exchange:
        """The exchange that has this message, or with None the latest. Raises `NotFound`."""
        if self.latest is None:
            raise NotFound(f"There is no chat {self.id!r}.")
        found = self.latest if message_id is None else await self.find(message_id)
        if found is None:
            raise NotFound(f"The chat {self.id!r} has no message {message_id!r:.200}.")
        return found

    async def check_has(self, call_ids: Iterable[str]) -> None:
        """Raise `NotFound` if a call that the page answers is of a turn that the chat lacks."""
        for turn_id in filter(ids.is_generated, {ids.root_of(id) for id in call_ids}):
            await self.require(turn_id)

    async def first_unseen(self, message_ids: Iterable[str]) -> Exchange | None:
        """The exchange after the last that a page has, if it has any and lacks that one."""
        known = list(message_ids)
        return await self.journal.read(lambda store: self._exchanges.first_unseen(store, known))

    async def copied_history(self) -> list[Passage]:
        def read(store: Store) -> list[Passage]:
            return copied.passages_of(branching.copied_history(store, self.principal, self.id))

        return await self.journal.read(read)

    async def check_copy_is_kept(self, message_ids: Sequence[str]) -> None:
        """Raise `Conflict` if the last of a page's messages would take a copied one's place."""
        *_, previous, last = "", *message_ids
        if copied.is_copied(previous) and not copied.is_copied(last):
            ending = (await self.copied_history())[-1:]
            if all(f"{previous}.".startswith(f"{passage.id}.") for passage in ending):
                return
        if copied.is_copied(previous) or copied.is_copied(last):
            raise Conflict("The copied history of a chat cannot change; fork at an earlier turn.")

    async def prompt_of(self, exchange: Exchange) -> UserMessage:
        return (await self.journal.read(lambda s: branching.created(s, exchange.row))).prompt

    async def turn_of(self, exchange: Exchange) -> Turn[Any]:
        return await self.context.runtime.turn(exchange.row.id, principal=self.principal)

    async def feed_through(self, exchange: Exchange, call_ids: Iterable[str]) -> Feed:
        """A feed that has taken the turn up to the last reply that led to one of these calls."""
        # The id of a question, or of a sub-agent's call, begins with that of the turn's own call.
        numbered = (re.match(r"[^.]+\.\d+", id) for id in call_ids)
        own = {match[0] for match in numbered if match}
        events = await self.journal.read(lambda store: self._events(store, exchange))
        scout, last = Feed(events[0]), 1
        for event in events[1:]:
            scout.take_stored([event])
            if isinstance(event, ev.ModelReplied) and own & {c.id for c in scout.state.calls}:
                last = event.seq
        feed = Feed(events[0])
        feed.take_stored(events[1:last])
        return feed

    async def read(self, exchanges: Collection[Exchange]) -> list[Reading]:
        """What is stored of each, with how it has ended or what it waits for."""

        def read(store: Store, exchange: Exchange) -> Reading:
            events = self._events(store, exchange)
            feed = Feed(events[0])
            updates = feed.take_stored(events[1:])
            updates += closing_updates(store, exchange.row, feed)
            return Reading(exchange, feed.state.created.prompt, updates, feed)

        return await self.journal.read(lambda store: [read(store, each) for each in exchanges])

    async def send(
        self,
        prompt: UserMessage,
        served: Served,
        run_id: str | None,
        replacing: Exchange | None,
        on_started: Callable[[Turn[Any]], None],
    ) -> Exchange:
        """Start a turn, which supersedes any that runs. `replacing` and all after it are rewound.

        A cancel does not undo it: `on_started` is called even then.
        """
        message_id = ids.check_name("A message's id", served.message_id or "")
        served, definition = replace(served, background=True), definition_of(self.agent)
        # What can be seen to fail must do so before the rewind.
        definition.check(prompt)
        client_tools.check(served.client_tools, definition)
        if self.context.service.draining:
            raise ShuttingDown
        id = self._next_turn_id(message_id)
        stops = ChatStops(self.principal, self.id, message_id, run_id)
        new = dataclasses.replace(
            self.context.new_turn(self.agent, prompt, id=id, conversation=self.id),
            if_busy="supersede",
            early_stop=functools.partial(stops.take, asked_at=self._read_at),
        )

        async def start() -> None:
            try:
                if replacing is not None:
                    await self._rewind(replacing)
                on_started(await self.context.start(self.agent, new, served))
            except Conflict:  # A copy of this request may have come first.
                await self._load()
                if await self.find(id) is None:
                    raise

        await self.context.service.finish(start())
        await self._load()
        return await self.require(id)

    async def requests(self, exchange: Exchange) -> Requests:
        events = await self.journal.read(lambda store: with_sub_agents(store, exchange.row))
        found = Requests({}, {}, set())
        for event in events:
            if isinstance(event, ev.ApprovalRequested):
                found.approvals[event.call_id] = True
            elif isinstance(event, ev.QuestionAsked):
                found.questions[event.question_id] = True
            elif isinstance(event, ev.ApprovalDecided):
                found.approvals[event.call_id] = False
                found.expired.update([event.call_id] if event.decider == RUNTIME else [])
            elif isinstance(event, ev.QuestionAnswered):
                found.questions[event.question_id] = False
                found.expired.update([event.question_id] if event.expired else [])
        return found

    async def settle(self, settlements: Iterable[Settlement]) -> None:
        """Store decisions and answers. For one that comes too late, the stream has what stands."""
        service = self.context.service
        for settlement in settlements:
            with contextlib.suppress(Conflict):
                if isinstance(settlement, ev.ApprovalDecided):
                    await service.decide(settlement, self.principal)
                else:
                    await service.answer(settlement, self.principal)

    async def cancel(self, message_id: str | None, run_id: str | None) -> Receipt:
        """Stop the turn that has this message, or with None the latest, even if it is to come."""
        named = await self._named(message_id)
        if named is not None and message_id not in (None, named.message_id):
            return await self._stop(named)  # The page has a part of its reply, so it awaits none.
        # If the turn was over, the likely reason for the stop is an edit that it has overtaken.
        for_next_turn = named is None or (run_id is None and named.row.status.ended)
        early = self._stop_early(message_id, run_id, for_next_turn=for_next_turn)
        if named is None:
            receipt = await early
        else:
            old, new = await asyncio.gather(self._stop(named), early)
            receipt = new or old
        if receipt is None:
            message = "The chat has no such message. If it is on its way, it will not be run."
            raise ApiError(404, "not_found", message)
        return receipt

    async def _named(self, message_id: str | None) -> Exchange | None:
        return self.latest if message_id is None else await self.find(message_id)

    async def _stop(self, exchange: Exchange) -> Receipt:
        return await self.context.runtime.cancel(exchange.row.id, principal=self.principal)

    async def _stop_early(
        self, message_id: str | None, run_id: str | None, *, for_next_turn: bool
    ) -> Receipt | None:
        """Keep a stop for the turns to come. If one has been stored meanwhile, stop that too."""
        who, seen = self.principal, self._exchanges.last_key
        stop = control.stop_request("page", who, StopReason.USER, after_step=False, grace=True)

        def keep(store: Store) -> int | None:
            key = store.last_key(who, self.id) or 0
            if message_id is not None and message_id.isprintable():
                key = max(store.served.with_message(who, self.id, message_id), default=0)
            stops = ChatStops(who, self.id, message_id, run_id)
            stops.keep(store, stop, for_next_turn=for_next_turn and key <= seen)
            return key if key > seen else None

        if (key := await self.journal.write(keep)) is None:
            return None
        await self._load(key)
        return await self._stop(await self.require(message_id))

    def _events(self, store: Store, exchange: Exchange) -> list[ev.Event]:
        if not (events := store.events(exchange.row.key)):
            raise NotFound(f"The chat {self.id!r} has been deleted.")
        return events

    async def _rewind(self, exchange: Exchange) -> None:
        runtime, who = self.context.runtime, self.principal
        running = [each.row.id for each in await self.journal.read(self._exchanges.running)]
        stops = [runtime.cancel(id, principal=who, reason=StopReason.SUPERSEDED) for id in running]
        await asyncio.gather(*stops)
        await runtime.rewind(self.id, before=exchange.row.id, principal=who)

    def _next_turn_id(self, message_id: str) -> str:
        """Two copies of a request arrive at the same id."""
        named = ascii((self.principal, self.id, message_id, self._exchanges.last_key))
        return f"turn_{hashlib.sha256(named.encode()).hexdigest()[:24]}"
