"""Takes a response's body as the socket delivers it, without waking a task for each piece.

Waking the turn's task takes another pass of the loop, and a tenth of all that a chunk costs.
"""

import asyncio
import contextvars
from collections.abc import Callable
from typing import cast

from aiohttp import StreamReader

from pullcord.work.waiting import resolve

Take = Callable[[bytes], bool]
"""Is given a piece of a body, and says whether it wants more."""


class Tap(asyncio.Protocol):
    """Stands in front of aiohttp's protocol, which still parses everything and holds the body.

    It owns nothing but that place, on the event loop, and a cancel of `read` gives it up.
    """

    def __init__(self, socket: asyncio.Transport, body: StreamReader, take: Take) -> None:
        self._socket, self._body, self._take = socket, body, take
        self._protocol = cast(asyncio.Protocol, socket.get_protocol())
        self._context = contextvars.copy_context()  # The socket's is that of its first request.
        self._left: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._wants_more, self._attached = True, False
        self._error: Exception | None = None

    async def read(self) -> bool:
        """Return when the body or the connection ends, with whether `take` still wants more."""
        self._socket.set_protocol(self)
        self._attached = True
        try:
            self._drain()
            await self._left
        finally:
            self._leave()
        if self._error is not None:
            raise self._error
        return self._wants_more

    def data_received(self, data: bytes) -> None:
        self._protocol.data_received(data)
        if self._attached:
            self._context.run(self._drain)

    def eof_received(self) -> bool | None:
        self._leave()
        return self._protocol.eof_received()

    def connection_lost(self, error: Exception | None) -> None:
        self._leave()
        self._protocol.connection_lost(error)

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()

    def _drain(self) -> None:
        try:
            while self._wants_more and (data := self._body.read_nowait()):
                self._wants_more = self._take(data)
        except Exception as error:
            self._error = error
        # At the body's end the connection is back in the pool, so this cannot wait for the task.
        if self._error is not None or not self._wants_more or self._body.is_eof():
            self._leave()

    def _leave(self) -> None:
        if self._attached and not self._socket.is_closing():
            self._socket.set_protocol(self._protocol)
        self._attached = False
        resolve(self._left)
