"""One turn's journal as a list, with the part of `Store` that drivers and outside writes use."""

import contextlib
from types import SimpleNamespace

from pullcord.core.errors import JournalError, OwnerReplaced

KEY = 1


class Released:
    """The turn's row in the table of that name, with no keeper."""

    def __init__(self, storage):
        self._storage, self.wake_at = storage, None

    def add(self, key, *, keeper, shared, wake_at):
        self._storage.epoch += 1
        self._storage.owner, self.wake_at = None, wake_at

    def remove(self, key):
        self.wake_at = None

    def wake(self, principal, turn_id):
        self.wake_at = None if self.wake_at is None else 0


class Storage:
    dispatched = SimpleNamespace(renew=lambda key, turn_id: None)

    def __init__(self, world):
        self._world = world
        self.log = []
        self.epoch = 1
        self.owner = None
        self.summary = None
        self.writer = None
        self.released = Released(self)

    @contextlib.contextmanager
    def transaction(self):
        length, wake_at, before = len(self.log), self.released.wake_at, vars(self).copy()
        try:
            yield self
        except JournalError:
            vars(self).update(before)
            del self.log[length:], self._world.record.writers[length:]
            self.released.wake_at = wake_at
            raise

    def now(self):
        return self._world.time()

    def turn(self, key=KEY):
        held = self.owner is not None and self.owner.has_lease
        released = self.released.wake_at is not None
        orphaned = self.summary.active and not (held or released)
        return SimpleNamespace(
            key=KEY,
            id="t",
            principal="p",
            seq=len(self.log),
            epoch=self.epoch,
            summary=self.summary,
            status=self.summary.status,
            owner=None,
            survivor=None,
            orphaned=orphaned,
            ownerless=orphaned,
            unclaimed=False,
            released=released,
            kept=False,
        )

    def turn_again(self, known):
        return self.turn()

    def events(self, key, after=0, tags=()):
        return [event for event in self.log[after:] if not tags or event.tag in tags]

    def append(self, key, epoch, seq, events, summary):
        if epoch != self.epoch:
            raise OwnerReplaced("Replaced.")
        if seq != len(self.log):
            self._world.seen["conflict"] += 1
            return self.log[seq:]
        if self.writer and self._world.refuses(events):
            raise JournalError("The disk is full.")
        self.log += events
        self._world.record.writers += [self.writer] * len(events)
        self.summary = summary or self.summary
        return []

    def take_over(self, key, owner):
        if self.owner is not None:
            self._world.record.cut_off.add(self.owner.number)
        self.epoch += 1
        self.owner = owner
        self.released.remove(key)

    def descendants(self, row):
        return []
