"""Submits jobs to Nomad, waits for their tasks to connect, and finds out how a disconnected task exited."""

import json
import math
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import anyio

from hopd.core.concurrency import until
from hopd.drivers.cluster import NoRoomError, OutOfReachError
from hopd.drivers.nomad.api import DeniedError, Nomad
from hopd.drivers.nomad.credentials import Credentials
from hopd.drivers.nomad.jobs import Requirements, exit_status_of, job_for, placement_failure
from hopd.drivers.nomad.node_watcher import NodeWatcher
from hopd.drivers.nomad.task_server import TaskHandle, TaskServer
from hopd.drivers.nomad.tunnel import VERSION
from hopd.drivers.protocol import DriverError

_PLACEMENT_TIMEOUT = 60
_CONNECT_TIMEOUT = 90
# Nomad frees a stopped job's capacity only once the node reports that the task is gone.
_CAPACITY_RELEASE_DELAY = 4
_PLAN_RETRY_INTERVAL = 0.2
_MIN_POLL_INTERVAL = 0.5
_MAX_POLL_INTERVAL = 5


@dataclass
class Dispatcher:
    nomad: Nomad
    node_watcher: NodeWatcher
    credentials: Credentials
    task_server: TaskServer
    address: tuple[str, int]
    """The daemon's address, as tasks dial it."""

    def __post_init__(self) -> None:
        self._freed_by = -math.inf
        """The time by which Nomad should have freed the capacity of the jobs that were last stopped."""
        self._placement_lock = anyio.Lock()

    def new_name(self, kind: str) -> str:
        return f"{self.credentials.job_prefix}{kind}-{secrets.token_hex(4)}"

    def _job(self, name: str, needs: Requirements) -> dict[str, Any]:
        """Returns the body of a request that plans or submits a job, with new credentials for its task."""
        task_config = {
            "dial": self.address,
            "daemon": self.credentials.certificate,
            "own": self.credentials.issue(name),
        }
        job = job_for(name, needs, json.dumps(task_config))
        job["Namespace"] = self.nomad.access.scope["namespace"]
        return {"Job": job}

    async def check_placement(self, needs: Requirements) -> None:
        """Raises NoRoomError if the job would not fit. It uses a dry-run plan, so is safe to call often."""
        name = self.new_name("plan")
        while True:
            plan = await self.nomad.request("POST", f"job/{name}/plan", self._job(name, needs))
            failure = placement_failure(plan or {})
            if not failure:
                return
            if anyio.current_time() > self._freed_by:
                raise _no_room(needs, failure)
            await anyio.sleep(_PLAN_RETRY_INTERVAL)

    async def submit(self, name: str, needs: Requirements) -> TaskHandle:
        """Submits a job, and returns its task once it has a node. The caller must stop the job, even if this raises."""
        async with self._placement_lock:
            if needs.node:
                self.node_watcher.check(needs.node)
            return await self._submit(name, needs)

    async def _submit(self, name: str, needs: Requirements) -> TaskHandle:
        with anyio.move_on_after(_PLACEMENT_TIMEOUT):
            submitted = await self.nomad.request("POST", "jobs", self._job(name, needs))
            path = f"evaluation/{submitted['EvalID']}"
            index = "0"
            evaluation = None
            while not evaluation or evaluation["Status"] == "pending":
                evaluation, index = await self.nomad.blocking_query(index, path)
            allocations = await self.nomad.request("GET", f"job/{name}/allocations")
            if not allocations:
                reason = placement_failure(evaluation) or evaluation.get("StatusDescription") or "no reason given"
                raise _no_room(needs, reason)
            task = TaskHandle(name, allocations[0]["ID"], allocations[0]["NodeName"])
            self.task_server.expect(task)
            return task
        raise OutOfReachError(f"Nomad placed no job within {_PLACEMENT_TIMEOUT}s", "check its servers")

    async def submit_to_drained_node(self, name: str, node: str) -> TaskHandle:
        """Places one file job on a drained node, by making the node eligible until the job is placed.

        The placement lock keeps this daemon's other jobs off the node meanwhile.
        """
        async with self._placement_lock:
            path = f"node/{self.node_watcher.nodes[node]['ID']}/eligibility"
            with anyio.CancelScope(shield=True):
                try:
                    await self.nomad.request("POST", path, {"Eligibility": "eligible"})
                except DeniedError:
                    raise DriverError(
                        f"the node {node} is drained, and the daemon's token may not open it to fetch files",
                        "ask the operator to make it eligible, or to let the token write to nodes",
                    ) from None
                try:
                    task = await self._submit(name, Requirements(node))
                finally:
                    await self.nomad.request("POST", path, {"Eligibility": "ineligible"})
                    await self.node_watcher.refresh()
            return task

    async def stop(self, name: str) -> None:
        """Stops the job, and leaves Nomad to purge it later. A purge here would hang a drain that waits for the job."""
        self.task_server.forget(name)
        await self.nomad.request("DELETE", f"job/{name}")

    def expect_freed_capacity(self) -> None:
        """Notes that a job is being stopped, so that `check_placement` waits a little for its room before it fails."""
        self._freed_by = anyio.current_time() + _CAPACITY_RELEASE_DELAY

    async def exit_status(self, task: TaskHandle) -> tuple[int | None, str] | None:
        """Returns the task's exit status and Nomad's description of it.

        Returns None if the task may still be running, as it may on a lost node.
        """
        with suppress(DriverError):
            allocations = await self.nomad.request("GET", f"job/{task.job}/allocations")
            allocation = _find_allocation(allocations, task)
            status = allocation["ClientStatus"]
            has_exited = status in ("complete", "failed")
            has_vanished = status in ("lost", "gone") and not self.node_watcher.is_lost(task.node)
            if (has_exited or has_vanished) and not task.link:
                return exit_status_of(allocation)
        return None

    async def wait_for_link_or_exit(self, task: TaskHandle) -> tuple[int | None, str] | None:
        """Returns None once the task connects, or its exit status if it exits first. Polls Nomad until then."""
        pause = _MIN_POLL_INTERVAL
        async with until(task.wait_for_link):
            while True:
                await anyio.sleep(pause)
                if not self.node_watcher.is_lost(task.node):
                    ending = await self.exit_status(task)
                    if ending:
                        return ending
                pause = min(pause * 1.5, _MAX_POLL_INTERVAL)
        return None

    async def wait_until_connected(self, task: TaskHandle) -> None:
        """Waits for a newly placed task to connect, and checks its version."""

        async def wait_until_node_is_lost() -> None:
            while not self.node_watcher.is_lost(task.node):
                await self.node_watcher.changed.wait()

        with anyio.move_on_after(_CONNECT_TIMEOUT):
            async with until(wait_until_node_is_lost):
                if ending := await self.wait_for_link_or_exit(task):
                    _, description = ending
                    raise DriverError(
                        f"hopd's task on the node {task.node} ended at once ({description})",
                        "check that node's hopd_command, and that Nomad may run it there",
                    )
        if not task.link:
            self.node_watcher.check(task.node)
            raise DriverError(
                f"the node {task.node} did not dial the daemon at {self.address[0]}:{self.address[1]}",
                "check --node-listen and --node-address, and any firewall between them",
            )
        if task.version != VERSION:
            raise DriverError(f"the node {task.node} has another release of hopd", "install this release of hopd there")

    async def wait_until_seen_running(self, task: TaskHandle) -> None:
        """Waits until Nomad's servers know that the task runs, which its node tells them about a second late.

        If a node is cut off before that, Nomad takes the task for lost, and kills it when the node is back.
        """
        index = "0"
        with anyio.move_on_after(_CONNECT_TIMEOUT):
            while True:
                allocations, index = await self.nomad.blocking_query(index, f"job/{task.job}/allocations")
                status = _find_allocation(allocations, task)["ClientStatus"]
                if status == "running":
                    return
                if status != "pending":
                    break
        raise OutOfReachError(f"the node {task.node} did not tell Nomad that hopd's task runs", "try again")

    @asynccontextmanager
    async def file_job(self, node: str, *, allow_drained: bool = False) -> AsyncIterator[TaskHandle]:
        """Runs a job for file operations on the node until the block ends. Its name in Nomad has "chore" in it."""
        name = self.new_name("chore")
        self.node_watcher.check(node, allow_drained=allow_drained)
        try:
            if self.node_watcher.is_eligible(node):
                await self.check_placement(Requirements(node))
                task = await self.submit(name, Requirements(node))
            else:
                task = await self.submit_to_drained_node(name, node)
            await self.wait_until_connected(task)
            yield task
        finally:
            self.expect_freed_capacity()
            # If the stop fails, the task exits by itself once it has been disconnected for long enough.
            with anyio.move_on_after(_CAPACITY_RELEASE_DELAY, shield=True), suppress(DriverError):
                await self.stop(name)

    async def stop_all(self, prefix: str) -> None:
        for job in await self.nomad.request("GET", "jobs", prefix=prefix) or ():
            if not job["Stop"]:
                await self.stop(job["ID"])


def _find_allocation(allocations: list[dict[str, Any]] | None, task: TaskHandle) -> dict[str, Any]:
    """Returns the task's allocation. If Nomad does not list it, returns a stand-in whose status is "gone"."""
    for allocation in allocations or ():
        if allocation["ID"] == task.allocation:
            return allocation
    return {"ClientStatus": "gone"}


def _no_room(needs: Requirements, failure: str) -> NoRoomError:
    if needs.node:
        where = f"on the node {needs.node}"
        hint = "wait, suspend a box, or move this one"
    else:
        where = "in the cluster"
        hint = "wait, suspend a box, or choose a smaller size"
    return NoRoomError(f"there is no room {where}; Nomad says: {failure}", hint)
