"""`Runtime.rewind`: takes back the effects of a conversation's last turns, and then the turns."""

import functools
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from pullcord.core.effects import UndoReport
from pullcord.journal import Journal
from pullcord.runtime.control import branching
from pullcord.runtime.control.branching import Rewind
from pullcord.runtime.setup.principals import Principal, narrowed


async def rewind(
    journal: Journal,
    conversation: str,
    before: str,
    who: Principal,
    undo: Callable[..., Awaitable[UndoReport]] | None,
) -> Rewind:
    """Rewind to before a turn. `undo` is first called for each turn that goes, the last first."""
    undone, reports = None, []
    if undo is not None:
        undone = await journal.read(lambda s: branching.to_rewind(s, conversation, before, who))
        for row in reversed(undone):
            reports.append(await undo(row.id, principal=narrowed(who, row.principal)))
            if not reports[-1].complete:
                await journal.read(functools.partial(branching.check_undo_ran, turn=row))
    done = await journal.write(lambda s: branching.rewind(s, conversation, before, who, undone))
    return replace(done, undos=tuple(reports))
