"""The list of surfaces, and the viewer of one."""

from hopd.doors.web.live import View, Visit
from hopd.doors.web.pages.lists import PAGE, pager, skipped


async def listing(visit: Visit) -> View:
    surfaces = await visit.fleet.surfaces.all(visit.who, None, PAGE + 1, skipped(visit))
    cards = {surface.id: visit.parts.surface_card(surface) for surface in surfaces[:PAGE]}
    regions = {
        "surfaces": cards or {"none": visit.parts.no_surfaces()},
        "pager": pager(visit, len(surfaces) > PAGE),
    }
    return View("surfaces", {}, regions)


async def viewer(visit: Visit) -> View:
    surface = await visit.fleet.surfaces.with_id(visit.who, visit["surface"])
    view = await visit.fleet.surfaces.view(visit.who, surface)
    regions = {
        "heading": {"heading": visit.parts.surface_heading(view, surface.box_id)},
        "canvas": {"canvas": visit.parts.canvas(view)},
    }
    return View("surface", {"surface": view}, regions)
