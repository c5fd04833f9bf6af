"""Making and listing boxes."""

import time
from typing import Annotated

from cyclopts import Parameter

from box_guest.protocol.durations import format_duration
from hopd.doors import rendering
from hopd.doors.cli.caller import AlwaysOn, AttemptNumber, BoxName, Caller, DeleteAfter, Json, Spawn, Ttl, app
from hopd.doors.receipts import attempts_in_words, receipt
from hopd.egress.policy import Policy
from hopd.fleet.base.names import DEFAULT_WORKSPACE, spell_login
from hopd.fleet.boxes.options import BoxOptions, Lifetime, parse_env, parse_labels
from hopd.fleet.views.models import by_family

_ARCHIVED_SHOWN = 100


@app.command
async def new(
    name: str,
    /,
    *,
    image: Annotated[str | None, Parameter(help="One of those that images lists. By default, base.")] = None,
    workspace: Annotated[
        str | None, Parameter(name=["--workspace", "-w"], help="Whose /wrk and secrets it has.")
    ] = None,
    size: Annotated[str | None, Parameter(help="small, medium or large. By default, medium.")] = None,
    snapshot: Annotated[str | None, Parameter(help="Make it a copy of this snapshot.")] = None,
    egress: Annotated[str | None, Parameter(help="open, none, ask, or hosts with commas.")] = None,
    label: Annotated[list[str] | None, Parameter(help="KEY=VALUE, for ps --label. May repeat.")] = None,
    env: Annotated[list[str] | None, Parameter(help="KEY=VALUE for every command. May repeat.")] = None,
    pip: Annotated[list[str] | None, Parameter(help="A package to install first. May repeat.")] = None,
    port: Annotated[list[int] | None, Parameter(help="A port to expose. May repeat.")] = None,
    ttl: Ttl = None,
    delete_after: DeleteAfter = None,
    always_on: AlwaysOn = False,
    spawn: Spawn = 0,
    announce: Annotated[
        bool, Parameter(help='First print {"making": NAME}, once the name is yours.', show_default=False)
    ] = False,
    json: Json = False,
    caller: Caller,
) -> None:
    """Make a box, with more options than a login has"""

    async def on_name_held() -> None:
        if announce:
            await caller.terminal.print(rendering.as_json({"making": name}))

    options = BoxOptions(
        spell_login(name, workspace, image, size),
        egress=None if egress is None else Policy.parse(egress),
        labels=parse_labels(label or ()),
        env=parse_env(env or ()),
        pip=tuple(pip or ()),
        lifetime=Lifetime.parse(ttl, delete_after, always_on),
        ports=tuple(port or ()),
        spawn=spawn,
        on_name_held=on_name_held,
    )
    if snapshot is None:
        box = await caller.fleet.boxes.create(caller.who, options, caller.tell)
    else:
        box = await caller.fleet.snapshots.create_box(caller.who, snapshot, options, caller.tell)
    await caller.show_box(json, box, f"{box.name} is ready: {caller.address.ssh(box.name)}")
    if options.lifetime.ttl or options.lifetime.delete_after:
        caller.tell(f"{box.name} {options.lifetime.in_words()}")


@app.command
async def ps(
    *,
    label: Annotated[list[str] | None, Parameter(help="Only those with this KEY=VALUE. May repeat.")] = None,
    all: Annotated[bool, Parameter(name=["--all", "-a"], help="With every archived box.", show_default=False)] = False,
    json: Json = False,
    caller: Caller,
) -> None:
    """List your boxes and what each is doing. ls does the same"""
    reports, labels = caller.fleet.reports, parse_labels(label or ())
    if json:
        return await caller.show(json, await reports.overview(caller.who, labels), "")
    boxes, left_out = await reports.recent(caller.who, labels, 2**62 if all else _ARCHIVED_SHOWN)
    on_nodes = caller.fleet.info.on_cluster
    rows = (
        (
            "└ " * is_child + box.name + f".{box.workspace}" * (box.workspace != DEFAULT_WORKSPACE),
            *(box.image, box.state, box.status, rendering.age(box.created_at)),
            *[box.node] * on_nodes,
            (box.message or box.task or "")[:1000].replace("\n", " "),
        )
        for box, is_child in by_family(boxes)
    )
    headings = ("NAME", "IMAGE", "STATE", "STATUS", "AGE", *["NODE"] * on_nodes, "MESSAGE")
    await caller.terminal.print(rendering.table(headings, rows, caller.width))
    if left_out:
        await caller.terminal.print(
            f"and {left_out:,} older archived {'box' if left_out == 1 else 'boxes'}; ps --all lists them\n"
        )
    if not boxes:
        caller.terminal.complain(
            "No box has that label.\n"
            if label
            else f"No boxes yet. Logging in makes one: {caller.address.ssh('NAME')}\n"
        )
    return None


@app.command
async def show(box: BoxName, /, *, attempt: AttemptNumber = None, json: Json = False, caller: Caller) -> None:
    """Show one box in full"""
    it = await caller.fleet.reports.detail(caller.who, await caller.find(box), attempt)
    facts = it.model_dump(include={"id", "name", "image", "workspace", "size", "state", "status", "message", "egress"})
    facts |= {
        "node": it.node if caller.fleet.info.on_cluster else None,
        "labels": " ".join(f"{key}={value}" for key, value in it.labels.items()),
        "parent": it.parent,
        "own boxes": f"up to {it.spawn}, which have spent ${it.children_cost_usd:.2f}" if it.spawn else None,
        "made": f"{rendering.age(it.created_at)} ago",
        "suspends": "never" if it.always_on else it.suspend_at and f"in {format_duration(it.suspend_at - time.time())}",
        "deleted": it.delete_at and f"in {format_duration(it.delete_at - time.time())}",
        "task": it.task and it.task[:500],
        "prompt": it.attempts[attempt - 1].prompt[:500] if attempt and attempt > 1 else None,
        "result": it.result and it.result[-500:],
        "exit code": it.exit_code,
        **{f"port {port}": url for port, url in it.ports.items()},
        **(receipt(it, it.run, caller.address) if it.run else {}),
        **attempts_in_words(it),
    }
    await caller.show(
        json, it, rendering.fields({key: value for key, value in facts.items() if value not in (None, "")})
    )
