"""Stores what an attempt begins with in place of a save, and the records of each attempt's steps."""

from dataclasses import dataclass

import anyio

from box_guest.protocol.step_records import StepRecord, decode, encode
from hopd.fleet.saves.history import History
from hopd.fleet.saves.task_files import TaskFiles
from hopd.store.records import Box


@dataclass(frozen=True)
class SeedFiles:
    conversation: bytes
    """A tar of the agent's files, or no bytes for a new conversation."""
    records: list[StepRecord]
    """The records of the steps that the conversation already has."""
    base: bytes = b""
    """For a rewind, what `box-guest folder go-back` reads before those records."""


@dataclass
class Seeds:
    _files: TaskFiles

    async def write(self, box: Box, attempt: int, seed: SeedFiles) -> None:
        await self._files.write(box, f"{attempt}-seed-conversation", seed.conversation)
        await self._files.write(box, f"{attempt}-seed-steps", encode(seed.records))
        await self._files.write(box, f"{attempt}-seed-base", seed.base)

    async def read(self, box: Box, attempt: int) -> SeedFiles:
        return SeedFiles(
            await self._files.read(box, f"{attempt}-seed-conversation"),
            await self._records_in(box, f"{attempt}-seed-steps"),
            await self._files.read(box, f"{attempt}-seed-base"),
        )

    async def write_steps(self, box: Box, attempt: int, records: list[StepRecord]) -> None:
        await self._files.write(box, f"{attempt}-steps", encode(records))

    async def records_behind(self, box: Box, history: History, attempt: int) -> list[StepRecord]:
        """Returns the stored records of the steps in that attempt's lineage, oldest first."""
        records = []
        for number in reversed(history.lineage(attempt)):
            if history.attempts[number - 1].seed:
                records += await self._records_in(box, f"{number}-seed-steps")
            records += await self._records_in(box, f"{number}-steps")
        return records

    async def _records_in(self, box: Box, name: str) -> list[StepRecord]:
        if not self._files.has(box, name):
            return []
        return await anyio.to_thread.run_sync(decode, await self._files.read(box, name))
