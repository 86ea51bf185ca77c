"""Checks the options of `Runtime`. Each function raises a `UsageError` that names its option."""

import json
import logging
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec

from pullcord.core import ids
from pullcord.core.codec import MAX_NESTING, nests_too_deeply
from pullcord.core.durations import NEVER, seconds
from pullcord.core.errors import UsageError
from pullcord.core.events import Budget
from pullcord.core.text import one_line
from pullcord.runtime.control.housekeeping import Conversation
from pullcord.runtime.setup.definition import BaseAgent, definition_of
from pullcord.runtime.setup.services import ApprovalPolicy
from pullcord.tools.base import Tool
from pullcord.work.workers.functions import is_async

MAX_METADATA_CHARS = 64_000
_MAX_LIMIT = 2**53
logger = logging.getLogger("pullcord")


def approval_policy(given: ApprovalPolicy | Iterable[str] | None) -> ApprovalPolicy:
    """Check `require_approval=`. A mistake in it would let calls run that were meant to wait."""
    if callable(given) and not isinstance(given, Tool):
        if is_async(given):
            raise UsageError("require_approval= takes a plain function, not an async one.")
        return given
    patterns = _one_or_many(given)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise UsageError(
                "require_approval= takes tools' names, patterns such as 'deploy_*', or a function "
                f"of a name and arguments, not {pattern!r:.80}."
            )
        if "," in pattern or pattern != pattern.strip() or not pattern.isprintable():
            meant = ", ".join(map(repr, re.findall(r"[^\s,\ufeff]+", pattern)))
            raise UsageError(
                f"require_approval= has {pattern!r:.80}, which can match no tool; give each name "
                f"as a string of its own, with nothing around it: {meant:.200}."
            )
        if re.search("[ :.]", pattern):  # It is not refused, since other frameworks allow these.
            logger.warning(
                "require_approval= has %.80r, which guards nothing unless another framework's tool "
                "has that very name. Give the name that the model sees, with no module.",
                pattern,
            )
    return patterns


def approval_timeout(given: float | None) -> float:
    """Check `approval_timeout=`. None and infinity mean that a request never expires."""
    return NEVER if given is None or given == math.inf else seconds("approval_timeout=", given)


def resumed_agents(given: object, deps: object) -> dict[str, BaseAgent[Any]]:
    """Check `resumes=` and `deps=`, and return the agents by name."""
    agents: dict[str, BaseAgent[Any]] = {}
    for agent in _one_or_many(given):
        if not isinstance(agent, BaseAgent):
            raise UsageError(f"resumes= takes a list of agents, not {agent!r:.80}.")
        if agents.setdefault(name := definition_of(agent).name, agent) is not agent:
            raise UsageError(f"Two agents in resumes= are named {name!r}; rename one with name=.")
    if deps is not None and not callable(deps):
        raise UsageError("deps= takes a function from a principal to the deps of its turn.")
    if deps is not None and not agents:
        raise UsageError("deps= is for the agents in resumes=, and there are none.")
    return agents


def plugin_settings(
    given: Iterable[str] | Mapping[str, Mapping[str, Any]],
) -> Mapping[str, Mapping[str, Any]]:
    """Check `plugins=`, and return each plugin's settings by its name."""
    if not isinstance(given, Mapping):
        names = _one_or_many(given)
        if all(isinstance(name, str) for name in names):
            return {name: {} for name in names}
    elif all(isinstance(name, str) and isinstance(given[name], Mapping) for name in given):
        return given
    raise UsageError("plugins= takes a list of names, or a dict of each name's dict of settings.")


def slot_classes(given: Mapping[str, int] | None) -> dict[str, int]:
    """Check the shape of `slot_classes=`. The executor checks the sizes."""
    try:
        return dict(given or {})
    except (TypeError, ValueError):
        raise UsageError("slot_classes= takes a dict from names to numbers of slots.") from None


def turn_id(given: str | None) -> str:
    """Check the id of a new turn, or make one."""
    return ids.new_id("turn") if given is None else ids.check_turn_id(given)


def conversation(given: str | None) -> str:
    """Check a conversation's name, or make one."""
    return ids.new_id("conv") if given is None else ids.check_name("A conversation", given)


def budget(given: Budget | None) -> Budget | None:
    if given is not None and not isinstance(given, Budget):
        raise UsageError(f"budget= takes a Budget(...), not {given!r:.80}.")
    return given


def page_cursor(given: Conversation | None) -> tuple[float, str, str] | None:
    """Check a listing's `before=`, and return its place in the order of conversations."""
    if given is not None and not isinstance(given, Conversation):
        raise UsageError(f"before= takes a Conversation from the last page, not {given!r:.80}.")
    return None if given is None else (given.updated_at, given.principal, given.name)


def limit(given: int) -> int:
    """Check a listing's `limit=`, and bring it within what a database takes."""
    if not isinstance(given, int | float) or (isinstance(given, float) and math.isnan(given)):
        raise UsageError(f"limit= must be a number, not {given!r:.80}.")
    return int(min(max(0, given), _MAX_LIMIT))


def metadata(given: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Check `metadata=`, and return it as it will be read back from the journal."""
    if given is None:
        return None
    try:
        if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
            raise TypeError(f"{given!r:.80} is not one with text for keys")
        text = json.dumps(msgspec.to_builtins(dict(given)), allow_nan=False, ensure_ascii=False)
        stored = msgspec.json.decode(text, type=dict[str, Any])
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(
            f"metadata= takes a dict of JSON values: {one_line(str(error))}."
        ) from None
    if len(text) > MAX_METADATA_CHARS or nests_too_deeply(stored):
        raise UsageError(
            f"metadata= takes at most {MAX_METADATA_CHARS:,} characters of JSON, "
            f"{MAX_NESTING} levels deep; store a reference instead."
        )
    return stored


def step(given: int | None) -> int | None:
    if given is not None and (not isinstance(given, int) or given < 1):
        raise UsageError(f"step= must be a whole number, 1 or more, not {given!r:.80}.")
    return given


def switch(name: str, given: bool) -> bool:
    if not isinstance(given, bool):
        raise UsageError(f"{name}= must be True or False, not {given!r:.80}.")
    return given


def one_of(name: str, value: Any, choices: Iterable[str]) -> Any:
    if value not in list(choices):
        raise UsageError(f"{name}= must be one of {', '.join(choices)}, not {value!r:.80}.")
    return value


def _one_or_many(given: object) -> Collection[Any]:
    """A collection as it is, so that later changes to it count. An iterator is read to its end."""
    if given is None:
        return ()
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        return (given,)
    return given if isinstance(given, Collection) else tuple(given)
