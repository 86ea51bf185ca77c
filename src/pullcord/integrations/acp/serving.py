"""Answers the protocol's methods, for one client."""

import asyncio
import logging
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakValueDictionary

from msgspec import convert

from pullcord.core import ids
from pullcord.core.errors import NotFound
from pullcord.core.outcomes import StopReason
from pullcord.core.text import describe
from pullcord.integrations.acp import params
from pullcord.integrations.acp.attendant import Client
from pullcord.integrations.acp.rpc import UNKNOWN_METHOD, Json, Peer, RpcError
from pullcord.integrations.acp.session import Equipped, Session
from pullcord.integrations.pipes import INVALID_REQUEST, Pipes, RequestId
from pullcord.runtime.api.agent import with_source
from pullcord.runtime.api.runtime import Runtime
from pullcord.runtime.hosting import hosting
from pullcord.tools.mcp.manager import SessionManager
from pullcord.work.off_loop import off_loop

PROTOCOL_VERSION = 1
MAX_SESSIONS = 1000
_CAPABILITIES = {
    "loadSession": True,
    "promptCapabilities": {"image": True, "audio": False, "embeddedContext": True},
    "mcpCapabilities": {"http": True, "sse": True},
    "sessionCapabilities": {"resume": {}, "close": {}},
}
Equip = Callable[[Path], Equipped]
logger = logging.getLogger("pullcord")


async def serve(
    runtime: Runtime,
    equip: Equip,
    streams: tuple[BinaryIO, BinaryIO],
    over: asyncio.Event,
    *,
    principal: str,
    approves_all: bool,
) -> None:
    """Serve until `over` is set, which it is when the client goes. `equip` may block.

    By then each turn has been told to stop, or is suspended. Closing the runtime waits for them.
    """
    peer = Peer(Pipes(*streams, over))
    client = Client(peer=peer, runtime=runtime, principal=principal, approves_all=approves_all)
    methods = _Methods(client, equip, over)
    try:
        await peer.listen(methods.on_request, methods.on_notification)
    finally:
        leaving = [session.leave() for session in methods.sessions.values()]
        for error in filter(None, await asyncio.gather(*leaving, return_exceptions=True)):
            logger.error("A turn could not be left in good order: %s", describe(error))
        await peer.close()


class _Methods:
    """Owns the client's open sessions, on the runtime's loop."""

    def __init__(self, client: Client, equip: Equip, over: asyncio.Event) -> None:
        self._client, self._equip, self._over = client, equip, over
        self._initialized = False
        self.sessions: dict[str, Session] = {}
        self._closing: set[Session] = set()
        self._prompts: dict[RequestId, str] = {}
        """The session's id, for each open prompt."""
        self._queues = WeakValueDictionary[str, asyncio.Lock]()

    async def on_request(self, id: RequestId, method: str, given: Any) -> Json:
        if method == "initialize":
            return self._initialize(convert(given, params.Initialize))
        if not self._initialized:
            raise RpcError(INVALID_REQUEST, "Send initialize first.")
        match method:
            case "session/new":
                equipped, name = await self._equipped(given), ids.new_id("conv")
                self._keep(Session(self._client, name, equipped))
                return {"sessionId": name}
            case "session/load" | "session/resume":
                async with self._in_order(_name_in(given)):
                    await self._load(given, replay=method == "session/load")
                return {}
            case "session/prompt":
                name = self._prompts[id] = _name_in(given)
                try:
                    async with self._in_order(name):
                        session = self._session(name)
                    return await session.prompt(convert(given, params.Prompt).parts())
                finally:
                    self._prompts.pop(id, None)
            case "session/close":
                self._stop_now(name := _name_in(given))
                async with self._in_order(name):
                    return await self._close(self._session(name))
        raise RpcError(UNKNOWN_METHOD, f"There is no method {method!r:.80}.")

    async def on_notification(self, method: str, given: Any) -> None:
        if method == "session/cancel":
            await self._cancel(_name_in(given))
        elif method == "$/cancel_request":
            id = convert(given, params.CancelRequest).request_id
            if name := self._prompts.get(id):
                await self._cancel(name)

    def _in_order(self, name: str) -> asyncio.Lock:
        """A load or a close holds this, and the session's later messages wait their turn at it."""
        return self._queues.setdefault(name, asyncio.Lock())

    async def _cancel(self, name: str) -> None:
        """Stop what runs now, and then what the messages ahead of this one set going."""
        self._stop_now(name)
        async with self._in_order(name):
            self._session(name).stop(StopReason.USER)

    def _stop_now(self, name: str) -> None:
        if session := self.sessions.get(name):
            session.stop(StopReason.USER)

    def _initialize(self, asked: params.Initialize) -> Json:
        self._initialized, self._client.shows_forms = True, asked.shows_forms
        return {
            "protocolVersion": PROTOCOL_VERSION,
            "agentCapabilities": _CAPABILITIES,
            "agentInfo": {"name": "pullcord", "title": "Pullcord", "version": version("pullcord")},
            "authMethods": [],
        }

    async def _equipped(self, given: Any) -> Equipped:
        asked = convert(given, params.NewSession)
        servers = asked.servers()
        equipped = await off_loop(self._equip, asked.folder())
        agent = equipped.agent
        for server in servers:
            agent = with_source(agent, server)
        return Equipped(agent, equipped.metadata, frozenset(each.endpoint for each in servers))

    async def _load(self, given: Any, *, replay: bool) -> None:
        name = ids.check_name("A session's id", _name_in(given))
        equipped = await self._equipped(given)
        known = self.sessions.get(name)
        session = known or self._keep(Session(self._client, name, equipped))
        before, session.equipped = session.equipped, equipped
        session.servers |= equipped.servers
        try:
            await session.load(replay=replay, must_exist=known is None)
        except Exception:
            session.equipped = before
            if known is None:
                self.sessions.pop(name, None)
                await self._end_servers(session)
            raise

    async def _close(self, session: Session) -> Json:
        del self.sessions[session.id]
        self._closing.add(session)
        try:
            return await session.close()
        finally:
            self._closing.remove(session)
            await self._end_servers(session)

    async def _end_servers(self, gone: Session) -> None:
        """End the MCP servers that no other session has."""
        if not self._over.is_set():  # Closing the runtime ends them all at once.
            others = (each.servers for each in (*self.sessions.values(), *self._closing))
            manager = hosting.executor_of(self._client.runtime).resource(SessionManager)
            await manager.disconnect(gone.servers.difference(*others))

    def _keep(self, session: Session) -> Session:
        if len(self.sessions) >= MAX_SESSIONS:
            raise RpcError(INVALID_REQUEST, f"{MAX_SESSIONS} sessions are open; close one first.")
        self.sessions[session.id] = session
        return session

    def _session(self, name: str) -> Session:
        if name not in self.sessions:
            raise NotFound(f"The session {name!r:.200} is not open; create or load it first.")
        return self.sessions[name]


def _name_in(given: Any) -> str:
    return convert(given, params.InSession).session_id
