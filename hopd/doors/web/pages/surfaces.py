"""The list of surfaces, and the viewer of one."""

from hopd.doors.web.live import View, Visit
from hopd.doors.web.pages.lists import PAGE, pager, skipped


async def listing(visit: Visit) -> View:
    found = await visit.fleet.surfaces.all(visit.who, None, PAGE + 1, skipped(visit))
    cards = {it.id: visit.parts.surface_card(it) for it in found[:PAGE]} or {"none": visit.parts.no_surfaces()}
    return View("surfaces", {}, {"surfaces": cards, "pager": pager(visit, len(found) > PAGE)})


async def viewer(visit: Visit) -> View:
    found = await visit.fleet.surfaces.with_id(visit.who, visit["surface"])
    view = await visit.fleet.surfaces.view(visit.who, found)
    regions = {
        "heading": {"heading": visit.parts.surface_heading(view, found.box_id)},
        "canvas": {"canvas": visit.parts.canvas(view)},
    }
    return View("surface", {"surface": view}, regions)
