"""The whole daemon in numbers. None is a name of a user's or a box's choosing."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hopd.fleet.fleet import Fleet
from hopd.fleet.users import require_admin
from hopd.store.records import NOBODY, State, User


@dataclass(frozen=True)
class Figure:
    name: str
    meaning: str
    rows: Sequence[Sequence[Any]]
    """Each has the labels' values, and then the number."""
    labels: tuple[str, ...] = ()


async def health(fleet: Fleet) -> str:
    await fleet.database.rows("SELECT 1 FROM users LIMIT 1")
    capacity = fleet.machines.capacity
    return "stopping" if capacity.closed else "disk full" if capacity.disk_is_full() else "ok"


async def gather(fleet: Fleet, reader: User) -> list[Figure]:
    require_admin(reader)
    rows = fleet.database.rows
    states = dict(map(tuple, await rows("SELECT state, count(*) FROM boxes WHERE user_id != ? GROUP BY 1", NOBODY)))
    runs = await rows("SELECT coalesce(outcome, 'working'), count(*) FROM runs GROUP BY 1")
    deeds = [(*labels, count) for labels, count in fleet.audit.counts.items()]
    return [
        Figure("boxes", "Boxes", [(state, states.get(state, 0)) for state in State], ("state",)),
        Figure("runs", "Runs on record", runs, ("outcome",)),
        Figure("open_asks", "Questions that wait", await rows("SELECT count(*) FROM asks WHERE state = 'open'")),
        Figure("waiting_notices", "Notices that wait for a webhook", await rows("SELECT count(*) FROM notices")),
        Figure("cost_usd", "Priced model use of the boxes on record", await rows("SELECT total(cost_usd) FROM usage")),
        Figure("users", "Users who may log in", [[len(await fleet.users.all())]]),
        Figure("disk_free_bytes", "Free on the state folder's disk", [[shutil.disk_usage(fleet.layout.root).free]]),
        Figure("actions_total", "Audited actions", deeds, ("door", "outcome")),
    ]
