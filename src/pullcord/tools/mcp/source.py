"""An MCP server as one turn sees it."""

import logging

from pullcord.core.errors import PullcordError, UsageError
from pullcord.tools.base import Tool, ToolSource
from pullcord.tools.mcp.listing import Listing
from pullcord.tools.mcp.manager import SessionManager
from pullcord.tools.mcp.offer import Offer
from pullcord.work.jobs.executor import Executor

logger = logging.getLogger("pullcord")


class TurnSource(ToolSource):
    """Holds which session a turn uses, and every tool that the turn has had from it.

    It is used on the turn's loop. The session belongs to the executor's `SessionManager`, so a
    stop does not affect it. With a `wait_s` of None, the server is required.
    """

    def __init__(self, offer: Offer, principal: str, wait_s: float | None) -> None:
        self.name, self.fingerprint = offer.endpoint.name, offer.fingerprint
        self.grace_s = offer.grace_s
        self._offer, self._principal, self._wait_s = offer, principal, wait_s
        self._endpoint = offer.endpoint
        self._latest: list[Tool] = []
        self._had: dict[str, Tool] = {}

    async def open(self, executor: Executor) -> None:
        manager = executor.resource(SessionManager)
        try:
            self._endpoint = await manager.endpoint_for(self._endpoint, self._principal)
            self._offer.check(listing := await manager.open(self._endpoint, executor, self._wait_s))
        except PullcordError as error:
            if self._wait_s is None or isinstance(error, UsageError):
                raise
            logger.warning("%s A turn of %r begins without its tools.", error, self._principal)
            self.why_missing = str(error)
        else:
            self._take(listing)  # A disconnect may drop it before `tools` is called.

    def tools(self, executor: Executor) -> list[Tool]:
        if (listing := executor.resource(SessionManager).listing(self._endpoint)) is not None:
            self._take(listing)
        return self._latest

    def withdrawn(self, name: str) -> Tool | None:
        return self._had.get(name)

    def _take(self, listing: Listing) -> None:
        if (tools := self._offer.tools(listing)) is not self._latest:
            self._latest = tools
            self._had |= {tool.name: tool for tool in tools}
