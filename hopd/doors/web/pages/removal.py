"""The page that asks before a removal. It is kept current, and a removal goes ahead only on what it has shown."""

import hashlib

from box_guest.protocol.durations import duration_in_words
from hopd.doors.web.live import View, Visit
from hopd.store.records import Box


def digest_of(losses: list[tuple[Box, str]]) -> str:
    return hashlib.sha256(repr([(box.id, loss) for box, loss in losses]).encode()).hexdigest()[:16]


async def _removal(visit: Visit, boxes: list[Box], address: str) -> View:
    """`address` is the path of the box or the batch."""
    losses = await visit.fleet.reports.at_stake(visit.who, boxes)
    kept_for = duration_in_words(visit.fleet.trash.kept_for(visit.who))
    form = visit.parts.removal(boxes, losses, digest_of(losses), address, kept_for)
    return View("removal", {}, {"removal": {"form": form}})


async def of_a_box(visit: Visit) -> View:
    box = await visit.box()
    return await _removal(visit, [box], f"/boxes/{box.id}")


async def of_a_batch(visit: Visit) -> View:
    boxes = await visit.fleet.delegations.batch(visit.who, visit["batch"])
    return await _removal(visit, boxes, f"/batches/{visit['batch']}")
