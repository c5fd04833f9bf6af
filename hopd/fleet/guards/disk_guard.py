"""Stops whoever is filling the disk: past their own quota, or into the last of the host's.

Use can only be measured after the fact, so the guard looks on a timer, and a fast writer overshoots.
A "drive" is the host's folder for one workspace's /wrk.
"""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio
import structlog

from hopd.api.vocabulary import Status
from hopd.core.concurrency import Background
from hopd.core.errors import NotFoundError
from hopd.core.sizes import format_size
from hopd.fleet.accounts.quotas import Quotas
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.inbox.notifications import Notifier
from hopd.fleet.machines.manager import Machines
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import Box, Quota
from hopd.system.files import disk_used

log = structlog.get_logger()

RESERVE = 2 * 1024**3
"""The bytes of the host's disk that the guard keeps free."""
_MEASURE_EVERYONE_BELOW = 4 * RESERVE
_NOTABLE = 16 * 1024**2
"""A change of size up to this many bytes is ignored."""
_PAUSE = 1
_LONGEST_UNMEASURED = 60
_DRIVES = Topic("drives")


def _limits_disk(quota: Quota) -> bool:
    return quota.disk is not None or quota.wrk is not None


@dataclass
class DiskGuard:
    _store: Store
    _layout: Layout
    _machines: Machines
    _lifecycle: BoxLifecycle
    _quotas: Quotas
    _notifier: Notifier
    _events: Events
    _background: Background
    _clock: Clock

    def __post_init__(self) -> None:
        self._sizes: dict[Path, int] = {}
        """The least that each folder has held since it was last judged, for telling how much it has grown."""
        self._over_quota: set[Path] = set()
        """The drives of the users who are over their quota for /wrk."""
        self._filling_host: set[Path] = set()
        """The folders that were caught filling the last of the host's disk."""
        self._restarts = 0
        """How many times every drive's SFTP servers have been told to start anew."""

    def takes_writes(self, drive: Path) -> bool:
        return drive not in self._over_quota and drive not in self._filling_host

    async def wait_for_restart(self, drive: Path, took_writes: bool) -> None:
        """Returns when the drive's SFTP servers must be started anew."""
        restarts = self._restarts
        while self.takes_writes(drive) == took_writes and self._restarts == restarts:
            await self._events.watch(_DRIVES).wait()

    async def watch_forever(self) -> None:
        free_before = 0
        quotas_before: dict[int, Quota] = {}
        measured_at = 0.0
        while True:
            started = anyio.current_time()
            free = shutil.disk_usage(self._layout.root).free
            running = self._machines.users_boxes()
            users = await self._store.users.present() if running else []
            quotas = {user.id: user.quota for user in users if _limits_disk(user.quota)}
            changed = abs(free - free_before) > _NOTABLE or quotas != quotas_before
            is_overdue = started > measured_at + _LONGEST_UNMEASURED
            if running and (changed or self._over_quota or is_overdue):
                user_ids = {box.user_id for box in running} if free < _MEASURE_EVERYONE_BELOW else set(quotas)
                await self._enforce(running, free, free_before - free, user_ids)
                free_before = free
                quotas_before = quotas
                measured_at = started
            elapsed = anyio.current_time() - started
            await anyio.sleep(max(_PAUSE, 4 * elapsed))

    async def _enforce(self, running: list[Box], free: int, lost: int, user_ids: set[int]) -> None:
        """Measures these users' folders, and restricts those that are over a quota or are filling the host's disk.

        `free` is the bytes free on the host's disk, and `lost` is how far that has fallen since the last measurement.
        """
        if free < RESERVE:
            await self._quotas.reclaim(None)
        sizes: dict[Path, int] = {}
        over_quota: set[Path] = set()
        for user_id in user_ids:
            quota = await self._quotas.of(user_id)
            users_boxes = [box for box in running if box.user_id == user_id]
            disks = await self._measure_disks(user_id)
            drives = await disk_used(self._layout.drives(user_id))
            sizes |= disks | drives
            if quota.wrk is not None and sum(drives.values()) > quota.wrk:
                newly_over = drives.keys() - self._over_quota
                over_quota.update(drives)
                why = f"your /wrk is over its quota of {format_size(quota.wrk)}"
                await self._restrict(users_boxes, newly_over, why)
            if quota.disk is not None and sum(disks.values()) > quota.disk:
                await self._quotas.reclaim(user_id)
                disks = await self._measure_disks(user_id)
                if sum(disks.values()) > quota.disk:
                    growing = {path for path in disks.keys() & sizes.keys() if self._growth(path, sizes) > _NOTABLE}
                    why = f"your boxes are over their quota of {format_size(quota.disk)} of disk"
                    await self._restrict(users_boxes, growing, why)
        await self._protect_reserve(running, sizes, free, lost)
        self._sizes = {path: self._size_to_remember(path, sizes) for path in sizes}
        self._over_quota = over_quota
        self._events.publish(_DRIVES)

    async def _measure_disks(self, user_id: int) -> dict[Path, int]:
        """Returns the size of each folder that counts towards the user's disk quota."""
        return await disk_used(await self._quotas.folders(user_id))

    async def _protect_reserve(self, running: list[Box], sizes: dict[Path, int], free: int, lost: int) -> None:
        """Restricts the folder that has grown most, if the host's disk is down to its reserve."""
        fastest = max(sizes, key=lambda path: self._growth(path, sizes), default=None)
        if free >= RESERVE:
            self._filling_host.clear()
        elif fastest and self._growth(fastest, sizes) > max(_NOTABLE, lost // 4):
            self._filling_host.add(fastest)
            await self._restrict(running, {fastest}, "it was filling the last of the host's disk")
        elif lost > _NOTABLE:
            # No folder has grown, so the space may be going into a deleted file that a /wrk server holds open.
            self._restarts += 1

    def _size_to_remember(self, path: Path, sizes: dict[Path, int]) -> int:
        """Returns the size from which the folder's growth is to be measured next time."""
        # Slow growth adds up, so a size is forgotten only once it has been acted on, or has made no difference.
        size = sizes[path]
        if self._growth(path, sizes) > _NOTABLE:
            return size
        return min(size, self._sizes.get(path, size))

    def _growth(self, path: Path, sizes: dict[Path, int]) -> int:
        return sizes[path] - self._sizes.get(path, sizes[path])

    async def _suspend(self, box: Box, why: str) -> None:
        with suppress(NotFoundError):  # The box has been removed since it was measured.
            await self._lifecycle.suspend(box, why)

    async def _restrict(self, boxes: list[Box], folders: set[Path], why: str) -> None:
        """Suspends each box whose own folder is among `folders`, and notifies the owner.

        For a box whose drive is among them, the owner is only notified.
        """
        for box in boxes:
            if self._layout.box(box.id) in folders:
                note = f"suspended, because {why}; log in and delete files"
                self._background.start(partial(self._suspend, box, f"because {why}"))
            elif self._layout.drive(box.user_id, box.workspace) in folders:
                note = f"/wrk takes no writes, because {why}; delete files there"
            else:
                continue
            if advice := await self._quotas.trash_advice(box.user_id):
                note += f"; {advice}"
            log.warning("held back a box", box=box.id, name=box.name, cause=why)
            # No user sees a clean machine, so its note goes on the box that it serves.
            served = await self._store.boxes.get(box.serves) if box.serves else None
            visible_box = served or box
            await self._store.boxes.set_note(visible_box.id, note, self._clock())
            await self._notifier.notify(visible_box, Status.NEEDS_YOU, note)
