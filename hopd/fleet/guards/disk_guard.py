"""Stops whoever is filling the disk: past their own quota, or into the last of the host's.

Use can only be measured after the fact, so this looks on a timer, and a fast writer overshoots.
"""

import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio
import structlog

from hopd.core.concurrency import Background
from hopd.core.sizes import format_size
from hopd.fleet.accounts.quotas import Quotas
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.inbox.notifications import Notifier
from hopd.fleet.machines.manager import Machines
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import Box, Quota, Status
from hopd.system.files import disk_used

log = structlog.get_logger()

RESERVE = 2 * 1024**3
_MEASURE_EVERYONE_BELOW = 4 * RESERVE
_NOTABLE = 16 * 1024**2
_PAUSE, _LONGEST_UNMEASURED = 1, 60
_DRIVES = Topic("drives")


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
        self._filling_host: set[Path] = set()
        self._restarts = 0

    def takes_writes(self, drive: Path) -> bool:
        return drive not in self._over_quota and drive not in self._filling_host

    async def wait_for_restart(self, drive: Path, took_writes: bool) -> None:
        """Returns when the drive's SFTP servers must be started anew."""
        restarts = self._restarts
        while self.takes_writes(drive) == took_writes and self._restarts == restarts:
            await self._events.watch(_DRIVES).wait()

    async def watch_forever(self) -> None:
        free_before, measured_at = 0, 0.0
        quotas_before: dict[int, Quota] = {}
        while True:
            started, free = anyio.current_time(), shutil.disk_usage(self._layout.root).free
            running = self._machines.users_boxes()
            users = await self._store.users.present() if running else []
            quotas = {user.id: user.quota for user in users if (user.quota.disk, user.quota.wrk) != (None, None)}
            changed = abs(free - free_before) > _NOTABLE or quotas != quotas_before
            if running and (changed or self._over_quota or started > measured_at + _LONGEST_UNMEASURED):
                watched = {it.user_id for it in running} if free < _MEASURE_EVERYONE_BELOW else set(quotas)
                await self._enforce(running, free, free_before - free, watched)
                free_before, quotas_before, measured_at = free, quotas, started
            await anyio.sleep(max(_PAUSE, 4 * (anyio.current_time() - started)))

    async def _enforce(self, running: list[Box], free: int, lost: int, user_ids: set[int]) -> None:
        if free < RESERVE:
            await self._quotas.reclaim(None)
        sizes: dict[Path, int] = {}
        over_quota: set[Path] = set()
        for user_id in user_ids:
            quota, theirs = await self._quotas.of(user_id), [box for box in running if box.user_id == user_id]
            disks, drives = (
                await disk_used(await self._quotas.folders(user_id)),
                await disk_used(self._layout.drives(user_id)),
            )
            sizes |= disks | drives
            if quota.wrk is not None and sum(drives.values()) > quota.wrk:
                fresh, over_quota = drives.keys() - self._over_quota, over_quota | drives.keys()
                await self._restrict(theirs, fresh, f"your /wrk is over its quota of {format_size(quota.wrk)}")
            if quota.disk is not None and sum(disks.values()) > quota.disk:
                await self._quotas.reclaim(user_id)
                disks = await disk_used(await self._quotas.folders(user_id))
            if quota.disk is not None and sum(disks.values()) > quota.disk:
                why = f"your boxes are over their quota of {format_size(quota.disk)} of disk"
                await self._restrict(
                    theirs, {path for path in disks.keys() & sizes.keys() if self._growth(path, sizes) > _NOTABLE}, why
                )
        fastest = max(sizes, key=lambda path: self._growth(path, sizes), default=None)
        if free >= RESERVE:
            self._filling_host.clear()
        elif fastest and self._growth(fastest, sizes) > max(_NOTABLE, lost // 4):
            self._filling_host.add(fastest)
            await self._restrict(running, {fastest}, "it was filling the last of the host's disk")
        elif lost > _NOTABLE:
            # No folder has grown, so the space may be going into a deleted file that a /wrk server holds open.
            self._restarts += 1
        # Slow growth adds up, so a size is forgotten only once it has been acted on, or has made no difference.
        self._sizes = {
            path: size if self._growth(path, sizes) > _NOTABLE else min(size, self._sizes.get(path, size))
            for path, size in sizes.items()
        }
        self._over_quota = over_quota
        self._events.publish(_DRIVES)

    def _growth(self, path: Path, sizes: dict[Path, int]) -> int:
        return sizes[path] - self._sizes.get(path, sizes[path])

    async def _restrict(self, boxes: list[Box], folders: set[Path], why: str) -> None:
        """Suspends the boxes of those folders, and tells those whose drive it is."""
        for box in boxes:
            if self._layout.box(box.id) in folders:
                news = f"suspended, because {why}; log in and delete files"
                self._background.start(partial(self._lifecycle.suspend, box, f"because {why}"))
            elif self._layout.drive(box.user_id, box.workspace) in folders:
                news = f"/wrk takes no writes, because {why}; delete files there"
            else:
                continue
            if advice := await self._quotas.trash_advice(box.user_id):
                news += f"; {advice}"
            log.warning("held back a box", box=box.id, name=box.name, cause=why)
            seen = (await self._store.boxes.get(box.serves) if box.serves else None) or box
            await self._store.boxes.set_note(seen.id, news, self._clock())
            await self._notifier.notify(seen, Status.NEEDS_YOU, news)
