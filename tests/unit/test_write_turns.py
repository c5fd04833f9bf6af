"""No write of one connection may fall within another's commit and checkpoint."""

import anyio
import pytest

from hopd.store.database import open_database
from hopd.store.write_turns import as_the_only_writer

pytestmark = pytest.mark.anyio
STEPS = (("CREATE TABLE notes (text)",),)


async def test_a_write_waits_for_another_processs_turn_and_a_read_does_not(tmp_path):
    async with open_database(tmp_path / "db", STEPS) as reader, open_database(tmp_path / "db", STEPS) as writer:
        async with anyio.create_task_group() as group:
            with as_the_only_writer(tmp_path / "db"):
                group.start_soon(writer.rows, "INSERT INTO notes VALUES ('one')")
                for _ in range(200):
                    async with reader.transaction(write=False):
                        assert await reader.column("SELECT text FROM notes") == []
        assert await reader.column("SELECT text FROM notes") == ["one"]


async def test_the_turn_lasts_until_the_commit_and_its_checkpoint_have_returned(tmp_path, monkeypatch):
    async with open_database(tmp_path / "db", STEPS) as first, open_database(tmp_path / "db", STEPS) as second:
        execute = first._connection.execute_fetchall
        was_free = []

        async def execute_and_look(sql, values):
            rows = await execute(sql, values)
            was_free.append(second._turn._try_to_take())
            return rows

        monkeypatch.setattr(first._connection, "execute_fetchall", execute_and_look)
        await first.rows("INSERT INTO notes VALUES ('alone')")
        async with first.transaction():
            await first.rows("INSERT INTO notes VALUES ('in a transaction')")
        assert was_free == [False] * 4 and second._turn._try_to_take()
