"""Where boxes run: on the daemon's own host, or on the nodes of a cluster.

`Placement` covers everything in which the two differ. One implementation is chosen when the fleet is built, and the
rest of the fleet calls it without asking which it is.
"""

import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from box_guest.protocol.requests import LinkToBox
from hopd.api.vocabulary import State
from hopd.core.concurrency import until
from hopd.core.errors import HopdError, RefusedError, UnavailableError, host_faults
from hopd.drivers import BoxSpec, Cluster, NoRoomError, OutOfReachError, Survey
from hopd.fleet.base.events import NODES, Events
from hopd.fleet.machines.capacity import ClusterCapacity, HostCapacity
from hopd.fleet.machines.running_machine import RunningMachine
from hopd.store.queries import Store
from hopd.store.records import Box
from hopd.system.files import make_folder, remove_tree

WithLock = Callable[[Box, Callable[[Box], Awaitable[None]]], Awaitable[None]]
"""Runs some work under a box's lock, and gives it the box's current record."""
SurveyHandler = Callable[[Survey], Awaitable[None]]

_CLUSTER_BOOTS = 32


class Placement(Protocol):
    on_cluster: bool
    """Whether boxes have nodes that a user should be shown."""
    uses_templates: bool
    """Whether new boxes may be copied from a template."""
    uses_host_memory: bool
    """Whether boxes take their memory from the daemon's own host."""

    def boots_at_once(self) -> int:
        """Returns how many machines of tasks may be booting at the same time."""

    def has_spare_room(self, size: str) -> bool:
        """Returns whether a box of this size is known to fit without taking room from any other."""

    async def reserve(self, box: Box, saved: Path | None = None) -> None:
        """Holds room for the box, beside the saved copy that it is to be made from, if any. Raises NoRoomError."""

    async def reserve_queued(self, box: Box, saved: Path | None, with_lock: WithLock) -> None:
        """Holds room for a queued box, whose lock the caller does not hold. Raises only what holds up the queue."""

    def cancel_start(self, box: Box) -> None:
        """Gives back whatever the driver holds for a start that will not happen."""

    async def prepare_folder(self, box: Box, saved: Path | None) -> None:
        """Makes the folder of a box that has never run, ready for the driver to fill."""

    async def discard_saved(self, folder: Path) -> None:
        """Frees whatever a saved copy holds outside its folder."""

    async def record_node(self, box: Box) -> Box:
        """Stores which node has the box's files, and returns the box's record."""

    def check_node(self, box: Box) -> None:
        """Raises OutOfReachError if the box's node is lost."""

    def check_files_are_known(self, box: Box) -> None:
        """Raises UnavailableError if the box has files on a node, but its folder has lost the record of them."""

    def is_out_of_reach(self, folder: Path) -> bool:
        """Returns whether the files of this box or saved copy are on a node that is lost."""

    async def wait_for_link(self, running: RunningMachine) -> LinkToBox:
        """Waits for the machine's link. Raises OutOfReachError if its node is lost meanwhile."""

    def cluster_for_move(self) -> Cluster:
        """Returns the driver that moves boxes between nodes. Raises RefusedError if there are no nodes."""

    async def recover(self) -> None:
        """Corrects each box's recorded node when the daemon starts."""

    async def follow_nodes(self, on_survey: SurveyHandler) -> None:
        """Awaits `on_survey` with the nodes' state, and again after each change. Returns if there are no nodes."""


@dataclass
class HostPlacement:
    """Runs every box on the daemon's own host. There are no nodes, so the methods about them do nothing."""

    _capacity: HostCapacity
    _spec: Callable[[Box], BoxSpec]

    on_cluster = False
    uses_templates = True
    uses_host_memory = True

    def boots_at_once(self) -> int:
        # More boots at once than the host has cores for would only make each one slow enough to time out.
        return 2 * (os.cpu_count() or 1)

    def has_spare_room(self, size: str) -> bool:
        return self._capacity.fits(size)

    async def reserve(self, box: Box, saved: Path | None = None) -> None:
        await self._capacity.reserve(box)

    async def reserve_queued(self, box: Box, saved: Path | None, with_lock: WithLock) -> None:
        await self._capacity.reserve(box)

    def cancel_start(self, box: Box) -> None:
        pass

    async def prepare_folder(self, box: Box, saved: Path | None) -> None:
        folder = self._spec(box).folder
        await remove_tree(folder)
        make_folder(folder)

    async def discard_saved(self, folder: Path) -> None:
        pass

    async def record_node(self, box: Box) -> Box:
        return box

    def check_node(self, box: Box) -> None:
        pass

    def check_files_are_known(self, box: Box) -> None:
        pass

    def is_out_of_reach(self, folder: Path) -> bool:
        return False

    async def wait_for_link(self, running: RunningMachine) -> LinkToBox:
        return await running.wait_for_link()

    def cluster_for_move(self) -> Cluster:
        raise RefusedError("this daemon runs every box on its own host", "moving takes --driver nomad")

    async def recover(self) -> None:
        pass

    async def follow_nodes(self, on_survey: SurveyHandler) -> None:
        pass


@dataclass
class ClusterPlacement:
    """Runs boxes on the nodes of a cluster, whose scheduler says where there is room."""

    _cluster: Cluster
    _capacity: ClusterCapacity
    _store: Store
    _events: Events
    _spec: Callable[[Box], BoxSpec]

    on_cluster = True
    uses_templates = False  # A template would draw every new box to the node that had it.
    uses_host_memory = False

    def boots_at_once(self) -> int:
        return _CLUSTER_BOOTS

    def has_spare_room(self, size: str) -> bool:
        return False  # Only the scheduler knows.

    async def reserve(self, box: Box, saved: Path | None = None) -> None:
        spec = self._spec(box)
        with host_faults(f"{box.name} could not be placed"):
            make_folder(spec.folder)
            node = self._cluster.node_of(saved or spec.folder)
            await self._capacity.place(box, node, partial(self._cluster.place, spec, saved))

    async def reserve_queued(self, box: Box, saved: Path | None, with_lock: WithLock) -> None:
        """Raises only for a lack of room. Any other error is left for the task's runner, which meets it again."""

        async def reserve_if_queued(current: Box) -> None:
            if current.state is State.QUEUED:
                await self.reserve(current, saved)

        try:
            await with_lock(box, reserve_if_queued)
        except HopdError as error:
            only_its_node_is_away = saved is not None and isinstance(error, OutOfReachError)
            if isinstance(error, NoRoomError) and not only_its_node_is_away:
                raise

    def cancel_start(self, box: Box) -> None:
        self._cluster.unplace(self._spec(box))

    async def prepare_folder(self, box: Box, saved: Path | None) -> None:
        # An existing folder is kept, since it may record a placement that was made for the box.
        await self.reserve(box, saved)

    async def discard_saved(self, folder: Path) -> None:
        await self._cluster.discard(folder)

    async def record_node(self, box: Box) -> Box:
        node = self._cluster.node_of(self._spec(box).folder)
        if node and node != box.node:
            return await self._store.boxes.set_node(box.id, node, lost=self._capacity.is_lost(node)) or box
        return box

    def check_node(self, box: Box) -> None:
        if self._capacity.is_lost(box.node):
            raise _node_is_lost(box)

    def check_files_are_known(self, box: Box) -> None:
        folder = self._spec(box).folder
        if box.node and not self._cluster.node_of(folder):
            raise UnavailableError(f"the record of {box.name}'s files on {box.node} is gone", f"put back {folder}")

    def is_out_of_reach(self, folder: Path) -> bool:
        return self._capacity.is_lost(self._cluster.node_of(folder))

    async def wait_for_link(self, running: RunningMachine) -> LinkToBox:
        async def wait_until_lost() -> None:
            while not self._capacity.is_lost(running.box.node):
                await self._events.watch(NODES).wait()

        async with until(wait_until_lost):
            return await running.wait_for_link()
        raise _node_is_lost(running.box)

    def cluster_for_move(self) -> Cluster:
        return self._cluster

    async def recover(self) -> None:
        # A daemon may have been killed between moving a box's files and recording where they are.
        for box in await self._store.boxes.unarchived():
            await self.record_node(box)

    async def follow_nodes(self, on_survey: SurveyHandler) -> None:
        async for survey in self._cluster.surveys():
            self._capacity.nodes = survey.nodes
            await on_survey(survey)


def _node_is_lost(box: Box) -> OutOfReachError:
    return OutOfReachError(
        f"{box.name} is on the node {box.node}, which is lost", "the box is kept; try again when the node is back"
    )
