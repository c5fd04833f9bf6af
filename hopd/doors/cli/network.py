"""Where boxes may connect, and which of their ports can be reached."""

from typing import Annotated

from cyclopts import Parameter

from hopd.doors import rendering
from hopd.doors.cli.caller import BoxName, Caller, Json, app
from hopd.doors.usage import make_app
from hopd.egress.policy import Policy
from hopd.fleet.views.models import view_contact

egress = make_app("egress", "Shows and sets where a box may connect.")
app.command(egress)


@egress.command
async def show(box: BoxName, /, *, json: Json = False, caller: Caller) -> None:
    """Show a box's policy, and the hosts it tried"""
    found = await caller.find(box)
    contacts = await caller.fleet.egress.contacts(caller.who, found)
    rows = ((it.host, it.port, it.outcome, rendering.age(it.last_at), it.reason) for it in contacts)
    listing = rendering.table(("HOST", "PORT", "OUTCOME", "AGO", "WHY"), rows, caller.width, wrap=True)
    facts = {"policy": found.egress, "hosts": [view_contact(it) for it in contacts]}
    await caller.show(json, facts, f"policy: {found.egress}\n" + (listing if contacts else "No connections yet.\n"))


@egress.command(name="set")
async def set_(
    box: BoxName,
    /,
    *policy: Annotated[str, Parameter(help="open, none, ask, or hosts with commas: github.com,*.example.org")],
    json: Json = False,
    caller: Caller,
) -> None:
    """Change a box's policy, at once"""
    parsed = Policy.parse(" ".join(policy))
    found = await caller.find(box)
    await caller.fleet.egress.set(caller.who, found, parsed)
    await caller.show(json, {"policy": str(parsed)}, f"the egress of {found.name} is now {parsed}\n")


PortNumber = Annotated[int, Parameter(help="The port that the box's HTTP server listens on.")]


@app.command
async def expose(box: BoxName, port: PortNumber, /, *, json: Json = False, caller: Caller) -> None:
    """Give a box's HTTP server a URL, for you alone"""
    found = await caller.find(box)
    url = await caller.fleet.ports.expose(caller.who, found, port)
    await caller.show(json, {"box": found.name, "port": port, "url": url}, f"{url}\n")


@app.command
async def unexpose(box: BoxName, port: PortNumber, /, *, json: Json = False, caller: Caller) -> None:
    """Take that URL away"""
    found = await caller.find(box)
    await caller.fleet.ports.unexpose(caller.who, found, port)
    await caller.show(json, {"box": found.name, "port": port}, f"{found.name} no longer exposes port {port}\n")
