"""Creates a command's runtime, and determines which principal the command acts as."""

import getpass
import logging
import os
from collections.abc import Sequence
from typing import Any

from pullcord import config
from pullcord.cli.setup.limits import configured_runtime
from pullcord.core import ids
from pullcord.core.errors import JournalError, NotFound, UsageError
from pullcord.runtime.api.runtime import Runtime, lifecycle_of
from pullcord.runtime.setup.principals import Operator, Principal, not_found

logger = logging.getLogger("pullcord")


def open_runtime(
    journal: str | None, *, runs: Sequence[Any] | None = None, **overrides: Any
) -> Runtime:
    """Create the runtime, for `async with`.

    `runs` has the agents and tools of a command that runs any. Such a command gets the limits of
    `pullcord.toml`, with `require_approval` checked against them, and may create its journal.
    """
    if journal is not None and not journal.strip():
        raise UsageError("--journal is empty; give it a path.")
    if runs is not None:
        return configured_runtime(journal, config.load(), runs, overrides)
    runtime = Runtime(journal)
    # A mistyped path must not answer that nothing is running.
    if journal and "://" not in journal and not os.path.exists(journal):
        raise JournalError(f"There is no journal at {journal}; check the path.")
    opened = lifecycle_of(runtime).services.journal
    opened.on_created = lambda: logger.warning(
        "%s had no journal, so an empty one was created. If you expected one, check the URL.",
        opened.location,
    )
    return runtime


def viewer(principal: str | None) -> Principal:
    """Return the given principal, or else an operator, as anyone who can open the journal is."""
    if principal is not None:
        return principal
    try:
        return Operator(getpass.getuser())
    except (OSError, KeyError, ImportError, UsageError):  # A container's user may have no name.
        return Operator("unknown")


async def actor(runtime: Runtime, id: str, principal: str | None) -> Principal:
    """Return the principal that acts on `id`. The work of `local` needs no operator."""
    who = viewer(principal)
    if not isinstance(who, Operator):
        return who
    try:
        owner = (await runtime.turn(ids.turn_of(id), principal=who)).principal
    except NotFound:
        raise not_found(id) from None
    except UsageError as error:
        raise UsageError(f"{str(error).rstrip('.')}, with --principal.") from error
    return ids.LOCAL if owner == ids.LOCAL else Operator(who.name, over=owner)
