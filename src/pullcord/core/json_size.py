"""Tells that JSON holds too many values without decoding it, which can take seconds."""

from typing import Any

import msgspec

MAX_JSON_VALUES = 100_000
"""Each value is decoded and validated on the event loop, where it keeps every stop waiting."""
DIGITS_PER_VALUE = 24
"""More than any ordinary number has. A long one can take as long to read as a hundred values."""
_PIECE_BYTES = 2**16


class JsonSize:
    """Counts the values inside the arrays and objects of JSON text. Its one reader owns it.

    The count is at worst half of the true one. It is too high only where numbers are very long.
    """

    def __init__(self, limit: int = MAX_JSON_VALUES) -> None:
        self._limit = limit
        self._commas = self._openings = self._quotes = self._digits = 0
        self._backslash = b""
        """One that ended the last piece, and escapes the first byte of the next."""

    @property
    def values(self) -> int:
        # A value has at most two strings: itself and its key.
        by_digits = self._digits // DIGITS_PER_VALUE
        return max(self._commas, self._openings - 1, self._quotes // 4, by_digits)

    def exceeded_by(self, more: bytes) -> bool:
        """Read more of the text, and say whether it surely holds too many values by then."""
        for start in range(0, len(more), _PIECE_BYTES):
            self._read(self._backslash + more[start : start + _PIECE_BYTES])
            if self.values > self._limit:
                return True
        return False

    def _read(self, piece: bytes) -> None:
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._backslash = b"\\" if piece.endswith(b"\\") else b""
        between_quotes = piece.split(b'"')
        outside_strings = b"".join(between_quotes[self._quotes % 2 :: 2])
        self._quotes += len(between_quotes) - 1
        self._commas += outside_strings.count(b",")
        self._openings += outside_strings.count(b"[") + outside_strings.count(b"{")
        self._digits += len(outside_strings) - len(outside_strings.translate(None, b"0123456789"))


def structure_in(text: str) -> dict[str, Any] | list[Any] | None:
    """The object or array that the text spells, unless that holds too many values."""
    try:
        if JsonSize().exceeded_by(encoded := text.encode()):
            return None
        return msgspec.json.decode(encoded, type=dict[str, Any] | list[Any])
    except (ValueError, RecursionError):
        return None
