"""The standard input of an agent that takes messages while it works.

The agent exits only once its input is closed. That is done here and not by the daemon, so that a run can end while no
daemon is there.
"""

import asyncio
import re
from contextlib import closing, suppress

from box_guest.supervisor import tasks
from box_guest.supervisor.descriptors import Descriptor

_OVERLAP = 4096
"""How much of an unfinished line is searched again, together with the output that follows it."""


class JobInput:
    def __init__(self, pipe: int, task: str, end_of_a_turn: str) -> None:
        self._end_of_a_turn = re.compile(end_of_a_turn.encode())
        self._told: set[str] = set()
        self._receipts: list[re.Pattern[bytes]] = []
        """A pattern for each message that the agent has not yet taken."""
        self._unfinished_line = b""
        self._is_open = True
        self._unwritten: asyncio.Queue[str | None] = asyncio.Queue()
        self._unwritten.put_nowait(task)
        self._pipe = Descriptor(pipe)
        tasks.start(self._write())

    async def _write(self) -> None:
        with closing(self._pipe), suppress(OSError):
            while (text := await self._unwritten.get()) is not None:
                await self._pipe.write(text.encode(errors="replace"))

    def tell(self, message_id: str, text: str, receipt: str) -> bool:
        """Writes a message, unless it has been written before. Returns False if it comes too late."""
        if self._is_open and message_id not in self._told:
            self._told.add(message_id)
            self._receipts.append(re.compile(receipt.encode()))
            self._unwritten.put_nowait(text)
        return message_id in self._told

    def notice(self, output: bytes) -> None:
        """Closes the input if the output ends a turn, and no message is waiting for the next."""
        if not self._is_open:
            return
        lines = (self._unfinished_line + output).split(b"\n")
        self._unfinished_line = lines[-1][-_OVERLAP:]
        for line in lines:
            self._receipts = [receipt for receipt in self._receipts if not receipt.search(line)]
            if not self._receipts and self._end_of_a_turn.search(line):
                self._is_open = False
                self._unwritten.put_nowait(None)
                return

    def close(self) -> None:
        """Drops whatever is unwritten, for a job that has ended."""
        self._is_open = False
        self._unwritten.put_nowait(None)
        self._pipe.close()
