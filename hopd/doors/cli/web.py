"""The dashboard, surfaces and notifications."""

from typing import Annotated

from cyclopts import Parameter

from box_guest.durations import format_duration
from hopd.doors import rendering
from hopd.doors.cli.caller import Caller, Json, app
from hopd.doors.usage import make_app
from hopd.fleet.accounts.web_logins import LINK_LIFE


@app.command
async def login(*, json: Json = False, caller: Caller) -> None:
    """Print a one-time link to the dashboard"""
    url = f"{caller.fleet.info.public_url}/login/{await caller.fleet.logins.issue(caller.who, 'link')}"
    await caller.show(json, {"url": url, "expires_in": LINK_LIFE}, f"{url}\n")
    if not json:
        caller.tell(f"open it in a browser; it works once, within {format_duration(LINK_LIFE)}")


@app.command
async def logout(*, json: Json = False, caller: Caller) -> None:
    """Log all of your browsers out"""
    ended = await caller.fleet.logins.end_all(caller.who)
    await caller.show(json, {"ended": ended}, f"logins and links ended: {ended}\n")


@app.command
async def surfaces(*, json: Json = False, caller: Caller) -> None:
    """List the pages that your boxes have published"""
    found = await caller.fleet.surfaces.all(caller.who)
    rows = ((it.name, it.box or "", it.kind, it.url) for it in found)
    await caller.show(json, found, rendering.table(("NAME", "BOX", "KIND", "URL"), rows))


@app.command
async def unpublish(
    name: Annotated[str, Parameter(help="The surface's name.")],
    /,
    *,
    box: Annotated[str | None, Parameter(help="Its box, if several have that name.")] = None,
    json: Json = False,
    caller: Caller,
) -> None:
    """Remove a surface"""
    found = await caller.fleet.surfaces.find(caller.who, name, await caller.find(box) if box else None)
    await caller.fleet.surfaces.remove(caller.who, found)
    await caller.show(json, {"removed": [found.name]}, f"removed {found.name}\n")


notify = make_app("notify", "Posts to a webhook when a box needs you or a run ends.")
app.command(notify)


@notify.command(name="set")
async def set_(
    url: Annotated[
        str, Parameter(help="Such as an ntfy topic's. With -, it is read from stdin.", allow_leading_hyphen=True)
    ],
    /,
    *,
    json: Json = False,
    caller: Caller,
) -> None:
    """Post to this URL when a box needs you or ends"""
    target = await caller.fleet.webhooks.set(caller.who, (await caller.text(url, "the URL")).strip())
    await caller.show(json, {"host": target.host}, f"notices go to {target.host}; try it with: notify test\n")


@notify.command
async def test(*, json: Json = False, caller: Caller) -> None:
    """Post a notice now"""
    await caller.fleet.webhooks.test(caller.who)
    await caller.show(json, {"delivered": True}, "delivered\n")


@notify.command
async def show(*, json: Json = False, caller: Caller) -> None:
    """Show your webhook's host and latest failure"""
    target, webhook = await caller.fleet.webhooks.find(caller.who)
    facts: dict[str, object] = {"host": target.host, "failure": webhook.failure or None}
    await caller.show(json, facts, rendering.fields(facts | {"failure": webhook.failure or "none"}))


@notify.command
async def rm(*, json: Json = False, caller: Caller) -> None:
    """Stop posting"""
    await caller.fleet.webhooks.remove(caller.who)
    await caller.show(json, {"removed": ["webhook"]}, "removed your webhook\n")
