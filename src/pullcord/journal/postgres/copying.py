"""Copies a SQLite journal into an empty PostgreSQL one."""

import contextlib
import sqlite3

from pullcord.core.errors import Busy, Conflict, JournalError
from pullcord.journal.postgres import migrations
from pullcord.journal.postgres.address import Address
from pullcord.journal.postgres.pool import Pool
from pullcord.journal.postgres.session import Session
from pullcord.journal.sqlite import database
from pullcord.journal.tables.older import Migrator
from pullcord.journal.tables.store import Store


def copy_journal(path: str, url: str) -> dict[str, int]:
    """Copy everything or nothing, and leave the file as it is. Returns each table's row count."""
    address = Address(url)
    with (
        contextlib.closing(Pool(address, lease_s=migrations.MIGRATION_S)) as pool,
        contextlib.closing(database.connect(path)) as source,
        database.translated_errors(path),
        database.as_if_migrated(source, path),  # Nothing can start in it meanwhile.
    ):
        for row in Store(source).active(None):
            if row.kept or not (row.ownerless or row.released):
                raise Busy(f"{row.id} is still running in {path}; stop it, or wait for it.")
        pool.run(lambda session: migrations.prepare(session, str(address)))
        Migrator(
            str(address), lambda: pool.run(lambda s: migrations.migrate_if_unused(s, str(address)))
        ).migrate()
        return pool.run(lambda session: _copy(source, session, str(address)))


def _copy(source: sqlite3.Connection, target: Session, location: str) -> dict[str, int]:
    listing = "SELECT tablename FROM pg_tables WHERE schemaname = 'pullcord' ORDER BY 1"
    in_file = {name for (name,) in source.execute("SELECT name FROM sqlite_master")}
    in_file.remove("stewards")  # Those were one machine's. A cluster chooses its own.
    in_file.discard("notices")  # Those were on their way between that machine's processes.
    tables = [name for (name,) in target.script(listing) if name in in_file]
    migrations.begin_long(target)
    target.script(f"LOCK TABLE {', '.join(tables)}")
    counts = {}
    for table in tables:
        if target.script(f"SELECT 1 FROM {table} LIMIT 1").fetchone():
            raise Conflict(f"The journal {location} is not empty; copy into a new database.")
        rows = source.execute(f"SELECT * FROM {table}")
        columns = ", ".join(column[0] for column in rows.description)
        with (cursor := target.connection.cursor()).copy(
            f"COPY {table} ({columns}) FROM STDIN".encode()
        ) as copy:
            for row in rows:
                copy.write_row(row)
        (counts[table],) = source.execute(f"SELECT count(*) FROM {table}").fetchone()
        if cursor.rowcount != counts[table]:
            raise JournalError(f"{location} took {cursor.rowcount} of {counts[table]} {table}.")
    target.script(
        "SELECT setval(pg_get_serial_sequence('turns', 'key'), max(key)) FROM turns;"
        f" ANALYZE {', '.join(tables)}; COMMIT"
    )
    return counts
