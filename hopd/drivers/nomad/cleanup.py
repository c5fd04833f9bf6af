"""A queue of jobs to stop and files to delete from nodes. Each item is kept on disk until it is done."""

import secrets
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
import structlog
from pydantic import BaseModel, ValidationError

from hopd.core.concurrency import Background
from hopd.drivers.cluster import NoRoomError
from hopd.drivers.nomad.dispatch import Dispatcher
from hopd.drivers.nomad.location import Files
from hopd.drivers.protocol import DriverError
from hopd.system.files import write_atomically

log = structlog.get_logger()
_RETRY_INTERVAL = 5
# Deletions are batched, so that boxes removed together need only one file job.
_BATCH_DELAY = 1


class _Item(BaseModel):
    """One piece of cleanup: either a job to stop, or files to delete from a node."""

    job: str = ""
    files: Files | None = None
    keep: bool = False
    """If true, the files are kept, and only a machine that has outlived its task is killed."""


class CleanupQueue:
    def __init__(self, folder: Path, dispatch: Dispatcher, background: Background) -> None:
        self._folder = folder
        self._dispatch = dispatch
        self._background = background
        self._queues: defaultdict[str, dict[Path, _Item]] = defaultdict(dict)
        """Pending items by node. Jobs to stop are under the empty name."""

    def recover(self) -> None:
        """Queues the items that an earlier daemon left on disk."""
        self._folder.mkdir(exist_ok=True)
        for path in self._folder.glob("*.json"):
            try:
                self._enqueue(path, _Item.model_validate_json(path.read_bytes()))
            except ValidationError:
                log.error("a note of what to remove from a node is damaged; delete it", file=str(path))

    def stop_job(self, job: str) -> None:
        self._dispatch.task_server.forget(job)
        self._dispatch.expect_freed_capacity()
        self._add(_Item(job=job))

    def remove(self, files: Files) -> None:
        self._add(_Item(files=files))

    def kill_orphan(self, files: Files) -> None:
        """Queues the killing of any machine that still runs on these files without a task. The files are kept."""
        self._add(_Item(files=files, keep=True))

    async def flush_jobs(self) -> None:
        """Stops the queued jobs at shutdown, to free the capacity of suspended boxes. Files wait for the next start."""
        with anyio.move_on_after(_RETRY_INTERVAL), suppress(DriverError):
            await self._clear_jobs(self._queues.get("", {}))

    def _add(self, item: _Item) -> None:
        path = self._folder / f"{secrets.token_hex(8)}.json"
        try:
            write_atomically(path, item.model_dump_json().encode())
        except OSError as error:  # Go on without the record: on a full disk, removing a box is how space is freed.
            log.error("what is to be removed from a node will be forgotten by a restart", cause=str(error))
        self._enqueue(path, item)

    def _enqueue(self, path: Path, item: _Item) -> None:
        node = item.files.node if item.files else ""
        if node not in self._queues:
            self._background.start_with_retry(partial(self._clear, node))
        self._queues[node][path] = item

    async def _clear(self, node: str) -> None:
        """Works through one node's queue until it is empty, retrying after failures. The node "" is the job queue."""
        queue = self._queues[node]
        node_watcher = self._dispatch.node_watcher
        last_error = ""
        while queue:
            try:
                if node:
                    await anyio.sleep(_BATCH_DELAY)
                    while not node_watcher.is_eligible(node):
                        await node_watcher.changed.wait()
                    await self._clear_files(node, queue)
                else:
                    await self._clear_jobs(queue)
            except DriverError as error:
                if not isinstance(error, NoRoomError) and error.message != last_error:
                    last_error = error.message
                    log.warning("could not tidy up in the cluster; trying again", cause=str(error))
                await anyio.sleep(_RETRY_INTERVAL)
        del self._queues[node]

    async def _clear_jobs(self, queue: dict[Path, _Item]) -> None:
        for path, item in list(queue.items()):
            await self._dispatch.stop(item.job)
            path.unlink(missing_ok=True)
            queue.pop(path, None)

    async def _clear_files(self, node: str, queue: dict[Path, _Item]) -> None:
        """Tries every item even if one fails, and then raises the last failure."""
        failure = None
        async with self._dispatch.file_job(node) as task:
            for path, item in list(queue.items()):
                assert item.files
                try:
                    await task.call("tidy", **item.files.request, keep=item.keep)
                except DriverError as error:
                    failure = error
                else:
                    path.unlink(missing_ok=True)
                    del queue[path]
        if failure:
            raise failure
