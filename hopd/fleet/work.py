"""What an owner does with a box's work, whether that is a run, a delegation or a session."""

import secrets
from dataclasses import dataclass

import anyio

from hopd.errors import NotFoundError, RefusedError, TimedOutError
from hopd.fleet.boxes import check_enterable
from hopd.fleet.commands import Captured, capture
from hopd.fleet.delegations import Delegations
from hopd.fleet.machines import Say
from hopd.fleet.runs import SHELL, RunRequest
from hopd.fleet.sessions import Sessions
from hopd.store.records import Box, Run, Session

GO_ON = "Continue from where you stopped."
_BUSY = """
SELECT box_id FROM runs WHERE outcome IS NULL AND box_id IN (SELECT value FROM json_each(?1))
UNION SELECT box_id FROM delegations WHERE phase != 'finished' AND box_id IN (SELECT value FROM json_each(?1))
"""


@dataclass
class Work:
    delegations: Delegations
    sessions: Sessions

    def __post_init__(self) -> None:
        self._boxes, self._runs = self.sessions.boxes, self.sessions.runs

    async def wait(self, boxes: list[Box], timeout: float | None = None) -> None:
        """Until none of them has work under way. Raises TimedOutError."""
        ids = [box.id for box in boxes]
        with anyio.move_on_after(timeout):
            async for _ in self._boxes.changes.glances():
                if not await self._boxes.database.rows(_BUSY, ids) and self.sessions.at_work.isdisjoint(ids):
                    return
        raise TimedOutError("they are still at work", "wait again")

    async def wait_for_start(self, box: Box) -> None:
        """Until a delegated task has its run, or will never have one."""
        its_run = (
            "SELECT 1 FROM runs WHERE runs.box_id = it.box_id AND runs.key = 'delegated ' || it.attempt AND launched"
        )
        sql = f"SELECT 1 FROM delegations AS it WHERE box_id = ? AND phase != 'finished' AND NOT EXISTS ({its_run})"
        async for _ in self._boxes.changes.glances():
            if not await self._boxes.database.rows(sql, box.id):
                return

    async def stop(self, box: Box) -> list[Run]:
        """What a delegated run had done is saved, as at any other end."""
        delegated = await self.delegations.cancel(box)
        stopped = await self._runs.stop(box)
        if not stopped and not delegated:
            raise NotFoundError(f"{box.name} has no run under way", f"to remove the box itself, use rm {box.name}")
        if delegated:
            await self.wait([box])
        return stopped

    async def go_on(self, box: Box, text: str | None, say: Say) -> None:
        """Picks up the latest run's conversation."""
        check_enterable(box)
        database, prompt = self._boxes.database, text or GO_ON
        where = "box_id = ? AND agent != ? ORDER BY number DESC"
        run = await database.first(Run, where, box.id, SHELL)
        if run and run.outcome is None:
            raise RefusedError(f"{box.name} is still at work", f"wait {box.name}")
        if run is None or run.conversation is None:
            raise NotFoundError(f"{box.name} has no conversation to go on with", "start one with box-guest agent")
        self._runs.check_can_run(box)
        if session := await database.first(Session, "id = ?", run.session_id):
            return await self.sessions.send(session, prompt)
        if run.role == "delegated":
            return await self.delegations.go_on(box, prompt)
        await self._boxes.resume(box, say)
        folder = await self.sessions.folders.describe(box, run.options.cwd)
        key, conversation = secrets.token_hex(12), run.conversation
        await self._runs.start(
            box, RunRequest(key, prompt, run.options, folder.instructions, out=run.out, conversation=conversation)
        )
        return None

    async def execute(self, box: Box, argv: list[str], stdin: bytes, timeout: float | None, limit: int) -> Captured:
        """Wakes the box, and runs a command to its end."""
        with self._boxes.activity[box.id].during("client"):
            await self._boxes.resume(box)
            env = self._runs.secrets.environment(box)
            return await capture(self._boxes.machines, box, argv, env, stdin=stdin, timeout=timeout, limit=limit)
