"""Handles the operations on boxes, their trash and their network."""

from box_guest.protocol.durations import duration_in_words
from hopd.api import boxes, network
from hopd.api.boxes import BoxView
from hopd.api.fields import MIB, Removed
from hopd.api.receipts import BoxDetail
from hopd.api.tasks import TaskOptions
from hopd.core.errors import UsageError, blaming
from hopd.doors.operations.call import Call, handler
from hopd.egress.policy import Policy
from hopd.fleet.base.names import spell_login
from hopd.fleet.boxes.options import BoxOptions, Lifetime, parse_env, parse_labels
from hopd.fleet.runs.status import parse_statuses
from hopd.fleet.tasks.task_options import parse_egress
from hopd.fleet.views.models import view_contact
from hopd.store.search import Search

MAX_OUTPUT = MIB
# The command comes on stdin, so that it may be longer than one argument can be.
_RUN_STDIN = ["bash", "-c", 'exec 2>&1; script=$(cat); eval "$script" </dev/null']


def lifetime_of(deadlines: boxes.Deadlines) -> Lifetime:
    return Lifetime.parse(deadlines.ttl, deadlines.delete_after, deadlines.always_on)


@handler
async def new(call: Call, request: boxes.NewBox) -> BoxView:
    async def on_name_held() -> None:
        if request.announce:
            await call.send(boxes.Making(making=request.box))

    options = BoxOptions(
        spell_login(request.box, request.workspace, request.image, request.size),
        egress=parse_egress(request.egress),
        labels=parse_labels(request.labels),
        env=parse_env(request.env),
        pip=tuple(request.pip),
        lifetime=lifetime_of(request),
        ports=tuple(request.ports),
        spawn=request.spawn,
        on_name_held=on_name_held,
    )
    if request.project is not None:
        machine = TaskOptions(**request.model_dump(include={"project", *boxes.MachineOptions.model_fields}))
        box = await call.fleet.projects.create_box(call.who, machine, options, call.tell)
    elif request.snapshot is None:
        box = await call.fleet.boxes.create(call.who, options, call.tell)
    else:
        box = await call.fleet.snapshots.create_box(call.who, request.snapshot, options, call.tell)
    if options.lifetime.ttl or options.lifetime.delete_after:
        call.tell(f"{box.name} {options.lifetime.in_words()}")
    return await call.fleet.reports.view_one(call.who, box)


@handler
async def list_boxes(call: Call, request: boxes.ListBoxes) -> list[BoxView]:
    return await call.fleet.reports.overview(call.who, parse_labels(request.labels), search_of(request))


def search_of(request: boxes.ListBoxes) -> Search:
    with blaming("status"):
        return Search(request.search or "", tuple(parse_statuses(request.status)))


@handler
async def top(call: Call, request: boxes.Top) -> None:
    """The command line draws the view itself, so this is reached only with --json."""
    raise UsageError("top draws on a terminal, and has no JSON", "use ps --json, or digest --json")


@handler
async def show(call: Call, request: boxes.ShowBox) -> BoxDetail:
    return await call.fleet.reports.detail(call.who, await call.find(request.box), request.attempt)


@handler
async def watch(call: Call, request: boxes.WatchFleet) -> None:
    async for event in call.fleet.feed.follow(call.who):
        await call.send(event)


@handler
async def execute(call: Call, request: boxes.Execute, limit: int = MAX_OUTPUT) -> boxes.Executed:
    box = await call.find(request.box)
    script = request.command.encode()
    done = await call.fleet.boxes.execute(call.who, box, _RUN_STDIN, script, request.timeout or None, limit)
    return boxes.Executed(
        output=done.output.decode(errors="replace"), exit_code=done.status, truncated=done.is_truncated
    )


@handler
async def suspend(call: Call, request: boxes.Suspend) -> BoxView:
    box = await call.find(request.box)
    await call.fleet.boxes.suspend(call.who, box)
    return await call.fleet.reports.view_one(call.who, box)


@handler
async def resume(call: Call, request: boxes.Resume) -> BoxView:
    box = await call.find(request.box)
    await call.fleet.boxes.resume(call.who, box, call.tell)
    return await call.fleet.reports.view_one(call.who, box)


@handler
async def restart(call: Call, request: boxes.Restart) -> BoxView:
    box = await call.find(request.box)
    call.tell(f"restarting {box.name}")
    await call.fleet.boxes.restart(call.who, box)
    return await call.fleet.reports.view_one(call.who, box)


@handler
async def move(call: Call, request: boxes.Move) -> BoxView:
    box = await call.find(request.box)
    await call.fleet.boxes.move(call.who, box, request.node, call.tell)
    return await call.fleet.reports.view_one(call.who, box)


@handler
async def extend(call: Call, request: boxes.Extend) -> BoxView:
    lifetime = lifetime_of(request)
    if lifetime == Lifetime():
        raise UsageError("extend needs a new deadline", "give --ttl D, --always-on or --delete-after D")
    box = await call.find(request.box)
    await call.fleet.boxes.extend(call.who, box, lifetime)
    return await call.fleet.reports.view_one(call.who, box)


@handler
async def remove(call: Call, request: boxes.Remove) -> Removed:
    trash = call.fleet.trash
    chosen = await call.select(request)
    names = [box.name for box in chosen]
    await (trash.purge if request.purge else trash.put)(call.who, chosen)
    if request.labels:
        call.subject.extend(names)
    kept_for = trash.kept_for(call.who)
    if kept_for and not request.purge and any(box.ready for box in chosen):
        them, name = ("it", names[0]) if len(names) == 1 else ("them", "NAME")
        call.advise(f"the trash keeps {them} for {duration_in_words(kept_for)}; to undo this: trash restore {name}")
    return Removed(removed=names)


@handler
async def list_trash(call: Call, request: boxes.ListTrash) -> list[boxes.TrashedBox]:
    return await call.fleet.trash.contents(call.who)


@handler
async def restore(call: Call, request: boxes.RestoreBox) -> BoxView:
    box = await call.fleet.trash.restore(call.who, request.box, request.name)
    return await call.fleet.reports.view_one(call.who, box)


@handler
async def empty_trash(call: Call, request: boxes.EmptyTrash) -> boxes.Purged:
    return boxes.Purged(purged=await call.fleet.trash.empty(call.who, request.box))


@handler
async def show_egress(call: Call, request: network.ShowEgress) -> network.EgressView:
    box = await call.find(request.box)
    contacts = await call.fleet.egress.contacts(call.who, box)
    return network.EgressView(policy=box.egress, hosts=[view_contact(contact) for contact in contacts])


@handler
async def set_egress(call: Call, request: network.SetEgress) -> network.EgressPolicy:
    with blaming("policy"):
        policy = Policy.parse(" ".join(request.policy))
    await call.fleet.egress.set(call.who, await call.find(request.box), policy)
    return network.EgressPolicy(policy=str(policy))


@handler
async def expose(call: Call, request: network.Expose) -> network.ExposedPort:
    box = await call.find(request.box)
    url = await call.fleet.ports.expose(call.who, box, request.port)
    return network.ExposedPort(box=box.name, port=request.port, url=url)


@handler
async def unexpose(call: Call, request: network.Unexpose) -> network.BoxPort:
    box = await call.find(request.box)
    await call.fleet.ports.unexpose(call.who, box, request.port)
    return network.BoxPort(box=box.name, port=request.port)
