"""Records each change under a root against the calls that may have made it."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from pullcord.tools.workspaces.beneath import Place, files_in_use, lineage, place_of
from pullcord.tools.workspaces.ignoring import Ignored
from pullcord.tools.workspaces.root import Root
from pullcord.tools.workspaces.snapshots.scan import Scan, state_in
from pullcord.tools.workspaces.snapshots.states import (
    ANY_MODE,
    SCRATCH,
    Change,
    Gap,
    Kind,
    State,
    digest,
    observe,
    same,
)
from pullcord.tools.workspaces.snapshots.store import Author, CallKind, CallRow, Store
from pullcord.work.processes import end_record

_MAX_BLIND_S = 2.0


class Recorder:
    """Keeps one root's record, for a thread that holds its store's lock.

    A command's changes are those between a scan before it and the next scan, whoever makes that,
    so they are found after a crash too. A file tool stores its change before it makes it, and needs
    no scan. A stop, which makes `check` raise, leaves the record as it was.
    """

    def __init__(self, root: str, store: Store, check: Callable[[], None]) -> None:
        self.root, self.store, self.check = os.fsencode(root), store, check

    def begin_command(self, key: str, kind: CallKind, root: Root) -> int:
        """Take the snapshot before a command, and return its `Command.end_record`."""
        store = self.store
        store.unwatch(root.inside(root.own), wholly=True)
        store.unwatch(root.inside(root.secret), wholly=False)
        blind_until_ns = self._scan(self._settle_writes())
        time.sleep(min(max(0, blind_until_ns - time.time_ns()) / 1e9, _MAX_BLIND_S))
        fd = end_record.create(self._end_record(key))
        try:
            store.open_call(key, kind)
        except BaseException:
            os.close(fd)
            raise
        return fd

    def begin_write(self, key: str) -> None:
        """Note a file tool's call, before it reads the file that it will replace."""
        self.catch_up()
        self.store.open_call(key, "write")

    def intend(
        self, key: str, path: bytes, old: tuple[State, bytes] | None, new: bytes, folders: int
    ) -> None:
        """Store a write that is about to be made, after making the last `folders` above it."""
        ignored, above, gap = Ignored(self.root), lineage(path), None
        author = [Author(key, "write", late=False)]
        changes = []
        for depth, folder in enumerate(above):
            gap = gap or (Gap.IGNORED if ignored(folder, is_folder=True) else None)
            if depth >= len(above) - folders:
                changes.append(Change(folder, None, State(Kind.FOLDER, ANY_MODE, gap=gap)))
        gap = gap or (Gap.IGNORED if ignored(path, is_folder=False) else None)
        before = old and replace(old[0], gap=gap)
        after = State(Kind.FILE, before.mode if before else ANY_MODE, digest(new), gap=gap)
        for data in () if gap else (new, old[1]) if old else (new,):
            self.store.keep(digest(data), data)
        commands = [Author(call.key, call.kind, late=False) for call in self._open_commands()]
        for change in (*changes, Change(path, before, after)):
            # A command may have changed the path since the last scan, and no later one could tell.
            scanned = state_in(self.store.folders(), change.path) if commands else change.before
            if not same(scanned, change.before):
                self.store.add(
                    Change(change.path, scanned, change.before, time.time_ns()), commands
                )
            self.store.add(change, author)
        self.store.commit()

    def catch_up(self, own: Mapping[bytes, State | None] | None = None) -> None:
        """Record all that unfinished calls have changed. `own` is what the caller has just made."""
        own = {**self._settle_writes(), **(own or {})}
        if self._open_commands():
            self._scan(own)
        else:
            self._close_writes()
            self.store.commit()

    def is_running(self, key: str) -> bool:
        return end_record.read(self._end_record(key)).state == "running"

    def forget(self, keys: list[str]) -> bool:
        is_empty = self.store.forget(keys)
        self._remove_end_records(keys)
        return is_empty

    def _scan(self, own: Mapping[bytes, State | None]) -> int:
        store = self.store
        # Read first: only a scan that begins after a command's end has seen all that it did.
        ends = {call: end_record.read(self._end_record(call.key)) for call in self._open_commands()}
        # An earlier scan may have come in the middle of a write by one that has now ended.
        began_ns = min((end.began_ns for end in ends.values() if end.began_ns), default=None)
        scan = Scan(self.root, store.folders(), store.unwatched(), store.keep, self.check, began_ns)
        changes = {change.path: change for change in scan.run()}
        for path, made in own.items():
            # Even a path that is as the last scan found it has changed, if it is not as we left it.
            scanned = state_in(store.folders(), path)
            found = changes.get(path) or Change(path, scanned, scanned, time.time_ns())
            changes[path] = replace(found, before=made)
        ran = {call: end for call, end in ends.items() if end.state != "never_ran"}
        for change in changes.values() if ran else ():
            if not same(change.before, change.after):
                authors = [
                    Author(call.key, call.kind, end.state != "running" and change.at_ns > end.at_ns)
                    for call, end in ran.items()
                ]
                store.add(change, authors)
        over = {call.key: end.state for call, end in ends.items() if end.state != "running"}
        for key, state in over.items():
            store.set_stage(key, "lost" if state == "lost" else "closed")
        self._close_writes()
        store.update_folders(scan.folders)
        store.commit()
        self._remove_end_records(list(over))
        return scan.blind_until_ns

    def _settle_writes(self) -> dict[bytes, State | None]:
        """Check what open writes stored against what they did. They are over: the lock is ours."""
        made: dict[bytes, State | None] = {}
        for call in self.store.open_calls():
            if call.kind != "write":
                continue
            for id, change, *_ in self.store.records([call.key]):
                now = self._state_at(change.path)
                if same(now, change.before):
                    self.store.amend(id, None)
                    continue
                if now and change.after and same(now, change.after):
                    change = replace(change, after=replace(now, gap=change.after.gap))
                    self.store.amend(id, change)
                made[change.path] = change.after
        return made

    def _close_writes(self) -> None:
        """Not before the scan that they need, or the next would put them down to a command."""
        for call in self.store.open_calls():
            if call.kind == "write":
                self.store.set_stage(call.key, "closed")

    def _open_commands(self) -> list[CallRow]:
        return [call for call in self.store.open_calls() if call.kind != "write"]

    def _state_at(self, path: bytes) -> State | None:
        with contextlib.suppress(OSError), place_of(self.root, path) as place:
            Place(place.folder, SCRATCH).remove_file()
            if status := place.status():
                return observe(place, status, files_in_use())[0]
        return None

    def _end_record(self, key: str) -> str:
        return os.path.join(self.store.folder, f"{key}.end")

    def _remove_end_records(self, keys: list[str]) -> None:
        for key in keys:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._end_record(key))
