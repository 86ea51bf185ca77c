"""Finds what has changed under a root since the last look, reading only the files that have."""

import bisect
import functools
import os
import stat
import time
from collections import Counter
from collections.abc import Callable, Mapping

from msgspec import Struct

from pullcord.core.errors import PullcordError
from pullcord.tools.workspaces import ignoring
from pullcord.tools.workspaces.beneath import FOLDER_FLAGS, Place, files_in_use, join
from pullcord.tools.workspaces.snapshots.states import (
    SCRATCH,
    Change,
    Gap,
    Kind,
    State,
    observe,
    same,
    state_of,
)

MAX_PATHS = 1_000_000
MAX_NEW_BYTES = 1 << 30
"""How much one scan copies. Files beyond that count as oversized."""
_MAX_DEPTH = 128
_SECOND_NS = 1_000_000_000
_TICK_NS = 20_000_000


class Folder(Struct, array_like=True, gc=False):
    """One folder as a scan found it. The four lists describe its entries that are not folders."""

    state: State
    inode: int
    ctime_ns: int
    ignored: Gap | None
    """Why new entries are not copied, if they are not."""
    seen_at_ns: int
    settled: bool
    """Any later change to it or its files is sure to change a ctime."""
    names: list[bytes]
    inodes: list[int]
    ctimes_ns: list[int]
    states: list[State]
    folders: list[bytes]


class Scan:
    """One walk of a root, against the folders that the last walk found.

    The kernel sets a file's ctime on every write, chmod, link and rename, and no program can set it
    back. So a file is read only if that has moved, or is so recent that a second change could share
    its tick of the clock. Ignored files are compared by their metadata, and never read.

    It is used by one thread, changes none of its arguments, and ends when `check` raises.
    """

    def __init__(
        self,
        root: bytes,
        known: Mapping[bytes, Folder],
        unwatched: Mapping[bytes, bool],
        keep: Callable[[bytes, bytes], None],
        check: Callable[[], None],
        reread_from_ns: int | None,
    ) -> None:
        """`unwatched` maps a hidden path to whether even its changes are of no interest.

        A file is read again if its ctime may be later than `reread_from_ns`. The ctime moves before
        the bytes do: a moment before in a `write`, and any time before through a mapping.
        """
        self.folders: dict[bytes, Folder | None] = {}
        """The folders that differ from `known`. None is one that has gone."""
        self.blind_until_ns = 0
        """Until then, a change to a file that was not read could leave its metadata the same."""
        self._root, self._known, self._unwatched = root, known, unwatched
        self._keep, self._check, self._reread_from_ns = keep, check, reread_from_ns
        self._ignored = ignoring.Ignored(root)
        self._before: dict[bytes, State] = {}
        self._after: dict[bytes, State] = {}
        self._changed_at: dict[bytes, int] = {}
        self._paths = self._new_bytes = 0

    def run(self) -> list[Change]:
        self._visit(Place(None, self._root), b"", None, 0, rules_changed=False)
        return [
            Change(path, before, after, at_ns, self._was_linked_out(path, before))
            for path, at_ns in self._changed_at.items()
            if not same(before := self._before.get(path), after := self._after.get(path))
        ]

    def _was_linked_out(self, path: bytes, before: State | None) -> bool:
        if before is None or before.kind is not Kind.FILE or before.gap or before.links == 1:
            return False
        above, _, name = path.rpartition(b"/")
        folder = self._known[above]
        inode = folder.inodes[bisect.bisect_left(folder.names, name)]
        return self._names_by_inode[inode] < before.links

    @functools.cached_property
    def _names_by_inode(self) -> Counter[int]:
        return Counter(inode for folder in self._known.values() for inode in folder.inodes)

    @functools.cached_property
    def _in_use(self) -> set[tuple[int, int]]:
        return files_in_use()

    def _visit(
        self, place: Place, path: bytes, ignored: Gap | None, moved_ns: int, *, rules_changed: bool
    ) -> None:
        """`moved_ns` is when a folder above came to its place, which left these ctimes alone."""
        self._check()
        old, fd = self._known.get(path), None
        try:
            if path.count(b"/") >= _MAX_DEPTH:
                raise PermissionError
            fd = os.open(place.name, FOLDER_FLAGS, dir_fd=place.folder)
            status = os.lstat(b".", dir_fd=fd)
        except OSError as error:
            if fd is not None:
                os.close(fd)
            self._cannot_enter(place, path, error)
            return
        try:
            if old is None or old.inode != status.st_ino:
                moved_ns = max(moved_ns, status.st_ctime_ns)
            folder = old
            if (
                folder is None
                or rules_changed
                or self._must_reread(max(folder.ctimes_ns, default=0))
                or not _is_unchanged(folder, fd, status)
            ):
                ignored = ignored or (self._gap(path, is_folder=True) if path else None)
                folder = self._list(fd, path, status, ignored, moved_ns)
                rules_changed |= old is not None and _rules_stamp(old) != _rules_stamp(folder)
            self._paths += len(folder.names) + 1
            if self._paths > MAX_PATHS:
                raise PullcordError(f"it has more than {MAX_PATHS:,} files")
            for name in folder.folders:
                below = Place(fd, name), join(path, name)
                self._visit(*below, folder.ignored, moved_ns, rules_changed=rules_changed)
        finally:
            os.close(fd)

    def _list(
        self,
        fd: int,
        path: bytes,
        status: os.stat_result,
        ignored: Gap | None,
        moved_ns: int,
    ) -> Folder:
        old, now_ns = self._known.get(path), time.time_ns()
        covered = old is not None and old.state.gap in (None, Gap.UNREADABLE)
        state = state_of(status, gap=None if covered else ignored)
        folder = _empty_folder(state, status, ignored, now_ns)
        changed_ns = max(moved_ns, status.st_ctime_ns)
        self._note(path, old.state if old else None, state, changed_ns)
        places = {name: index for index, name in enumerate(old.names)} if old else {}
        for name in sorted(map(os.fsencode, os.listdir(fd))):
            self._check()
            place, below = Place(fd, name), join(path, name)
            if name == SCRATCH and (left := place.status()) and not stat.S_ISDIR(left.st_mode):
                place.remove_file()  # Its writer held the lock that this scan holds, so it died.
            if self._unwatched.get(below):
                places.pop(name, None)
            elif (entry := place.status()) is None:
                folder.settled = False
            elif stat.S_ISDIR(entry.st_mode):
                folder.folders.append(name)
            else:
                at = places.pop(name, None)
                known = self._entry(place, below, entry, old, at, ignored, moved_ns)
                folder.settled &= _tick_end(entry.st_ctime_ns) < now_ns
                folder.settled &= known.gap is not Gap.IN_USE
                folder.names.append(name)
                folder.inodes.append(entry.st_ino)
                folder.ctimes_ns.append(entry.st_ctime_ns)
                folder.states.append(known)
        if old is not None:
            for name, index in places.items():
                self._note(join(path, name), old.states[index], None, changed_ns)
            for name in set(old.folders).difference(folder.folders):
                if not self._unwatched.get(join(path, name)):
                    self._gone(join(path, name), changed_ns)
        self.folders[path] = folder
        return folder

    def _entry(
        self,
        place: Place,
        path: bytes,
        status: os.stat_result,
        old: Folder | None,
        index: int | None,
        ignored: Gap | None,
        moved_ns: int,
    ) -> State:
        """The state of an entry that is no folder. `index` is its place in `old`."""
        before, untouched = None, False
        if old is not None and index is not None:
            before = old.states[index]
            stamp = (old.inodes[index], old.ctimes_ns[index])
            untouched = stamp == (status.st_ino, status.st_ctime_ns)
            settled = _tick_end(status.st_ctime_ns) < old.seen_at_ns
            if untouched and settled and not (before.gap or self._must_reread(status.st_ctime_ns)):
                return before
        # As in Git, a file that has been copied is not dropped when a rule comes to ignore it.
        tracked = before is not None and before.gap is None and path not in self._unwatched
        gap = None if tracked else ignored or self._gap(path, is_folder=False)
        if gap is None and self._new_bytes > MAX_NEW_BYTES:
            gap = Gap.OVERSIZED
        if gap is None:
            state, data = observe(place, status, self._in_use)
            if untouched and before and not before.gap and state.gap is Gap.UNREADABLE:
                return before  # It went just now, which the next scan will see.
            if data is not None:
                self._new_bytes += len(data)
                self._keep(state.contents, data)
        else:
            state = state_of(status, gap=gap)
        if state.gap not in (None, Gap.IN_USE):
            self.blind_until_ns = max(self.blind_until_ns, _tick_end(status.st_ctime_ns))
        # Being copied for the first time, or no longer, is no change.
        if not (untouched and before is not None and (before.gap or state.gap)):
            self._note(path, before, state, max(moved_ns, status.st_ctime_ns))
        return state

    def _must_reread(self, ctime_ns: int) -> bool:
        return self._reread_from_ns is not None and _tick_end(ctime_ns) >= self._reread_from_ns

    def _gap(self, path: bytes, *, is_folder: bool) -> Gap | None:
        if path in self._unwatched:
            return Gap.SECRET
        return Gap.IGNORED if self._ignored(path, is_folder=is_folder) else None

    def _cannot_enter(self, place: Place, path: bytes, error: OSError) -> None:
        status, old = place.status(), self._known.get(path)
        if status is None or not stat.S_ISDIR(status.st_mode):
            self._gone(path, time.time_ns())
            return
        if not isinstance(error, PermissionError):
            raise error
        state = state_of(status, gap=Gap.UNREADABLE)
        if old is None or old.state != state:
            self._gone(path, status.st_ctime_ns)
            self._note(path, None, state, status.st_ctime_ns)
            self.folders[path] = folder = _empty_folder(state, status, None, 0)
            folder.settled = False

    def _gone(self, path: bytes, at_ns: int) -> None:
        if (old := self._known.get(path)) is not None:
            self.folders[path] = None
            self._note(path, old.state, None, at_ns)
            for name, state in zip(old.names, old.states, strict=True):
                self._note(join(path, name), state, None, at_ns)
            for name in old.folders:
                self._gone(join(path, name), at_ns)

    def _note(self, path: bytes, before: State | None, after: State | None, at_ns: int) -> None:
        """A path whose kind has changed is noted twice, once for each side."""
        if before is not None:
            self._before[path] = before
        if after is not None:
            self._after[path] = after
        if after is not None or path not in self._changed_at:
            self._changed_at[path] = at_ns


def state_in(folders: Mapping[bytes, Folder], path: bytes) -> State | None:
    """What a scan found at `path`."""
    if path in folders:
        return folders[path].state
    above, _, name = path.rpartition(b"/")
    folder = folders.get(above)
    return folder.states[folder.names.index(name)] if folder and name in folder.names else None


def _is_unchanged(folder: Folder, fd: int, status: os.stat_result) -> bool:
    if not folder.settled or (folder.inode, folder.ctime_ns) != (status.st_ino, status.st_ctime_ns):
        return False
    lstat = os.lstat
    try:
        return [lstat(name, dir_fd=fd).st_ctime_ns for name in folder.names] == folder.ctimes_ns
    except FileNotFoundError:
        return False


def _empty_folder(state: State, status: os.stat_result, ignored: Gap | None, now_ns: int) -> Folder:
    inode, ctime_ns = status.st_ino, status.st_ctime_ns
    settled = _tick_end(ctime_ns) < now_ns
    return Folder(state, inode, ctime_ns, ignored, now_ns, settled, [], [], [], [], [])


def _rules_stamp(folder: Folder) -> State | None:
    if ignoring.FILE_NAME not in folder.names:
        return None
    return folder.states[folder.names.index(ignoring.FILE_NAME)]


def _tick_end(ctime_ns: int) -> int:
    """The time after which a change gets a later ctime. Some file systems count whole seconds."""
    return ctime_ns + (_TICK_NS if ctime_ns % _SECOND_NS else 2 * _SECOND_NS)
