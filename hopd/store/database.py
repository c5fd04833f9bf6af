"""The SQLite file. A write is on the disk before its call returns."""

import json
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

import aiosqlite
import anyio
from pydantic import BaseModel

from hopd.core.errors import DiskFullError, HopdError
from hopd.store import changes, search
from hopd.store.records import Record
from hopd.store.schema import MIGRATIONS
from hopd.store.write_turns import WriteTurn

R = TypeVar("R", bound=Record)
_OUTSIDE_WRITE_INTERVAL = 1


class Database:
    """A connection to the database. SQL text comes only from hopd's source, and values always travel as parameters."""

    def __init__(self, connection: aiosqlite.Connection, turn: WriteTurn) -> None:
        self._connection = connection
        self._turn = turn
        self._changes: dict[changes.Change, None] = {}
        self._on_changes: Callable[[Iterable[changes.Change]], None] = lambda _: None
        self._lock = anyio.Lock(fast_acquire=True)

    async def rows(self, sql: str, *values: object) -> list[sqlite3.Row]:
        async with self._locked():
            if not (sql.lstrip().startswith("SELECT") or sql in ("BEGIN", "COMMIT")):
                await self._turn.take()
            try:
                return list(await self._connection.execute_fetchall(sql, [_as_parameter(value) for value in values]))
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
                    raise DiskFullError from error
                raise

    async def column(self, sql: str, *values: object) -> list[Any]:
        """Runs a statement that returns one column, and returns that column's values."""
        return [value for (value,) in await self.rows(sql, *values)]

    async def count(self, kind: type[Record], where: str, *values: object) -> int:
        return int((await self.column(f"SELECT count(*) FROM {kind.table} WHERE {where}", *values))[0])

    async def exists(self, kind: type[Record], where: str, *values: object) -> bool:
        return bool(await self.rows(f"SELECT 1 FROM {kind.table} WHERE {where} LIMIT 1", *values))

    async def select(self, kind: type[R], where: str, *values: object) -> list[R]:
        return _records(kind, await self.rows(f"SELECT * FROM {kind.table} WHERE {where}", *values))

    async def first(self, kind: type[R], where: str, *values: object) -> R | None:
        return next(iter(await self.select(kind, f"{where} LIMIT 1", *values)), None)

    async def insert(self, record: Record, *, replace: bool = False) -> None:
        fields = record.model_dump()
        verb = "REPLACE" if replace else "INSERT"
        marks = ", ".join("?" * len(fields))
        await self.rows(f"{verb} INTO {record.table} ({', '.join(fields)}) VALUES ({marks})", *fields.values())

    async def update(self, kind: type[R], where: str, /, *values: object, **changes: object) -> list[R]:
        """Sets columns, and returns the rows that it changed. A condition in `where` makes it a compare-and-set."""
        settings = ", ".join(f"{column} = ?" for column in changes)
        rows = await self.rows(
            f"UPDATE {kind.table} SET {settings} WHERE {where} RETURNING *", *changes.values(), *values
        )
        return _records(kind, rows)

    async def delete(self, kind: type[Record], where: str, *values: object) -> int:
        return len(await self.rows(f"DELETE FROM {kind.table} WHERE {where} RETURNING 1", *values))

    @asynccontextmanager
    async def transaction(self, *, write: bool = True) -> AsyncIterator[None]:
        """Makes all of this asyncio task's calls in the block take effect together. Other asyncio tasks wait."""
        if self._holds_lock():  # A transaction within another is simply part of the outer one.
            yield
            return
        async with self._locked():
            await self.rows("BEGIN IMMEDIATE" if write else "BEGIN")
            try:
                yield
                await self.rows("COMMIT")
            finally:
                if self._connection.in_transaction:
                    await self._connection.rollback()

    async def report_changes(self, on_changes: Callable[[Iterable[changes.Change]], None]) -> None:
        """Starts calling `on_changes` with what this connection has written, after each statement or transaction."""
        self._on_changes = on_changes

        def note_change(table: str, box_id: str | None, user_id: int | None) -> None:
            self._changes.setdefault(changes.Change(table, box_id, user_id))

        await self._connection.create_function(changes.REPORT, 3, note_change)
        for statement in changes.triggers():
            await self.rows(statement)

    async def watch_outside_writes(self, on_write: Callable[[], None]) -> None:
        """Calls `on_write` once at the start, and then whenever another connection has written to the database.

        Commands such as `hopd user` write from another process. SQLite reports that only when it is asked, so this
        polls.
        """
        last_version = None
        while True:
            version = (await self.rows("SELECT * FROM pragma_data_version"))[0][0]
            if version != last_version:
                last_version = version
                on_write()
            await anyio.sleep(_OUTSIDE_WRITE_INTERVAL)

    def _holds_lock(self) -> bool:
        return self._lock.locked() and self._lock.statistics().owner == anyio.get_current_task()

    @asynccontextmanager
    async def _locked(self) -> AsyncIterator[None]:
        """Gives the connection to one asyncio task at a time, so that none sees or joins another's transaction."""
        if self._holds_lock():
            yield
            return
        async with self._lock:
            try:
                # A statement runs in a thread and cannot be cancelled, so its caller must learn how it went.
                with anyio.CancelScope(shield=True):
                    yield
            finally:
                self._turn.give_up()
                if self._changes:
                    unreported = self._changes
                    self._changes = {}
                    self._on_changes(unreported)


def _records(kind: type[R], rows: list[sqlite3.Row]) -> list[R]:
    # Zipping is faster than dict(row), which would search the columns for each name.
    columns = rows[0].keys() if rows else []
    return [kind.model_validate(dict(zip(columns, row, strict=True))) for row in rows]


def _as_parameter(value: object) -> object:
    return json.dumps(value, default=BaseModel.model_dump) if isinstance(value, list | dict | BaseModel) else value


@asynccontextmanager
async def open_database(path: Path, migrations: tuple[tuple[str, ...], ...] = MIGRATIONS) -> AsyncIterator[Database]:
    """Opens the database, creating it if necessary, and brings its schema up to date."""
    if not path.exists():
        path.touch(mode=0o600)
    connection = await aiosqlite.connect(path, isolation_level=None, timeout=30)
    turn = WriteTurn(path)
    try:
        connection.row_factory = sqlite3.Row
        await connection.create_function(search.FUNCTION, -1, search.box_matches, deterministic=True)
        database = Database(connection, turn)
        try:
            await _migrate(database, path, migrations)
        except sqlite3.DatabaseError as error:
            raise unusable(path, error) from error
        yield database
    finally:
        turn.close()
        with anyio.CancelScope(shield=True):
            await connection.close()


def too_new(path: Path) -> HopdError:
    return HopdError(f"{path} was written by a newer release of hopd", "upgrade hopd; nothing has been changed")


def unusable(path: Path, cause: object) -> HopdError:
    return HopdError(f"{path} cannot be used: {cause}", "check its disk, or restore it from a backup")


async def _migrate(database: Database, path: Path, migrations: tuple[tuple[str, ...], ...]) -> None:
    async def version() -> int:
        return int((await database.rows("PRAGMA user_version"))[0][0])

    if await version() > len(migrations):
        raise too_new(path)
    for setting in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON", "secure_delete = FAST"):
        await database.rows(f"PRAGMA {setting}")
    if await version() < len(migrations):
        async with database.transaction():
            for step in migrations[await version() :]:
                for statement in step:
                    await database.rows(statement)
            await database.rows(f"PRAGMA user_version = {len(migrations)}")
