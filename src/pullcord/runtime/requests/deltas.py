"""Writes a request's body as a change to the previous one, and applies such changes.

A request repeats the one before it, and what it adds is mostly text that the journal's events hold
already. So a delta copies from the previous body, names such texts by their checksums, and spells
out only the rest. It works on bytes, so what it gives back does not depend on any dialect's code.

This is a stored format: a `_Delta` in MessagePack, deflated with the previous one as dictionary.
"""

import itertools
import zlib
from collections.abc import Iterable, Iterator

import msgspec
from msgspec import Struct

from pullcord.core import events as ev
from pullcord.core import media
from pullcord.core.events import Event
from pullcord.core.messages import Document

_QUOTED_EVENTS = (
    ev.TurnCreated,
    ev.ModelReplied,
    ev.ModelInterrupted,
    ev.CallEnded,
    ev.InputQueued,
    ev.NoteAdded,
    ev.Compacted,
)
QUOTED_TAGS = tuple(kind.tag for kind in _QUOTED_EVENTS)
_SHORTEST_QUOTE = 8
_SHORTEST_QUOTING = 256
"""Most of a shorter change is the dialect's own wording, which leaves little for quotes to save."""
_MAX_QUOTES = 256
_SHORTEST_COPY = 32
_MAX_MISSES = 256
"""With `_MAX_QUOTES`, this bounds how often one body is searched from end to end."""
_MAX_TEXTS = 4096
_MAX_SEARCHED_BYTES = 2**28
_MAX_DEFLATED_BYTES = 2**21
"""These three give up some saving on a huge change, since it is written on the event loop."""
_OBJECT = b'{"'
_RAW_DEFLATE = -15

_Piece = bytes | int | tuple[int, int]
"""Those very bytes, the checksum of a text, or the start and length of a run of the last body."""


class Head(Struct, frozen=True, array_like=True):
    """What is kept of a request besides its body."""

    model: str
    url: str
    purpose: str


class _Delta(Struct, frozen=True, array_like=True):
    head: Head
    old_size: int
    dropped: int
    """The last body, less this many bytes, comes first."""
    pieces: list[_Piece]
    ending: int
    """This many of the last body's final bytes come last."""


class Chain:
    """The latest request of a conversation, which the next is a change to.

    It owns that body, for one thread at a time. It never waits, so a stop does not affect it.
    `events` are those stored since the previous request; a reader may pass more than the writer.
    """

    def __init__(self, body: bytes = b"", dictionary: bytes = b"") -> None:
        self._body: bytes | bytearray = body
        self._dictionary = dictionary

    @property
    def dictionary(self) -> bytes:
        """With `body`, this is all that another chain needs to go on from here."""
        return self._dictionary

    @property
    def body(self) -> bytes:
        return bytes(self._body)

    def write(self, head: Head, new: bytes, events: Iterable[Event], repeated: int = 0) -> bytes:
        """Move on to `new`, and return the delta that leads to it.

        Its first `repeated` bytes are known to be the last body's, so a long history is not read.
        """
        old = self.body
        start = repeated + _same_after(old, repeated, new, repeated)
        ending = _same_ending(old, new, min(len(old), len(new)) - start)
        pieces: list[_Piece] = [new[start : len(new) - ending]]
        if len(old) - start - ending >= _SHORTEST_COPY:
            pieces = list(_with_copies(old, new, start, len(new) - ending))
        if len(new) - start - ending >= _SHORTEST_QUOTING:
            pieces = _with_quotes(pieces, events)
        packed = msgspec.msgpack.encode(_Delta(head, len(old), len(old) - start, pieces, ending))
        level = 0 if len(packed) > _MAX_DEFLATED_BYTES else zlib.Z_DEFAULT_COMPRESSION
        deflate = zlib.compressobj(level, wbits=_RAW_DEFLATE, memLevel=4, zdict=self._dictionary)
        self._body, self._dictionary = new, packed
        return deflate.compress(packed) + deflate.flush()

    def read(self, stored: bytes, events: Iterable[Event]) -> Head:
        """Move on by a stored delta. Raises `ValueError` if it does not follow from this body."""
        try:
            packed = zlib.decompressobj(_RAW_DEFLATE, self._dictionary).decompress(stored)
        except zlib.error as error:
            raise ValueError(error) from None
        delta, quotes = msgspec.msgpack.decode(packed, type=_Delta), _quotes(events)
        body = self._body if isinstance(self._body, bytearray) else bytearray(self._body)
        if delta.old_size != len(body):
            raise ValueError("the request before it is missing")
        added = bytearray()
        for piece in (*delta.pieces, (len(body) - delta.ending, delta.ending)):
            if isinstance(piece, tuple):
                added += body[piece[0] : sum(piece)]
            elif isinstance(piece, bytes):
                added += piece
            elif piece in quotes:
                added += quotes[piece]
            else:
                raise ValueError("an event that it quotes is missing")
        body[len(body) - delta.dropped :] = added  # In place, so a long chain is read in one pass.
        self._body, self._dictionary = body, packed
        return delta.head


def _quotes(events: Iterable[Event], limit: int | None = None) -> dict[int, bytes]:
    """Each text of the events, up to `limit`, as a body may spell it, by its checksum."""
    spellings = []
    quoted = [event for event in events if isinstance(event, _QUOTED_EVENTS)]
    documents = (part.text for part in media.in_events(quoted) if isinstance(part, Document))
    texts = _texts([msgspec.to_builtins(quoted, builtin_types=(bytes,)), *documents])
    for text in itertools.islice(texts, limit):
        spellings.append(msgspec.json.encode(text)[1:-1])
        if text.startswith("{"):  # Most dialects embed a call's arguments as they are.
            spellings.append(text.encode())
    return {zlib.crc32(each): each for each in spellings}


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        if len(value) >= _SHORTEST_QUOTE:
            yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _with_quotes(pieces: list[_Piece], events: Iterable[Event]) -> list[_Piece]:
    spelled = b"".join(piece for piece in pieces if isinstance(piece, bytes))
    quotes = sorted(_quotes(events, _MAX_TEXTS).items(), key=lambda quote: -len(quote[1]))
    for checksum, text in quotes[: min(_MAX_QUOTES, _MAX_SEARCHED_BYTES // (len(spelled) + 1) + 1)]:
        if text in spelled:
            pieces = list(_with_quote(pieces, checksum, text))
    return pieces


def _with_quote(pieces: list[_Piece], checksum: int, text: bytes) -> Iterator[_Piece]:
    for piece in pieces:
        if not isinstance(piece, bytes) or text not in piece:
            yield piece
            continue
        first, *others = piece.split(text)
        yield first
        for other in others:
            yield from (checksum, other)


def _with_copies(old: bytes, new: bytes, at: int, end: int) -> Iterator[_Piece]:
    """Cover `new[at:end]` with runs of `old`, each from the start of one object to another."""
    spelled_from, cursor, misses = at, 0, 0
    while at < end and misses < _MAX_MISSES:
        following = new.find(_OBJECT, at + 1, end)
        following = end if following < 0 else following
        if following - at >= _SHORTEST_COPY:
            wanted = new[at : following - 1]  # Less a comma, which the last of a list lacks.
            if (found := old.find(wanted, cursor)) >= 0 or (found := old.find(wanted)) >= 0:
                same_to = min(at + _same_after(old, found, new, at), end)
                following = max(following - 1, new.rfind(_OBJECT, at, same_to))
                yield from (new[spelled_from:at], (found, following - at))
                spelled_from, cursor = following, found + following - at
            else:
                misses += 1
        at = following
    yield new[spelled_from:end]


def _same_after(old: bytes, old_at: int, new: bytes, new_at: int) -> int:
    """How many bytes are the same from those places on. Halving leaves the comparing to C."""
    view, low, high = memoryview(old)[old_at:], 0, min(len(old) - old_at, len(new) - new_at)
    if not high or view[0] != new[new_at]:  # The two usual answers: none, and all.
        return 0
    if new.startswith(view[:high], new_at):
        return high
    while low < high:
        middle = (low + high + 1) // 2
        if new.startswith(view[low:middle], new_at + low):
            low = middle
        else:
            high = middle - 1
    return low


def _same_ending(old: bytes, new: bytes, limit: int) -> int:
    return _same_after(old[: -limit - 1 : -1], 0, new[: -limit - 1 : -1], 0)
