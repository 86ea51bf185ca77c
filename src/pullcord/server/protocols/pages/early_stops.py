"""Keeps a page's stop in the journal, for a turn that no replica has stored yet.

An edit or a regeneration keeps its message's id, so that id alone cannot say whether a stop is for
the old turn or the next. Each stop is therefore kept under up to three names:

| Name | The turn that it stops |
|---|---|
| `run` | The one that the page's request with that id starts |
| `opening` | Each for that message, or for any, whose request some replica had before the stop |
| `message` | The next one for that message |

Each method runs in a write that holds the conversation's lock, so a new turn either finds the stop
or is found by it.
"""

import dataclasses
import hashlib

from pullcord.core.events import Event, StopRequested
from pullcord.journal import Store
from pullcord.runtime.control import control

ON_ITS_WAY_S = 30.0
"""How long a stop waits for a request that it has overtaken."""
OPENING_S = 300.0
"""And for the turn of a request that has come, which may first have to end and rewind others."""


@dataclasses.dataclass(frozen=True)
class ChatStops:
    """Those of one chat that concern a message and a run, either of which may be unknown."""

    principal: str
    chat: str
    message_id: str | None
    run_id: str | None

    def keep(self, store: Store, stop: StopRequested, *, for_next_turn: bool) -> None:
        names = {self._name("opening", self.message_id): OPENING_S}
        if self.run_id is not None:
            names[self._name("run", self.run_id)] = ON_ITS_WAY_S
        if self.message_id is not None and for_next_turn:
            names[self._name("message", self.message_id)] = ON_ITS_WAY_S
        stop = dataclasses.replace(stop, at=store.now())
        for name, for_s in names.items():
            # Or the time of an earlier one would stand.
            store.early_stops.take(self.principal, name)
            control.keep_early_stop(store, self.principal, name, stop, for_s)

    def take(self, store: Store, asked_at: float) -> Event | None:
        """The stop for the turn that is being stored, whose request came at `asked_at`."""
        kept, who = store.early_stops, self.principal
        names = self._name("run", self.run_id), self._name("message", self.message_id)
        stops = [kept.take(who, name) for name in names]
        for id in (self.message_id, None):
            # It is left in place, since other requests may have come before it too.
            if (stop := kept.find(who, self._name("opening", id))) and stop.at >= asked_at:
                stops.append(stop)
        return next(filter(None, stops), None)

    def _name(self, kind: str, id: str | None) -> str:
        """No turn can have it as its id, because of the space."""
        return f"{kind} {hashlib.sha256(ascii((self.chat, id)).encode()).hexdigest()[:24]}"
