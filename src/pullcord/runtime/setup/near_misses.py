"""Warns of an entry of `require_approval=` that misses the tool it was meant for."""

import functools
import logging
from fnmatch import fnmatchcase

from pullcord.core.spelling import stands_for

logger = logging.getLogger("pullcord")


@functools.lru_cache(maxsize=256)
def warn_of_near_misses(patterns: tuple[str, ...], tools: tuple[str, ...]) -> None:
    """Warn once for each set of tools. It is no error, as the entry may be for another agent."""
    unguarded = [name for name in tools if not any(fnmatchcase(name, each) for each in patterns)]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in tools):
            for name in (name for name in unguarded if stands_for(pattern, name)):
                logger.warning(
                    "require_approval= has %.80r, which does not match the tool %.80r, and so "
                    "does not guard it. If that tool was meant, give its exact name.",
                    pattern,
                    name,
                )
