"""Changes the sealing key.

A rotation can be cut short anywhere: until the last step both keys are there, and a value under either can be opened.
"""

import sqlite3
from contextlib import closing
from datetime import datetime
from pathlib import Path

from hopd.core.errors import HopdError
from hopd.store.inspection import Cell, Sealed, all_sealed, check_state, reading
from hopd.store.layout import Layout
from hopd.store.sealing import Sealer, successor_of
from hopd.store.write_turns import as_the_only_writer
from hopd.system.files import sync, write_atomically


def rotate_key(layout: Layout) -> tuple[int, Path]:
    """Seals everything under a new key. No daemon may be running.

    Returns how many values were sealed anew, and the path where the old key is kept.
    """
    check_state(layout)
    # These two calls only create the key files that are missing. The sealer below then has both keys.
    Sealer(layout.sealing_key, create=True)
    Sealer(successor_of(layout.sealing_key), create=True)
    sealer = Sealer(layout.sealing_key, create=False)
    count = 0
    with as_the_only_writer(layout.database), closing(sqlite3.connect(layout.database, timeout=30)) as connection:
        with connection:
            for item in all_sealed(layout, connection):
                count += 1
                content = sealer.seal(sealer.open(item.content, item.place), item.place)
                if isinstance(item.home, Path):
                    write_atomically(item.home, content)
                else:
                    _write(connection, item.home, content)
        # Rewrite the file and empty the log, so that no copy under the old key is left in a free page or in the log.
        connection.execute("VACUUM")
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    retired = layout.sealing_key.with_suffix(datetime.now().strftime(".key.until-%Y%m%dT%H%M%S.%f"))
    write_atomically(retired, layout.sealing_key.read_bytes(), replace=False)
    successor_of(layout.sealing_key).replace(layout.sealing_key)
    sync(layout.root)
    return count, retired


def drop_unopenable(layout: Layout) -> list[Sealed]:
    """Drops the sealed values that cannot be opened because their key is lost, and returns where they were.

    Values that still open are kept.
    """
    with reading(layout):
        pass  # Opening the database refuses one that is unusable or too new, before anything is changed.
    try:
        sealer = Sealer(layout.sealing_key, create=True)
    except HopdError:
        layout.sealing_key.rename(layout.sealing_key.with_suffix(".damaged"))
        sealer = Sealer(layout.sealing_key, create=True)
    dropped = []
    with (
        as_the_only_writer(layout.database),
        closing(sqlite3.connect(layout.database, timeout=30)) as connection,
        connection,
    ):
        connection.execute("PRAGMA foreign_keys = ON")
        for item in all_sealed(layout, connection):
            try:
                sealer.open(item.content, item.place)
            except HopdError:
                dropped.append(Sealed(item.place, b"", item.home))
                if isinstance(item.home, Path):
                    item.home.unlink()
                elif item.home.column == "sealed":
                    connection.execute(f"DELETE FROM {item.home.table} WHERE rowid = ?", (item.home.rowid,))
                else:
                    # The cell is emptied rather than made NULL, so that the masked text is never run in its place.
                    _write(connection, item.home, b"")
    return dropped


def _write(connection: sqlite3.Connection, cell: Cell, content: bytes) -> None:
    connection.execute(f"UPDATE {cell.table} SET {cell.column} = ? WHERE rowid = ?", (content, cell.rowid))
