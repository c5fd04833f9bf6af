"""Having Nomad run a job, reaching its task, and learning what became of one that is silent."""

import json
import math
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import anyio

from hopd.drivers.cluster import NoRoomError, OutOfReachError
from hopd.drivers.nomad.api import DeniedError, Nomad
from hopd.drivers.nomad.credentials import Credentials
from hopd.drivers.nomad.jobs import Needs, ending_of, job_for, obstacle_in
from hopd.drivers.nomad.roster import Roster
from hopd.drivers.nomad.switchboard import Line, Switchboard
from hopd.drivers.nomad.tunnel import VERSION
from hopd.drivers.protocol import DriverError
from hopd.tasks import until

_PLACING_PATIENCE = 60
_DIALLING_PATIENCE = 90
# Nomad counts a stopped job's room as free only once its node has said that the task is gone.
_FREEING = 4
_GLANCE = 0.2
_FIRST_LOOK, _LONGEST_LOOK = 0.5, 5


@dataclass
class Dispatch:
    nomad: Nomad
    roster: Roster
    credentials: Credentials
    switchboard: Switchboard
    address: tuple[str, int]

    def __post_init__(self) -> None:
        self._freed_by = -math.inf
        self._placing = anyio.Lock()

    def new_name(self, kind: str) -> str:
        return f"{self.credentials.job_prefix}{kind}-{secrets.token_hex(4)}"

    def _job(self, name: str, needs: Needs) -> dict[str, Any]:
        briefing = {"dial": self.address, "daemon": self.credentials.certificate, "own": self.credentials.issue(name)}
        return {"Job": job_for(name, needs, json.dumps(briefing)) | {"Namespace": self.nomad.access.scope["namespace"]}}

    async def rehearse(self, needs: Needs) -> None:
        """Raises NoRoomError. A plan leaves nothing behind in Nomad, so a queue can ask often."""
        name = self.new_name("plan")
        while obstacle := obstacle_in(await self.nomad.ask("POST", f"job/{name}/plan", self._job(name, needs)) or {}):
            if anyio.current_time() > self._freed_by:
                raise _no_room(needs, obstacle)
            await anyio.sleep(_GLANCE)

    async def submit(self, name: str, needs: Needs) -> Line:
        """Returns once the job has a node. The caller stops the job, even if this raises."""
        async with self._placing:
            if needs.node:
                self.roster.check(needs.node)
            return await self._submit(name, needs)

    async def _submit(self, name: str, needs: Needs) -> Line:
        with anyio.move_on_after(_PLACING_PATIENCE):
            path, index = f"evaluation/{(await self.nomad.ask('POST', 'jobs', self._job(name, needs)))['EvalID']}", "0"
            evaluation = None
            while not evaluation or evaluation["Status"] == "pending":
                evaluation, index = await self.nomad.after(index, path)
            for allocation in await self.nomad.ask("GET", f"job/{name}/allocations") or ():
                self.switchboard.expect(line := Line(name, allocation["ID"], allocation["NodeName"]))
                return line
            raise _no_room(needs, obstacle_in(evaluation) or evaluation.get("StatusDescription") or "no reason given")
        raise OutOfReachError(f"Nomad placed no job within {_PLACING_PATIENCE}s", "check its servers")

    async def submit_though_drained(self, name: str, node: str) -> Line:
        """Nomad starts nothing on a drained node, so it is made eligible for as long as it takes to place one chore.

        No other job of this daemon's can be placed meanwhile.
        """
        async with self._placing:
            path = f"node/{self.roster.nodes[node]['ID']}/eligibility"
            with anyio.CancelScope(shield=True):
                try:
                    await self.nomad.ask("POST", path, {"Eligibility": "eligible"})
                except DeniedError:
                    raise DriverError(
                        f"the node {node} is drained, and the daemon's token may not open it to fetch files",
                        "ask the operator to make it eligible, or to let the token write to nodes",
                    ) from None
                try:
                    line = await self._submit(name, Needs(node))
                finally:
                    await self.nomad.ask("POST", path, {"Eligibility": "ineligible"})
                    await self.roster.refresh()
            return line

    async def stop(self, name: str) -> None:
        """Nomad collects the job in time. Were it purged, a drain that was waiting for it would never finish."""
        self.switchboard.forget(name)
        await self.nomad.ask("DELETE", f"job/{name}")

    def expect_room(self) -> None:
        self._freed_by = anyio.current_time() + _FREEING

    async def ending(self, line: Line) -> tuple[int | None, str] | None:
        """None unless the task is over for certain. On a lost node it may well be running."""
        with suppress(DriverError):
            listed = await self.nomad.ask("GET", f"job/{line.job}/allocations") or ()
            allocation = next((it for it in listed if it["ID"] == line.allocation), {"ClientStatus": "gone"})
            status = allocation["ClientStatus"]
            if status in ("complete", "failed") or (status in ("lost", "gone") and not self.roster.is_lost(line.node)):
                return None if line.link else ending_of(allocation)
        return None

    async def link_or_ending(self, line: Line) -> tuple[int | None, str] | None:
        """None once the task is connected. Nomad is asked only about tasks that are not."""
        pause = _FIRST_LOOK
        async with until(line.wait_for_link):
            while True:
                await anyio.sleep(pause)
                if not self.roster.is_lost(line.node) and (ending := await self.ending(line)):
                    return ending
                pause = min(pause * 1.5, _LONGEST_LOOK)
        return None

    async def reach(self, line: Line) -> None:
        """Waits for a task that has just been placed."""

        async def lost() -> None:
            while not self.roster.is_lost(line.node):
                await self.roster.changed.wait()

        with anyio.move_on_after(_DIALLING_PATIENCE):
            async with until(lost):
                if ending := await self.link_or_ending(line):
                    raise DriverError(
                        f"hopd's task on the node {line.node} ended at once ({ending[1]})",
                        "check that node's hopd_command, and that Nomad may run it there",
                    )
        if not line.link:
            self.roster.check(line.node)
            raise DriverError(
                f"the node {line.node} did not dial the daemon at {self.address[0]}:{self.address[1]}",
                "check --node-listen and --node-address, and any firewall between them",
            )
        if line.version != VERSION:
            raise DriverError(f"the node {line.node} has another release of hopd", "install the daemon's there")

    @asynccontextmanager
    async def chore(self, node: str, *, though_drained: bool = False) -> AsyncIterator[Line]:
        """A task on that node, for the length of the block."""
        name = self.new_name("chore")
        self.roster.check(node, drained_will_do=though_drained)
        try:
            if self.roster.is_open(node):
                await self.rehearse(Needs(node))
                line = await self.submit(name, Needs(node))
            else:
                line = await self.submit_though_drained(name, node)
            await self.reach(line)
            yield line
        finally:
            self.expect_room()
            # If this fails, the task ends by itself for want of a daemon.
            with anyio.move_on_after(_FREEING, shield=True), suppress(DriverError):
                await self.stop(name)

    async def stop_all(self, prefix: str) -> None:
        for job in await self.nomad.ask("GET", "jobs", prefix=prefix) or ():
            if not job["Stop"]:
                await self.stop(job["ID"])


def _no_room(needs: Needs, obstacle: str) -> NoRoomError:
    return NoRoomError(
        f"there is no room {f'on the node {needs.node}' if needs.node else 'in the cluster'}; Nomad says: {obstacle}",
        "wait, suspend a box, or move this one" if needs.node else "wait, suspend a box, or choose a smaller size",
    )
