"""Encodes each part of a conversation once, and keeps the bytes for the next request."""

import hashlib
from collections.abc import Sequence

from msgspec import Struct

from pullcord.core import media
from pullcord.core.messages import (
    AssistantMessage,
    Attachment,
    Document,
    Image,
    Message,
    ProviderData,
    ProviderToolCall,
    Reasoning,
    ToolCall,
    UserMessage,
)
from pullcord.core.text import storable
from pullcord.models.wire.dialect import Dialect, Entry, Extra, Prompt
from pullcord.models.wire.entries import Entries, Exchange
from pullcord.models.wire.exchanges import exchange_bounds, opens_exchange
from pullcord.models.wire.pairing import unanswered

_CHARS_PER_ATTACHMENT = 4000
_OPENING_BYTES = 4096


class _Encoded(Struct, gc=False):
    """Where an exchange lies. It is the unit that a later message can still change."""

    exchange: Exchange
    start: int
    first_prefix: int
    first_byte: int
    first_attachment: int
    chars: int


class History:
    """One turn's conversation as one model is sent it. It owns the encoded bytes, on the event
    loop, and encodes again only from the first message that has changed.
    """

    def __init__(self, dialect: Dialect, origin: str) -> None:
        self._dialect = dialect
        self._origin = origin
        self._messages: list[Message] = []
        self._exchanges: list[_Encoded] = []
        self._preamble = b""
        self._calls_as_text = False
        self._refused: frozenset[Extra] = frozenset()
        self._entries = self._new_entries()
        self._prefixes: list[str] = []
        """For each entry, a digest of all that is sent up to its end. Only where it binds."""
        self.last: Entry | None = None
        self.encoded = bytearray()
        """The entries, with commas between them."""
        self.untouched = 0
        """How many of those bytes are unchanged since the encoder set this to their count."""
        self.opening = b""
        """The start of the first."""
        self.chars = 0
        """About how much there is for the model to read."""
        self.attachments: list[Attachment] = []
        """Those that the entries have."""

    @property
    def extras(self) -> frozenset[Extra]:
        """Those that the encoded entries have."""
        return frozenset().union(*(each.exchange.extras for each in self._exchanges))

    @property
    def length(self) -> int:
        """How many messages are encoded."""
        return len(self._messages)

    def set_preamble(self, preamble: bytes, *, has_tools: bool, refused: frozenset[Extra]) -> None:
        """`preamble` is all that the model reads before the messages."""
        dialect = self._dialect
        digest = hashlib.sha256(preamble).digest() if dialect.binds_reasoning else b""
        setting = (digest, dialect.calls_need_tools and not has_tools, refused)
        if setting != (self._preamble, self._calls_as_text, self._refused):
            self._preamble, self._calls_as_text, self._refused = setting
            self._clear()

    def stamped(self, reply: AssistantMessage) -> AssistantMessage:
        """Mark the reasoning in a reply to this history with the prefix that it is bound to.

        It is sent back only behind that same prefix. What is left out for that reason is left out
        of later requests too, so the reasoning that comes after a change stays valid.
        """
        if not self._prefixes:
            return reply
        stamp = self._stamp(reply)
        parts = (
            Reasoning(part.text, {**part.opaque, "prefix": stamp})
            if isinstance(part, Reasoning) and part.opaque
            else part
            for part in reply.parts
        )
        return AssistantMessage(tuple(parts), reply.origin)

    def update(self, messages: Sequence[Message]) -> None:
        new = messages if isinstance(messages, list) else list(messages)
        known = self._messages
        start = same = len(known)
        known += new[start:]
        # This compares addresses and touches no message, so it costs next to nothing.
        if known != new:
            pairs = enumerate(zip(known, new, strict=False))
            same = next((i for i, (a, b) in pairs if a != b), len(new))
            self._messages = new.copy()
        elif len(new) == same and self._exchanges:
            return
        while (
            self._exchanges
            and (
                start > same
                or not opens_exchange(new, start)
                # How an unanswered provider-run call is sent depends on the reply after it.
                or unanswered(new[self._exchanges[-1].start : start])
            )
        ):
            start = self._drop_last()
        try:
            for begin, end in exchange_bounds(new, start):
                self._append(new[begin:end], begin, new[end] if end < len(new) else None)
        except BaseException:
            self._clear()
            raise

    def _clear(self) -> None:
        while self._exchanges:
            self._drop_last()
        self._messages, self._entries = [], self._new_entries()

    def _new_entries(self) -> Entries:
        return Entries(
            self._dialect, self._origin, calls_as_text=self._calls_as_text, refused=self._refused
        )

    def _drop_last(self) -> int:
        last = self._exchanges.pop()
        del self.encoded[last.first_byte :], self._prefixes[last.first_prefix :]
        del self.attachments[last.first_attachment :]
        self.untouched = min(self.untouched, last.first_byte)
        self._entries.forget(last.exchange)
        self.chars -= last.chars
        return last.start

    def _append(self, messages: list[Message], start: int, following: Message | None) -> None:
        before = self._exchanges[-1].exchange if self._exchanges else None
        exchange, entries = self._entries.make(messages, before, following, self._in_place)
        chars = sum(map(_chars, entries))
        self._exchanges.append(
            _Encoded(
                exchange,
                start,
                len(self._prefixes),
                len(self.encoded),
                len(self.attachments),
                chars,
            )
        )
        self.chars += chars
        self.last = entries[-1]
        for entry in entries:
            if isinstance(entry, Prompt) and (entry.parts or Extra.ATTACHMENTS in exchange.extras):
                self.attachments += media.in_messages((*entry.results, UserMessage(entry.content)))
            self._encode(self._entries.as_sent(entry))

    def _encode(self, entry: Entry) -> None:
        encoded = self._dialect.encode_entry(entry)
        if self.encoded:
            self.encoded += b","
        else:
            self.opening = encoded[:_OPENING_BYTES]
        self.encoded += encoded
        if self._dialect.binds_reasoning:
            before = self._prefixes[-1].encode() if self._prefixes else self._preamble
            self._prefixes.append(hashlib.sha256(before + encoded).hexdigest())

    def _stamp(self, reply: AssistantMessage) -> str:
        """It covers the reasoning too, whose signature a hook that redacts it would void."""
        signed = "".join(self._prefixes[-1:]) + storable(reply.reasoning)
        return hashlib.sha256(signed.encode()).hexdigest()[:32]

    def _in_place(self, part: Reasoning, reply: AssistantMessage) -> bool:
        if not self._dialect.binds_reasoning:
            return True
        return (part.opaque or {}).get("prefix") == self._stamp(reply)


def _chars(entry: Entry) -> int:
    chars = 0
    for result in entry.results if isinstance(entry, Prompt) else ():
        chars += len(result.text) + _CHARS_PER_ATTACHMENT * len(result.attachments)
    for part in entry.content if isinstance(entry, Prompt) else entry.parts:
        if isinstance(part, ToolCall | ProviderToolCall):
            chars += len(part.name) + len(part.arguments)
        elif isinstance(part, Image | Document | ProviderData):
            chars += _CHARS_PER_ATTACHMENT
        else:
            chars += len(part.text)
    return chars
