"""What an upgrade has left to do that SQL cannot, because it needs the sealing key. See `fleet/upgrades.py`."""

from dataclasses import dataclass

from hopd.store.queries.base import Queries

# Each table, its masked column and its sealed one, how a row finds its box, and which rows may still be sent to a box.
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
    table: str
    sealed_column: str
    rowid: int
    box_id: str
    masked: str
    is_a_list: bool
    """If so, `masked` is a list of texts as JSON."""


class UpgradeQueries(Queries):
    async def pending(self) -> list[str]:
        return await self._db.column("SELECT name FROM pending_upgrades ORDER BY rowid")

    async def finish(self, name: str) -> None:
        await self._db.rows("DELETE FROM pending_upgrades WHERE name = ?", name)

    async def unsealed_texts(self, mask_start: str) -> list[UnsealedText]:
        """Those that have a mask, and no sealed original."""
        found = []
        for table, masked, sealed, box_id, is_wanted in _TYPED_TEXT:
            where = f"{sealed} IS NULL AND instr({masked}, ?) AND {is_wanted}"
            for row in await self._db.rows(f"SELECT rowid, {box_id}, {masked} FROM {table} WHERE {where}", mask_start):
                found.append(UnsealedText(table, sealed, row[0], row[1], row[2], is_a_list=masked == "options"))
        return found

    async def seal_text(self, text: UnsealedText, sealed: bytes) -> None:
        await self._db.rows(f"UPDATE {text.table} SET {text.sealed_column} = ? WHERE rowid = ?", sealed, text.rowid)
