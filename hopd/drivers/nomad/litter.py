"""Jobs and files that are no longer wanted. Each is noted on disk until Nomad or its node has seen to it."""

import secrets
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
import structlog
from pydantic import BaseModel, ValidationError

from hopd.drivers.cluster import NoRoomError
from hopd.drivers.nomad.dispatch import Dispatch
from hopd.drivers.nomad.whereabouts import Files
from hopd.drivers.protocol import DriverError
from hopd.files import write_atomically
from hopd.tasks import Background

log = structlog.get_logger()
_RETRY = 5
# So that boxes which go together share one chore.
_GATHERING = 1


class _Item(BaseModel):
    job: str = ""
    files: Files | None = None
    keep: bool = False
    """The files stay, and only a machine that has outlived its task is ended."""


class Litter:
    def __init__(self, folder: Path, dispatch: Dispatch, tasks: Background) -> None:
        self._folder = folder
        self._dispatch = dispatch
        self._tasks = tasks
        self._piles: defaultdict[str, dict[Path, _Item]] = defaultdict(dict)
        """By node, and jobs under no name."""

    def recover(self) -> None:
        self._folder.mkdir(exist_ok=True)
        for path in self._folder.glob("*.json"):
            try:
                self._pile_up(path, _Item.model_validate_json(path.read_bytes()))
            except ValidationError:
                log.error("a note of what to remove from a node is damaged; delete it", file=str(path))

    def stop_job(self, job: str) -> None:
        self._dispatch.switchboard.forget(job)
        self._dispatch.expect_room()
        self._add(_Item(job=job))

    def remove(self, files: Files) -> None:
        self._add(_Item(files=files))

    def end_stray(self, files: Files) -> None:
        self._add(_Item(files=files, keep=True))

    async def settle(self) -> None:
        """A daemon that is stopping gives back the room of the boxes that it has suspended. The rest can wait."""
        with anyio.move_on_after(_RETRY), suppress(DriverError):
            await self._clear_jobs(self._piles.get("", {}))

    def _add(self, item: _Item) -> None:
        path = self._folder / f"{secrets.token_hex(8)}.json"
        try:
            write_atomically(path, item.model_dump_json().encode())
        except OSError as error:  # On a full disk, removing a box is how room is made.
            log.error("what is to be removed from a node will be forgotten by a restart", cause=str(error))
        self._pile_up(path, item)

    def _pile_up(self, path: Path, item: _Item) -> None:
        node = item.files.node if item.files else ""
        if node not in self._piles:
            self._tasks.keep_going(partial(self._clear, node))
        self._piles[node][path] = item

    async def _clear(self, node: str) -> None:
        pile, roster, complaint = self._piles[node], self._dispatch.roster, ""
        while pile:
            try:
                if node:
                    await anyio.sleep(_GATHERING)
                    while not roster.is_open(node):
                        await roster.changed.wait()
                await (self._clear_files(node, pile) if node else self._clear_jobs(pile))
            except DriverError as error:
                if not isinstance(error, NoRoomError) and complaint != (complaint := error.message):
                    log.warning("could not tidy up in the cluster; trying again", cause=str(error))
                await anyio.sleep(_RETRY)
        del self._piles[node]

    async def _clear_jobs(self, pile: dict[Path, _Item]) -> None:
        for path, item in list(pile.items()):
            await self._dispatch.stop(item.job)
            path.unlink(missing_ok=True)
            pile.pop(path, None)

    async def _clear_files(self, node: str, pile: dict[Path, _Item]) -> None:
        """One item that fails holds up no other."""
        failure = None
        async with self._dispatch.chore(node) as line:
            for path, item in list(pile.items()):
                assert item.files
                try:
                    await line.call("tidy", **item.files.request, keep=item.keep)
                except DriverError as error:
                    failure = error
                else:
                    path.unlink(missing_ok=True)
                    del pile[path]
        if failure:
            raise failure
