"""Builds and checks ids.

Work is named after its turn (`turn_ab12.3`), and a child turn after the call that started it
(`turn_ab12.3.sub`). So any id leads to its turn without a lookup, and no id comes from a model.
"""

import re
import secrets

from pullcord.core.errors import UsageError

LOCAL = "local"
_CHILD = "sub"
_TURN_ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_:@-]{0,127}")
_GENERATED = re.compile(r"conv_[0-9a-f]{16}|turn_[0-9a-f]{16,32}(\..+)?")
_MAX_NAME = 256


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(8)}"


def is_generated(id: str) -> bool:
    """Whether it has the form of the ids that Pullcord gives conversations, turns and work."""
    return _GENERATED.fullmatch(id) is not None


def call_id(turn_id: str, number: int) -> str:
    return f"{turn_id}.{number}"


def model_call_id(turn_id: str, step: int) -> str:
    return f"{turn_id}.model{step}"


def detached_id(call_id: str) -> str:
    return f"{call_id}-bg"


def leftover_id(call_id: str) -> str:
    return f"{call_id}-left"


def question_id(call_id: str, number: int) -> str:
    return f"{call_id}-q{number}"


def child_turn_id(call_id: str) -> str:
    return f"{call_id}.{_CHILD}"


def turn_of(id: str) -> str:
    """The id itself if it names a turn, else the turn that the work belongs to."""
    head, dot, last = id.rpartition(".")
    return head if dot and last != _CHILD else id


def root_of(turn_id: str) -> str:
    """The top-level turn that a sub-agent's turn is part of, or the turn itself."""
    return turn_id.partition(".")[0]


def parent_call_of(turn_id: str) -> str | None:
    head, dot, _ = turn_id.rpartition(".")
    return head if dot else None


def check_turn_id(turn_id: str) -> str:
    if not isinstance(turn_id, str) or not _TURN_ID.fullmatch(turn_id):
        raise UsageError(
            f"{turn_id!r} cannot be a turn id: use 1 to 128 letters, digits and _ - : @."
        )
    return turn_id


def check_name(what: str, name: str) -> str:
    """Check the name of a principal, conversation or agent."""
    if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAME or not name.isprintable():
        raise UsageError(f"{what} must be 1 to {_MAX_NAME} printable characters, not {name!r:.80}.")
    return name
