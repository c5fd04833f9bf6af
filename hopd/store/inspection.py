"""Looks at a state folder without changing it, whichever release wrote it."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hopd.core.errors import HopdError, RefusedError
from hopd.store.database import too_new, unusable
from hopd.store.layout import Layout
from hopd.store.schema import MIGRATIONS
from hopd.store.sealing import (
    Place,
    Sealer,
    file_place,
    home_place,
    project_place,
    schedule_place,
    text_place,
    webhook_place,
)

_BY_BOX = "JOIN boxes ON boxes.id = box_id"
# The columns that hold text as it was typed, and how each table finds its box. Not every format has every column.
_TYPED_TEXT = (
    ("delegations", ("sealed_prompt", "sealed_check", "sealed_plan"), _BY_BOX),
    ("tasks", ("sealed_text", "sealed_plan"), _BY_BOX),
    ("attempts", ("sealed_prompt", "sealed_check"), _BY_BOX),
    ("runs", ("sealed_result",), _BY_BOX),
    ("messages", ("sealed_text",), _BY_BOX),
    ("asks", ("sealed_options", "sealed_answer"), _BY_BOX),
    ("spans", ("sealed_text",), f"JOIN sessions ON sessions.id = session_id {_BY_BOX}"),
)


class Cell(NamedTuple):
    table: str
    column: str
    rowid: int


@dataclass(frozen=True)
class Sealed:
    """A sealed value, which is in a table or in a file."""

    place: Place
    """The owner and name that the value is bound to, which are needed to open it."""
    content: bytes
    home: Cell | Path
    """The cell or the file in which the value is stored."""


@contextmanager
def reading(layout: Layout) -> Iterator[sqlite3.Connection]:
    """Opens the database for reading only. Refuses one that a newer release wrote."""
    try:
        with closing(sqlite3.connect(f"{layout.database.as_uri()}?mode=rw", uri=True, timeout=30)) as connection:
            connection.execute("PRAGMA query_only = ON")
            if version_of(connection) > len(MIGRATIONS):
                raise too_new(layout.database)
            yield connection
    except sqlite3.DatabaseError as error:
        raise unusable(layout.database, error) from error


def version_of(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def all_sealed(layout: Layout, connection: sqlite3.Connection) -> Iterator[Sealed]:
    """Yields every sealed value in the state folder, for any version of the schema up to this release's."""
    version = version_of(connection)
    if version == 0:
        return
    secret_tables = ("secrets", "retired_secrets") if version > 8 else ("secrets",)
    for table in secret_tables:
        rows = connection.execute(f"SELECT rowid, sealed, user_id, workspace, name FROM {table}").fetchall()
        for rowid, content, user_id, workspace, name in rows:
            yield Sealed((user_id, workspace, name), content, Cell(table, "sealed", rowid))
    if version > 1:
        for user_id, content in connection.execute("SELECT user_id, sealed FROM webhooks").fetchall():
            yield Sealed(webhook_place(user_id), content, Cell("webhooks", "sealed", user_id))
    if version > 3:
        sql = "SELECT rowid, sealed, user_id, workspace FROM home_contents"
        for rowid, content, user_id, workspace in connection.execute(sql).fetchall():
            yield Sealed(home_place(user_id, workspace), content, Cell("home_contents", "sealed", rowid))
    if version > 4:
        sql = "SELECT rowid, sealed, user_id, name FROM schedules"
        for rowid, content, user_id, name in connection.execute(sql).fetchall():
            yield Sealed(schedule_place(user_id, name), content, Cell("schedules", "sealed", rowid))
    if version > 9:
        sql = "SELECT rowid, sealed, user_id, name FROM projects"
        for rowid, content, user_id, name in connection.execute(sql).fetchall():
            yield Sealed(project_place(user_id, name), content, Cell("projects", "sealed", rowid))
    for table, columns, join in _TYPED_TEXT:
        present = {name for (name,) in connection.execute("SELECT name FROM pragma_table_info(?)", [table])}
        for column in columns:
            if column not in present:
                continue
            sql = f"SELECT {table}.rowid, {column}, boxes.user_id, boxes.id FROM {table} {join} WHERE length({column})"
            for rowid, content, user_id, box_id in connection.execute(sql).fetchall():
                yield Sealed(text_place(user_id, box_id), content, Cell(table, column, rowid))
    for user_id, box_id in connection.execute("SELECT user_id, id FROM boxes").fetchall():
        for path in layout.sealed_files(box_id):
            yield Sealed(file_place(user_id, box_id, path), path.read_bytes(), path)


def copy_database(layout: Layout, target: Path) -> None:
    """Copies the database as it is at one instant, even while a daemon writes to it."""
    with reading(layout) as source, closing(sqlite3.connect(target)) as copy:
        source.backup(copy)


def check_integrity(layout: Layout, name: Path) -> None:
    """Raises a HopdError if SQLite finds the database corrupt. `name` is what the error calls the database."""
    with reading(layout) as connection:
        verdict = connection.execute("PRAGMA quick_check").fetchone()[0]
        if verdict != "ok":
            raise unusable(name, verdict)


def count_users(layout: Layout) -> tuple[int, int]:
    """Returns the number of users who may log in, and the number of admins among them."""
    if format_of(layout) == 0:
        return 0, 0
    with reading(layout) as connection:
        users, admins = connection.execute(
            "SELECT count(*), total(admin) FROM users WHERE removed_at IS NULL"
        ).fetchone()
    return users, int(admins)


def check_access(layout: Layout) -> None:
    """Raises RefusedError if the state is another user's. SQLite would say only that it cannot open the file."""
    for path in (layout.root, layout.database):
        if os.path.exists(path) and path.stat().st_uid != os.geteuid() and not os.access(path, os.R_OK):
            owner = path.owner()
            raise RefusedError(f"{path} belongs to {owner}, and you may not read it", f"run this command as {owner}")


def format_of(layout: Layout) -> int:
    """Returns the version of the folder's schema, or 0 for a new folder.

    A folder that has lost its database is refused, because a fresh database would orphan all its files.
    """
    check_access(layout)
    version = 0
    if layout.database.exists():
        with reading(layout) as connection:
            version = version_of(connection)
    if version == 0 and layout.holds_work():
        raise HopdError(
            f"{layout.database} is missing or empty", "put it back, or restore a backup into an empty folder"
        )
    return version


def check_state(layout: Layout) -> None:
    """Raises a HopdError unless this release can open the state folder with the sealing key that is there.

    If nothing has been sealed, the key may be missing.
    """
    if format_of(layout) == 0:
        return
    failure = None
    with reading(layout) as connection:
        for item in all_sealed(layout, connection):
            sealer = Sealer(layout.sealing_key, create=False)
            try:
                sealer.open(item.content, item.place)
                return
            except HopdError as error:
                failure = failure or error
    if failure:
        raise failure
