"""Deletes turns from every place that has them, and names the places that it cannot clear."""

import logging
from collections.abc import Callable, Iterator
from typing import Literal

from msgspec import Struct

from pullcord.core import ids
from pullcord.core.effects import Footprint
from pullcord.core.errors import JournalError
from pullcord.journal import Journal, Store, TurnRow
from pullcord.journal.sqlite.erasing import Erased
from pullcord.journal.sqlite.journal import SqliteJournal
from pullcord.runtime.setup.services import Services
from pullcord.runtime.undo.files import forget
from pullcord.runtime.undo.plan import snapshots_of
from pullcord.runtime.undo.undoing import NAME as UNDO
from pullcord.work.off_loop import off_loop

logger = logging.getLogger("pullcord")
framework_caches: list[Callable[[str], None]] = []
"""Each is given the name of a deleted conversation that another framework ran, to forget it."""


class Remnant(Struct, frozen=True):
    """A place that may still hold something of a deleted conversation."""

    kind: Literal[
        "fork", "attachment", "upload", "workspace", "framework", "log", "fragments", "database"
    ]
    where: str
    """The name of a conversation, or else a stored file's id, a path or a database's address."""
    note: str
    """What remains there and how to remove it, in whole sentences."""


class Traces(Struct, frozen=True):
    """What some deleted turns were linked to."""

    snapshots: dict[Footprint, list[str]] = {}
    forks: set[int] = set()
    files: set[tuple[str, bytes]] = set()
    frameworks: set[str] = set()


def delete_turns(store: Store, rows: list[TurnRow]) -> Traces:
    traces = Traces(
        snapshots_of(store, rows),
        forks={key for row in rows for key in store.copies.of(row.key)},
        files={file for row in rows for file in store.media.files_of(row.key)},
        frameworks={
            row.conversation
            for row in rows
            if not (row.summary.resumable or row.id.startswith(f"{UNDO}_"))
        },
    )
    store.delete(row.key for row in rows)
    for child in (row for row in rows if ids.parent_call_of(row.id)):
        # Someone went on with the sub-agent's conversation, and their turns have read this one.
        if key := store.last_key(child.principal, child.conversation):
            store.checkpoints.remove_all(child.principal, child.conversation)
            traces.forks.add(key)
    return traces


class Deletion:
    """Finishes one `delete` or `prune`, whose turns may go in several commits.

    It owns what is known to remain, on the runtime's loop. No stop of a turn concerns it.
    """

    def __init__(self, services: Services) -> None:
        self._services = services
        self._forks: set[int] = set()
        self._files: set[tuple[str, bytes]] = set()
        self._frameworks: set[str] = set()
        self._has_snapshots: dict[str, bool] = {}

    async def follow(self, traces: Traces) -> None:
        """Clear what lies outside the journal, once `delete_turns` has been committed."""
        self._forks |= traces.forks
        self._files |= traces.files
        self._frameworks |= traces.frameworks
        for name in traces.frameworks:
            for forget_conversation in framework_caches:
                forget_conversation(name)
        for place, is_empty in (await forget(self._services, traces.snapshots)).items():
            self._has_snapshots[place.root] = not is_empty

    async def finish(self, report: Callable[[Remnant], object], *, deleted_any: bool) -> None:
        """Clear the journal's own files, and report all that remains."""
        journal = self._services.journal
        stored = await _clear_storage(journal, deleted_any=deleted_any)
        sharers: list[Remnant] = []
        if self._forks or self._files:
            sharers = await journal.read(lambda store: list(self._sharers(store)))
        for remnant in (*dict.fromkeys(sharers), *self._outside(), *filter(None, [stored])):
            report(remnant)

    def _sharers(self, store: Store) -> Iterator[Remnant]:
        forks = [row.conversation for key in sorted(self._forks) if (row := store.turn(key))]
        for name in forks:
            note = f"The conversation {name!r} began with a copy of the history; delete it too."
            yield Remnant("fork", name, note)
        users = {store.media.a_user_of(*file) for file in self._files}
        for row in filter(None, map(store.turn, sorted(filter(None, users)))):
            if (name := row.conversation) not in forks:
                note = f"An image or document is kept, because {name!r} has it too."
                yield Remnant("attachment", name, note)
        for principal in sorted({principal for principal, _ in self._files}):
            for upload in store.uploads.of(principal, store.now()):
                if (principal, upload.digest) in self._files:
                    note = f"An image or document is also stored as /v1/files/{upload.id}."
                    yield Remnant("upload", upload.id, note)

    def _outside(self) -> Iterator[Remnant]:
        for root, has_snapshots in self._has_snapshots.items():
            note = f"Any files that were written in {root} are still there."
            if has_snapshots:
                note += (
                    " Its snapshots may hold them too, since they serve other conversations, are "
                    "on another machine or could not be cleared."
                )
            yield Remnant("workspace", root, note)
        for name in sorted(self._frameworks):
            note = (
                f"Another framework or program made the calls of {name!r}. What it keeps itself, "
                "as in a LangGraph checkpointer, has to be deleted there."
            )
            yield Remnant("framework", name, note)


def log_remnant(remnant: Remnant) -> None:
    logger.warning("Not deleted: %s", remnant.note)


async def _clear_storage(journal: Journal, *, deleted_any: bool) -> Remnant | None:
    where = journal.location
    if not isinstance(journal, SqliteJournal):
        note = (
            "PostgreSQL keeps deleted rows in its files until their space is reused or VACUUM FULL "
            "rewrites them, and in its write-ahead log, replicas and backups until those expire."
        )
        return Remnant("database", where, note) if deleted_any else None
    again = "The next deletion tries again, and so does a prune that finds nothing to delete."
    try:
        erased = await off_loop(journal.erase)
    except JournalError as error:
        return Remnant("log", where, f"Deleted text is still in the files. {error} {again}")
    if erased is Erased.NOT_YET:
        note = f"Deleted text is still in {where} or its -wal file, which a program is reading."
        return Remnant("log", where, f"{note} {again}")
    if erased is Erased.BUT_FOR_FRAGMENTS and deleted_any:
        note = (
            f"Pieces of deleted text may lie in unused space of {where}, which is too large to "
            "rewrite while it is in use. Run SQLite's VACUUM on it when no runtime has it open."
        )
        return Remnant("fragments", where, note)
    return None
