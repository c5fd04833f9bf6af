"""Boxes on the nodes of a cluster: records lost nodes, clears the nodes that are drained, and moves boxes."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import structlog

from hopd.core.concurrency import Background
from hopd.core.errors import HopdError, NotFoundError, RefusedError, host_faults
from hopd.drivers import NoRoomError, Survey
from hopd.fleet.base.events import NODES, Events, Topic
from hopd.fleet.base.progress import Progress
from hopd.fleet.boxes.lifecycle import BoxLifecycle, check_enterable
from hopd.fleet.machines.manager import Machines
from hopd.fleet.machines.placement import Placement
from hopd.store.queries import Store
from hopd.store.records import NOBODY, Box

log = structlog.get_logger()


@dataclass
class Nodes:
    _store: Store
    _machines: Machines
    _placement: Placement
    _lifecycle: BoxLifecycle
    _events: Events
    _background: Background

    def __post_init__(self) -> None:
        self._present: list[str] | None = None
        """The sorted names of the nodes that are not lost, as last recorded. None before the first survey."""
        self._leaving: set[str] = set()
        """The ids of the boxes that are being cleared off their nodes."""

    async def recover(self) -> None:
        """Corrects the record of where each box is, and starts following the nodes."""
        await self._placement.recover()
        self._background.start_with_retry(partial(self._placement.follow_nodes, self._on_survey))

    async def _on_survey(self, survey: Survey) -> None:
        present = sorted(name for name, node in survey.nodes.items() if not node.lost)
        if present != self._present:
            await self._record_present(present)
        for box_id in {folder.name for folder in survey.leaving} - self._leaving:
            if running := self._machines.running.get(box_id):
                self._leaving.add(box_id)
                self._background.start(partial(self._drain, running.box))

    async def _record_present(self, present: list[str]) -> None:
        await self._store.boxes.mark_lost_nodes(present)
        for name in set(self._present or ()) - set(present):
            log.warning("a node is lost", node=name)
        for name in set(present) - set(self._present or ()):
            log.info("a node is ready", node=name)
        self._present = present
        self._events.publish(NODES, Topic.schedule())

    async def _drain(self, box: Box) -> None:
        """Clears a box off a node that is being drained. A spare is removed, and any other box is suspended."""

        async def suspend(box: Box) -> None:
            working = self._machines.keeps_memory and await self._store.work.is_busy(box.id)
            await self._lifecycle.suspend_locked(box, f"to clear the node {box.node}", wake=box.always_on or working)

        try:
            with suppress(NotFoundError):
                if box.user_id == NOBODY:
                    await self._lifecycle.remove(box)
                else:
                    await self._lifecycle.with_lock(box, suspend)
        except HopdError as error:
            log.warning("could not suspend a box, so its node will", box=box.id, cause=str(error))
        finally:
            self._leaving.discard(box.id)

    async def move(self, box: Box, node: str, progress: Progress) -> None:
        """Moves the box to another node. A running box is suspended first, and woken on whichever node then has it."""
        cluster = self._placement.cluster_for_move()

        async def move(box: Box) -> None:
            check_enterable(box)
            if not box.node:
                raise RefusedError(f"{box.name} has no disk on any node", f"resume {box.name} first")
            spec = self._machines.spec(box)
            await cluster.check_move(spec, node)
            if node == box.node:
                return
            was_running = box.id in self._machines.running
            if was_running:
                if not self._machines.keeps_memory and await self._store.work.is_busy(box.id):
                    raise RefusedError(f"a move would end {box.name}'s run", f"wait {box.name}, or stop {box.name}")
                await self._lifecycle.suspend_locked(box, "for a move", wake=True)
            loses_processes = was_running and not self._machines.keeps_memory
            loss = "; it keeps its disk, but not its processes" if loses_processes else ""
            progress(f"moving {box.name} from {box.node} to {node}{loss}")
            try:
                with host_faults(f"{box.name} could not be moved"):
                    await cluster.move(spec, node)
            finally:
                box = await self._placement.record_node(box)
            log.info("moved a box", box=box.id, name=box.name, node=node)
            if was_running:
                try:
                    await self._lifecycle.start_locked(box)
                except NoRoomError as error:
                    progress(f"{box.name} will wake when it can: {error.message}")

        await self._lifecycle.with_lock(box, move)
