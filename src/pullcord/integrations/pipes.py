"""The pair of pipes on which JSON-RPC is served, one message to a line."""

import asyncio
import contextlib
import json
import queue
import re
import threading
from collections.abc import AsyncIterator
from typing import Any, BinaryIO, NamedTuple

from pullcord.core.json_size import MAX_JSON_VALUES, JsonSize
from pullcord.work.waiting import call_on, resolve

MAX_LINE_BYTES = 16 << 20
MAX_UNWRITTEN = 1024
SHORT_LINE_CHARS = 4096
INVALID_REQUEST = -32600
RequestId = int | str | None
_VERSION, _ID = (
    rb'\s*"jsonrpc"\s*:\s*"2\.0"\s*,',
    rb'\s*"id"\s*:\s*(0|[1-9]\d{0,17}|"[\w.:-]{0,200}")',
)
_ID_FIRST = re.compile(rb'\s*\{(?:%s)?%s\s*,\s*"method"' % (_VERSION, _ID))
_METHOD_FIRST = re.compile(rb'\s*\{(?:%s)?\s*"method"' % _VERSION)
_ID_LAST = re.compile(rb",%s\s*\}\s*$" % _ID)
_ENDS_BYTES = 512


class _Refusal(NamedTuple):
    id: RequestId
    limit: str


class Pipes:
    """Reads and writes a protocol's lines.

    It owns two daemon threads, because any others would keep the process alive while a read or
    write blocks. Its methods run on the event loop. Setting `over` ends every wait on it.
    """

    def __init__(
        self,
        incoming: BinaryIO,
        outgoing: BinaryIO,
        over: asyncio.Event,
        max_values: int = MAX_JSON_VALUES,
    ) -> None:
        self._incoming, self._outgoing, self._over = incoming, outgoing, over
        self._max_values = max_values
        self._loop = asyncio.get_running_loop()
        self._lines: asyncio.Queue[bytes | _Refusal | None] = asyncio.Queue()
        self._room = threading.Semaphore(1)
        self._writes = queue.SimpleQueue[tuple[bytes, asyncio.Future[None]]]()
        self._closing = asyncio.create_task(over.wait())
        self._closing.add_done_callback(lambda _: self._lines.put_nowait(None))
        for target in (self._read, self._write):
            threading.Thread(target=target, name="pullcord-stdio", daemon=True).start()

    async def lines(self) -> AsyncIterator[bytes]:
        """Each line that is not blank. One that is too large is answered here, with an error."""
        while (line := await self._lines.get()) is not None:
            if isinstance(line, _Refusal):
                error = {"code": INVALID_REQUEST, "message": f"A message can {line.limit}."}
                reply = {"jsonrpc": "2.0", "id": line.id, "error": error}
                await self.write_soon(json.dumps(reply) + "\n")
            else:
                yield line
            self._room.release()

    async def write(self, text: str) -> None:
        written: asyncio.Future[None] = self._loop.create_future()
        self._writes.put((text.encode(errors="replace"), written))
        either: list[asyncio.Future[Any]] = [written, self._closing]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)

    async def write_soon(self, text: str) -> None:
        """Like `write`, but wait only for a long line, or if `MAX_UNWRITTEN` are queued already.

        It is for the reader of `lines`, which must see the cancels of a client that is not reading.
        """
        if len(text) <= SHORT_LINE_CHARS and self._writes.qsize() < MAX_UNWRITTEN:
            self._writes.put((text.encode(errors="replace"), self._loop.create_future()))
        else:
            await self.write(text)

    def _read(self) -> None:
        with contextlib.suppress(OSError):
            while line := self._incoming.readline(MAX_LINE_BYTES):
                if item := self._refusal_of(line) or (line.strip() and line):
                    self._room.acquire()
                    call_on(self._loop, self._lines.put_nowait, item)
        call_on(self._loop, self._over.set)

    def _refusal_of(self, line: bytes) -> _Refusal | None:
        """If the line is too large, read the rest of it and say why it is refused."""
        if _is_cut(rest := line):
            while _is_cut(rest):
                tail = rest[-_ENDS_BYTES:]
                rest = self._incoming.readline(MAX_LINE_BYTES)
            id = id_in(line[:_ENDS_BYTES] + tail + rest[-_ENDS_BYTES:])
            return _Refusal(id, f"be at most {MAX_LINE_BYTES >> 20} MiB")
        if JsonSize(self._max_values).exceeded_by(line):
            return _Refusal(id_in(line), f"hold at most {self._max_values} JSON values")
        return None

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                data, written = self._writes.get()
                self._outgoing.write(data)
                self._outgoing.flush()
                call_on(self._loop, resolve, written)
        call_on(self._loop, self._over.set)


def id_in(line: bytes) -> RequestId:
    """The id of a request that cannot be read whole, so that its sender is not left waiting."""
    head, tail = line[:_ENDS_BYTES], line[-_ENDS_BYTES:]
    match = _ID_LAST.search(tail) if _METHOD_FIRST.match(head) else _ID_FIRST.match(head)
    return json.loads(match[1]) if match else None


def _is_cut(line: bytes) -> bool:
    return len(line) == MAX_LINE_BYTES and not line.endswith(b"\n")
