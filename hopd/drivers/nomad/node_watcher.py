"""Tracks the cluster's nodes with blocking queries to Nomad."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import anyio
import structlog

from hopd.drivers.cluster import Node, OutOfReachError, Survey
from hopd.drivers.nomad.api import Nomad
from hopd.drivers.nomad.jobs import overhead_mb
from hopd.drivers.protocol import DriverError

log = structlog.get_logger()
_RETRY_INTERVAL = 2
_REFRESH_INTERVAL = 0.1


class NodeWatcher:
    def __init__(self, nomad: Nomad, node_driver: str) -> None:
        self._nomad = nomad
        self._node_driver = node_driver
        self._index = "0"
        self._leaving: set[Path] = set()
        self.nodes: dict[str, dict[str, Any]] = {}
        self.changed = asyncio.Event()
        """An event that is set at the next change, and then replaced by a new one."""

    def _notify(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    async def refresh(self, since: str = "0") -> None:
        """Fetches the list of nodes. If `since` is an earlier list's index, this first waits for a change."""
        listed, index = await self._nomad.blocking_query(since, "nodes", resources="true")
        if not isinstance(listed, list):
            raise DriverError(f"{self._nomad.access.address} does not answer as Nomad does", "check NOMAD_ADDR")
        # A reinstalled node is listed twice for a while. Prefer the entry that is ready, and then the newest.
        ranked = sorted(listed, key=lambda node: (node["Status"] == "ready", node["CreateIndex"]))
        self.nodes = {node["Name"]: node for node in ranked}
        self._index = index
        self._notify()

    async def follow(self) -> None:
        """Keeps the list of nodes current until it is cancelled. A failure that repeats is logged only once."""
        last_error = ""
        while True:
            try:
                await self.refresh(self._index)
                last_error = ""
            except DriverError as error:
                if error.message != last_error:
                    last_error = error.message
                    log.warning("running boxes go on, but none can start", cause=str(error))
                self._index = "0"
            await anyio.sleep(_RETRY_INTERVAL if last_error else _REFRESH_INTERVAL)

    def is_lost(self, name: str) -> bool:
        return name not in self.nodes or self.nodes[name]["Status"] != "ready"

    def is_eligible(self, name: str) -> bool:
        return not self.is_lost(name) and self.nodes[name]["SchedulingEligibility"] == "eligible"

    def check(self, name: str, *, allow_drained: bool = False) -> None:
        """Raises OutOfReachError if the node is lost or being drained, or is drained and that is not allowed."""
        if self.is_lost(name):
            raise OutOfReachError(f"the node {name} is lost", "what is on it is kept; try again when it is back")
        if self.nodes[name]["Drain"]:
            raise OutOfReachError(f"the node {name} is being drained", "try again when that is done")
        if not (allow_drained or self.is_eligible(name)):
            raise OutOfReachError(
                f"the node {name} is drained, and takes no work",
                "take a box off it with move BOX NODE, or ask the operator to make it eligible",
            )

    def set_leaving(self, folder: Path, leaving: bool) -> None:
        """Records whether the node of the box in this folder wants the box suspended."""
        was_leaving = folder in self._leaving
        if leaving == was_leaving:
            return
        if leaving:
            self._leaving.add(folder)
        else:
            self._leaving.remove(folder)
        self._notify()

    async def surveys(self) -> AsyncIterator[Survey]:
        while True:
            changed = self.changed
            nodes = {
                name: Node(lost=self.is_lost(name), memory_mb=_max_box_memory(node, self._node_driver))
                for name, node in self.nodes.items()
            }
            yield Survey(nodes=nodes, leaving=frozenset(self._leaving))
            await changed.wait()


def _max_box_memory(node: dict[str, Any], driver: str) -> int:
    """Returns the memory, in MiB, of the largest box that the node could hold."""

    def memory_mb(section: str) -> int:
        resources = node.get(section) or {}
        memory = resources.get("Memory") or {}
        return int(memory.get("MemoryMB", 0))

    offered = memory_mb("NodeResources") - memory_mb("ReservedResources")
    return offered - overhead_mb(driver, offered)
