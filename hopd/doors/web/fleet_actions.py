"""What the dashboard's forms do with many boxes at once, and with the trash, schedules and projects."""

import secrets

from hopd.api import batches, boxes, projects, tasks
from hopd.core.errors import HopdError, NotPermittedError
from hopd.doors.web.actions import page_of, perform
from hopd.doors.web.forms import Form
from hopd.doors.web.live import Visit
from hopd.doors.web.pages.removal import digest_of
from hopd.doors.web.wording import FormError, TooLateError, for_a_page
from hopd.store.records import Box

_MOST_TO_UNDO = 200
"""The ids of so many boxes fit in an address that a reverse proxy takes."""
_CHOSEN = "box "


def _chosen(form: Form) -> list[str]:
    """Returns the ids of the ticked tasks, oldest first. The page lists the newest first."""
    ids = [name.removeprefix(_CHOSEN) for name in reversed(form) if name.startswith(_CHOSEN)]
    if not ids:
        raise FormError("no task is chosen", "tick some of the ready ones first")
    return ids


async def merge(visit: Visit, form: Form) -> str:
    name = form.get("name", "").strip() or f"merged-{secrets.token_hex(2)}"
    box = await perform(visit, tasks.Merge, box=_chosen(form), name=name, pr="pr" in form)
    return f"/boxes/{box.id}"


async def open_pull_requests(visit: Visit, form: Form) -> str:
    """Takes up each chosen task that can be, and then names those that could not."""
    chosen = await visit.fleet.boxes.select(visit.who, _chosen(form), {})
    refusals: dict[str, list[str]] = {}
    for box in chosen:
        try:
            await perform(visit, tasks.Push, box=box.id, pr=True)
            visit.subject.append(box.name)
        except NotPermittedError:
            raise
        except HopdError as error:
            refusals.setdefault(str(for_a_page(error, visit.fleet.info.ssh)), []).append(box.name)
    if refusals:
        refused = sum(map(len, refusals.values()))
        detail = "\n".join(f"{', '.join(names)}: {why}" for why, names in refusals.items())
        raise FormError(f"{len(chosen) - refused} of the {len(chosen)} are getting a pull request", detail=detail)
    return "/"


async def _remove(visit: Visit, form: Form, members: list[Box]) -> str:
    losses = await visit.fleet.reports.at_stake(visit.who, members)
    if form.get("shown", digest_of(losses)) != digest_of(losses):
        raise TooLateError("what would be lost has changed since this page showed it", "read it again")
    await visit.fleet.trash.put(visit.who, members)
    visit.subject += [box.name for box in members]
    return f"/?removed={','.join(box.id for box in members)}" if len(members) <= _MOST_TO_UNDO else "/trash"


async def remove(visit: Visit, form: Form) -> str:
    return await _remove(visit, form, [await visit.box()])


async def remove_batch(visit: Visit, form: Form) -> str:
    return await _remove(visit, form, await visit.fleet.delegations.batch(visit.who, visit["batch"]))


async def stop_batch(visit: Visit, form: Form) -> str:
    members = await visit.fleet.delegations.batch(visit.who, visit["batch"])
    visit.subject += [box.name for box in await visit.fleet.work.stop_all(visit.who, members)]
    return f"/batches/{visit['batch']}"


async def undo_removal(visit: Visit, form: Form) -> str:
    still_there = await visit.fleet.trash.among(visit.who, form.get("boxes", "").split(","))
    if not still_there:
        raise TooLateError("none of those boxes is in the trash now")
    restored = [await perform(visit, boxes.RestoreBox, box=box.id) for box in still_there]
    visit.subject += [box.name for box in restored]
    return await page_of(visit, restored)


async def restore(visit: Visit, form: Form) -> str:
    box = await perform(visit, boxes.RestoreBox, box=visit["trashed"], name=form.get("name", "").strip() or None)
    visit.subject.append(box.name)
    return f"/boxes/{box.id}"


async def purge(visit: Visit, form: Form) -> str:
    visit.subject += (await perform(visit, boxes.EmptyTrash, box=[visit["trashed"]])).purged
    return "/trash"


async def run_schedule(visit: Visit, form: Form) -> str:
    applied = await perform(visit, batches.RunSchedule, name=visit["name"])
    started = [box for box in applied if not box.still_at_work]
    if not started:
        raise FormError("nothing was started, since its earlier tasks are still at work", "wait for them, or stop them")
    return await page_of(visit, started)


async def pause_schedule(visit: Visit, form: Form) -> str:
    await perform(visit, batches.PauseSchedule, name=visit["name"])
    return "/schedules"


async def resume_schedule(visit: Visit, form: Form) -> str:
    await perform(visit, batches.ResumeSchedule, name=visit["name"])
    return "/schedules"


async def refresh_project(visit: Visit, form: Form) -> str:
    await perform(visit, projects.RefreshProject, name=visit["name"])
    return "/projects"
