"""The text of the commands for boxes, their copies, their trash and their network."""

from hopd.api import boxes, copies, network
from hopd.api.boxes import BoxView
from hopd.api.receipts import BoxDetail
from hopd.api.vocabulary import State
from hopd.core.errors import UsageError
from hopd.core.sizes import format_size
from hopd.doors import rendering
from hopd.doors.cli.text.screen import Screen, narrator, presenter
from hopd.doors.operations.boxes import lifetime_of, search_of
from hopd.doors.operations.call import Call
from hopd.doors.receipts import attempts_in_words, forge_work_in_words, receipt
from hopd.fleet.base.names import DEFAULT_WORKSPACE
from hopd.fleet.boxes.options import parse_labels
from hopd.fleet.views.models import by_family
from hopd.fleet.views.queries import ALL

_ARCHIVED_SHOWN = 100


def _is_ready(screen: Screen, box: BoxView) -> str:
    return f"{box.name} is ready: {screen.call.address.ssh(box.name)}\n"


@presenter
def new(screen: Screen, request: boxes.NewBox, box: BoxView) -> str:
    return _is_ready(screen, box)


@narrator
async def list_boxes(screen: Screen, request: boxes.ListBoxes) -> None:
    """Reads only the newest of the archived boxes, of which there may be many thousands."""
    call, terminal = screen.call, screen.terminal
    archived = ALL if request.all else _ARCHIVED_SHOWN
    views, left_out = await call.fleet.reports.recent(
        call.who, parse_labels(request.labels), archived, search_of(request)
    )
    headings = ["NAME", "IMAGE", "STATE", "STATUS", "AGE", "NODE", "PR", "MESSAGE"]
    rows = [_row_of(box, is_child=is_child) for box, is_child in by_family(views)]
    for heading, is_needed in (("NODE", call.fleet.info.on_cluster), ("PR", any(box.pull_request for box in views))):
        if not is_needed:
            column = headings.index(heading)
            for row in (headings, *rows):
                del row[column]
    await terminal.print(rendering.table(headings, rows, screen.width))
    if left_out:
        await terminal.print(
            f"and {left_out:,} older archived {'box' if left_out == 1 else 'boxes'}; ps --all lists them\n"
        )
    if not views and (request.status or request.search):
        terminal.complain("No box matches.\n")
    elif not views and request.labels:
        terminal.complain("No box has that label.\n")
    elif not views:
        terminal.complain(f"No boxes yet. Logging in makes one: {call.address.ssh('NAME')}\n")


@narrator
async def top(screen: Screen, request: boxes.Top) -> None:
    if not screen.terminal.width:
        with_a_terminal = screen.call.address.ssh("cli").replace("ssh ", "ssh -t ", 1)
        raise UsageError("top needs a terminal", f"run: {with_a_terminal} top")
    # The terminal library takes a tenth of a second to import, which a daemon's start need not wait for.
    from hopd.doors.top.view import show_top

    await show_top(screen.call, screen.terminal, parse_labels(request.labels))


def _row_of(box: BoxView, *, is_child: bool) -> list[str]:
    name = box.name if box.workspace == DEFAULT_WORKSPACE else f"{box.name}.{box.workspace}"
    if is_child:
        name = f"└ {name}"
    message = (box.message or box.task or "")[:1000].replace("\n", " ")
    pull = f"{box.pull_request.number} {box.pull_request.state}" if box.pull_request else ""
    return [name, box.image, box.state, box.status, rendering.age(box.created_at), box.node, pull, message]


@presenter
def show(screen: Screen, request: boxes.ShowBox, box: BoxDetail) -> str:
    return box_in_words(screen.call, box, request.attempt)


def box_in_words(call: Call, box: BoxDetail, attempt: int | None = None) -> str:
    facts = box.model_dump(include={"id", "name", "image", "workspace", "size", "state", "status", "message", "egress"})
    facts |= {
        "node": box.node if call.fleet.info.on_cluster else None,
        "labels": " ".join(f"{key}={value}" for key, value in box.labels.items()),
        "parent": box.parent,
        "own boxes": f"up to {box.spawn}, which have spent ${box.children_cost_usd:.2f}" if box.spawn else None,
        "made": f"{rendering.age(box.created_at)} ago",
        "suspends": "never" if box.always_on else _when(box.suspend_at),
        "deleted": _when(box.delete_at),
        "task": box.task and box.task[:500],
        "prompt": box.attempts[attempt - 1].prompt[:500] if attempt and attempt > 1 else None,
        "result": box.result and box.result[-500:],
        "exit code": box.exit_code,
    }
    facts |= {f"port {port}": url for port, url in box.ports.items()}
    if box.run:
        facts |= receipt(box, box.run, call.address)
    facts["not yet taken"] = "; ".join(box.waiting_messages)
    facts |= forge_work_in_words(box) | attempts_in_words(box)
    return rendering.fields({name: value for name, value in facts.items() if value not in (None, "")})


def _when(deadline: float | None) -> str | None:
    return None if deadline is None else f"in {rendering.time_until(deadline)}"


@presenter
def suspend(screen: Screen, request: boxes.Suspend, box: BoxView) -> str:
    if box.state is State.OFF:
        return f"{box.name} is off\n"
    if screen.call.fleet.info.keeps_memory:
        return f"{box.name} is suspended\n"
    return f"{box.name} is suspended; its disk is kept, and its processes have ended\n"


@presenter
def resume(screen: Screen, request: boxes.Resume, box: BoxView) -> str:
    return f"{box.name} is running\n"


@presenter
def restart(screen: Screen, request: boxes.Restart, box: BoxView) -> str:
    return f"{box.name} is running\n"


@presenter
def move(screen: Screen, request: boxes.Move, box: BoxView) -> str:
    return f"{box.name} is on {box.node}\n"


@presenter
def extend(screen: Screen, request: boxes.Extend, box: BoxView) -> str:
    return f"{box.name} {lifetime_of(request).in_words()}\n"


@presenter
def list_trash(screen: Screen, request: boxes.ListTrash, trashed: list[boxes.TrashedBox]) -> str:
    rows = (
        (
            box.name,
            box.id,
            box.image,
            format_size(box.bytes),
            f"{rendering.age(box.removed_at)} ago",
            _when(box.purge_at),
        )
        for box in trashed
    )
    return rendering.table(("NAME", "ID", "IMAGE", "SIZE", "REMOVED", "DELETED"), rows)


@presenter
def restore(screen: Screen, request: boxes.RestoreBox, box: BoxView) -> str:
    return f"restored {box.name}\n"


@presenter
def empty_trash(screen: Screen, request: boxes.EmptyTrash, reply: boxes.Purged) -> str:
    return "".join(f"deleted {name}\n" for name in reply.purged) or "the trash is empty\n"


@presenter
def fork(screen: Screen, request: copies.Fork, forks: list[BoxView]) -> str:
    return "".join(_is_ready(screen, box) for box in forks)


@presenter
def save_snapshot(screen: Screen, request: copies.SaveSnapshot, snapshot: copies.SnapshotView) -> str:
    return f"saved {snapshot.name}; use it with: new NAME --snapshot {snapshot.name}\n"


@presenter
def list_snapshots(screen: Screen, request: copies.ListSnapshots, snapshots: list[copies.SnapshotView]) -> str:
    rows = (
        (
            snapshot.name,
            snapshot.box,
            snapshot.workspace,
            snapshot.image,
            snapshot.size,
            rendering.age(snapshot.created_at),
        )
        for snapshot in snapshots
    )
    return rendering.table(("NAME", "OF", "WORKSPACE", "IMAGE", "SIZE", "AGE"), rows)


@presenter
def list_images(screen: Screen, request: copies.ListImages, images: list[copies.BuiltInImage]) -> str:
    return rendering.images_table([image.model_dump() for image in images], screen.width)


def _image_is_made(screen: Screen, image: copies.OwnImage) -> str:
    login = screen.call.address.ssh(f"NAME:{image.name}")
    return f"made the image {image.name} ({format_size(image.size)}); for a box of it: {login}\n"


@presenter
def pull_image(screen: Screen, request: copies.PullImage, image: copies.OwnImage) -> str:
    return _image_is_made(screen, image)


@presenter
def build_image(screen: Screen, request: copies.BuildImage, image: copies.OwnImage) -> str:
    return _image_is_made(screen, image)


@presenter
def save_image(screen: Screen, request: copies.SaveImage, image: copies.OwnImage) -> str:
    return _image_is_made(screen, image)


@presenter
def show_egress(screen: Screen, request: network.ShowEgress, egress: network.EgressView) -> str:
    rows = (
        (contact.host, contact.port, contact.outcome, rendering.age(contact.last_at), contact.reason)
        for contact in egress.hosts
    )
    table = rendering.table(("HOST", "PORT", "OUTCOME", "AGO", "WHY"), rows, screen.width, wrap=True)
    return f"policy: {egress.policy}\n" + (table if egress.hosts else "No connections yet.\n")


@presenter
async def set_egress(screen: Screen, request: network.SetEgress, egress: network.EgressPolicy) -> str:
    box = await screen.call.find(request.box)
    return f"the egress of {box.name} is now {egress.policy}\n"


@presenter
def expose(screen: Screen, request: network.Expose, port: network.ExposedPort) -> str:
    return f"{port.url}\n"


@presenter
def unexpose(screen: Screen, request: network.Unexpose, port: network.BoxPort) -> str:
    return f"{port.box} no longer exposes port {port.port}\n"
