"""Boxes on the nodes of a cluster: which nodes are lost, suspending the boxes of one that is drained, and moving."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import structlog

from hopd.drivers import Cluster, NoRoomError
from hopd.errors import HopdError, NotFoundError, RefusedError, host_faults
from hopd.fleet.boxes import Boxes, check_enterable
from hopd.fleet.changes import SCHEDULE
from hopd.fleet.machines import NODES, Say
from hopd.store.records import NOBODY, Box, State

log = structlog.get_logger()


@dataclass
class Nodes:
    boxes: Boxes

    def __post_init__(self) -> None:
        self._machines = self.boxes.machines
        self._database = self.boxes.database
        self._present: list[str] | None = None
        self._leaving: set[str] = set()

    async def recover(self) -> None:
        """A daemon may have been killed between moving a box's files and saying so."""
        if self._machines.cluster:
            for box in await self._database.select(Box, "state != ?", State.ARCHIVED):
                await self._machines.note_node(box)
            self._machines.background.keep_going(partial(self._keep_watch, self._machines.cluster))

    async def _keep_watch(self, cluster: Cluster) -> None:
        async for survey in cluster.surveys():
            self._machines.capacity.nodes = survey.nodes
            if (present := sorted(name for name, node in survey.nodes.items() if not node.lost)) != self._present:
                await self._note_present(present)
            for box_id in {folder.name for folder in survey.leaving} - self._leaving:
                if attendant := self._machines.attendants.get(box_id):
                    self._leaving.add(box_id)
                    self._machines.background.start(partial(self._see_off, attendant.box))

    async def _note_present(self, present: list[str]) -> None:
        lost = "(node != '' AND state != 'archived' AND node NOT IN (SELECT value FROM json_each(?1)))"
        await self._database.rows(f"UPDATE boxes SET node_lost = {lost} WHERE node_lost != {lost}", present)
        for name in set(self._present or ()) - set(present):
            log.warning("a node is lost", node=name)
        for name in set(present) - set(self._present or ()):
            log.info("a node is ready", node=name)
        self._present = present
        self.boxes.changes.announce(NODES, SCHEDULE)

    async def _has_run(self, box: Box) -> bool:
        return bool(await self._database.rows("SELECT 1 FROM runs WHERE box_id = ? AND outcome IS NULL", box.id))

    async def _see_off(self, box: Box) -> None:
        async def suspend(box: Box) -> None:
            working = self._machines.keeps_memory and await self._has_run(box)
            await self._database.update(Box, "id = ?", box.id, wake=box.always_on or working)
            await self._machines.suspend(box, f"to clear the node {box.node}")

        try:
            with suppress(NotFoundError):
                await (self.boxes.remove(box) if box.user_id == NOBODY else self.boxes.with_lock(box, suspend))
        except HopdError as error:
            log.warning("could not suspend a box, so its node will", box=box.id, cause=str(error))
        finally:
            self._leaving.discard(box.id)

    async def move(self, box: Box, node: str, say: Say) -> None:
        """A running box is suspended for the journey, and woken wherever that ends."""
        if not (cluster := self._machines.cluster):
            raise RefusedError("this daemon runs every box on its own host", "moving takes --driver nomad")

        async def move(box: Box) -> None:
            check_enterable(box)
            if not box.node:
                raise RefusedError(f"{box.name} has no disk on any node", f"resume {box.name} first")
            await cluster.check_move(spec := self._machines.spec(box), node)
            if node == box.node:
                return
            if was_running := box.id in self._machines.attendants:
                if not self._machines.keeps_memory and await self._has_run(box):
                    raise RefusedError(f"a move would end {box.name}'s run", f"wait {box.name}, or stop {box.name}")
                await self._database.update(Box, "id = ?", box.id, wake=True)
                await self._machines.suspend(box, "for a move")
            loss = "; it keeps its disk, but not its processes" * (was_running and not self._machines.keeps_memory)
            say(f"moving {box.name} from {box.node} to {node}{loss}")
            try:
                with host_faults(f"{box.name} could not be moved"):
                    await cluster.move(spec, node)
            finally:
                box = await self._machines.note_node(box)
            log.info("moved a box", box=box.id, name=box.name, node=node)
            if was_running:
                try:
                    await self.boxes.run_held(box)
                except NoRoomError as error:
                    say(f"{box.name} will wake when it can: {error.message}")

        await self.boxes.with_lock(box, move)
