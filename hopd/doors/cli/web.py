"""The dashboard, surfaces and notifications."""

from typing import Annotated

from cyclopts import Parameter

from box_guest.protocol.durations import format_duration
from hopd.core.errors import UsageError
from hopd.doors import rendering
from hopd.doors.cli.caller import Caller, Context, Json, app
from hopd.doors.usage import make_app
from hopd.fleet.accounts.web_logins import LINK_LIFE
from hopd.fleet.base.timetable import Timetable, daily_at
from hopd.store.records import NoticeFormat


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
    format: Annotated[
        NoticeFormat | None, Parameter(help="By default, as the URL's host suggests, or else ntfy.")
    ] = None,
    digest: Annotated[str | None, Parameter(help="Post all but questions as one digest a day, at HH:MM.")] = None,
    tz: Annotated[str | None, Parameter(help="A zone such as Europe/Berlin. By default, the host's.")] = None,
    json: Json = False,
    caller: Caller,
) -> None:
    """Post to this URL when a box needs you or ends"""
    if tz is not None and digest is None:
        raise UsageError("--tz is for the digest's time", "add --digest HH:MM")
    timing = None if digest is None else daily_at(digest, tz, "--digest")
    await caller.fleet.webhooks.set(caller.who, (await caller.text(url, "the URL")).strip(), format, timing)
    facts = await _webhook(caller)
    daily = f", with a digest {facts['digest']}" if timing else ""
    await caller.show(
        json, facts, f"notices go to {facts['host']} as {facts['format']}{daily}; try it with: notify test\n"
    )


async def _webhook(caller: Context) -> dict[str, object]:
    target, it = await caller.fleet.webhooks.find(caller.who)
    digest = str(Timetable(it.digest)) if it.digest else None
    return {"host": target.host, "format": it.format, "digest": digest, "failure": it.failure or None}


@notify.command
async def test(*, json: Json = False, caller: Caller) -> None:
    """Post a notice now"""
    await caller.fleet.webhooks.test(caller.who)
    await caller.show(json, {"delivered": True}, "delivered\n")


@notify.command
async def show(*, json: Json = False, caller: Caller) -> None:
    """Show your webhook's host and latest failure"""
    facts = await _webhook(caller)
    await caller.show(json, facts, rendering.fields({name: it or "none" for name, it in facts.items()}))


@notify.command
async def rm(*, json: Json = False, caller: Caller) -> None:
    """Stop posting"""
    await caller.fleet.webhooks.remove(caller.who)
    await caller.show(json, {"removed": ["webhook"]}, "removed your webhook\n")
