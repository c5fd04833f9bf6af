"""Queries for the steps of an upgrade that SQL cannot do, because they need the sealing key.

`fleet/upgrades.py` carries those steps out.
"""

from dataclasses import dataclass

from hopd.store.queries.base import Queries

# Each entry has a table, its masked column, its sealed column, the SQL for a row's box id, and a condition for the rows
# that may still be sent to a box.
_TYPED_TEXT = (
    ("tasks", "text", "sealed_text", "box_id", "1"),
    ("attempts", "prompt", "sealed_prompt", "box_id", "1"),
    ("attempts", "check_command", "sealed_check", "box_id", "1"),
    ("runs", "result", "sealed_result", "box_id", "outcome IS NULL AND out IS NOT NULL"),
    ("asks", "options", "sealed_options", "box_id", "1"),
    ("asks", "answer", "sealed_answer", "box_id", "1"),
    ("spans", "text", "sealed_text", "(SELECT box_id FROM sessions WHERE id = session_id)", "pending"),
)


@dataclass(frozen=True)
class UnsealedText:
    """A masked text that has no sealed original beside it."""

    table: str
    sealed_column: str
    rowid: int
    box_id: str
    masked: str
    is_a_list: bool
    """Whether `masked` is a list of texts as JSON, and not one text."""


class UpgradeQueries(Queries):
    async def pending(self) -> list[str]:
        return await self._db.column("SELECT name FROM pending_upgrades ORDER BY rowid")

    async def finish(self, name: str) -> None:
        await self._db.rows("DELETE FROM pending_upgrades WHERE name = ?", name)

    async def unsealed_texts(self, mask_start: str) -> list[UnsealedText]:
        """Returns the texts that contain a mask, and have no sealed original."""
        texts = []
        for table, masked, sealed, box_id_sql, is_wanted in _TYPED_TEXT:
            where = f"{sealed} IS NULL AND instr({masked}, ?) AND {is_wanted}"
            sql = f"SELECT rowid, {box_id_sql}, {masked} FROM {table} WHERE {where}"
            for rowid, box_id, text in await self._db.rows(sql, mask_start):
                texts.append(UnsealedText(table, sealed, rowid, box_id, text, is_a_list=masked == "options"))
        return texts

    async def seal_text(self, text: UnsealedText, sealed: bytes) -> None:
        await self._db.rows(f"UPDATE {text.table} SET {text.sealed_column} = ? WHERE rowid = ?", sealed, text.rowid)
