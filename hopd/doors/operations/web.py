"""Handles the operations on the dashboard's logins, surfaces and notifications."""

from box_guest.protocol.durations import format_duration
from hopd.api import web
from hopd.api.fields import Removed
from hopd.core.errors import UsageError
from hopd.doors.operations.call import Call, handler
from hopd.fleet.accounts.web_logins import LINK_LIFE
from hopd.fleet.base.timetable import Timetable, daily_at
from hopd.store.records import Box


@handler
async def log_in(call: Call, request: web.LogIn) -> web.LoginLink:
    link = await call.fleet.logins.issue(call.who, "link")
    call.advise(f"open it in a browser; it works once, within {format_duration(LINK_LIFE)}")
    return web.LoginLink(url=f"{call.fleet.info.public_url}/login/{link}", expires_in=LINK_LIFE)


@handler
async def log_out(call: Call, request: web.LogOut) -> web.LoggedOut:
    return web.LoggedOut(ended=await call.fleet.logins.end_all(call.who))


@handler
async def list_surfaces(call: Call, request: web.ListSurfaces) -> list[web.SurfaceView]:
    return await call.fleet.surfaces.all(call.who)


async def _box_of(call: Call, request: web.SurfaceRequest) -> Box | None:
    return await call.find(request.box) if request.box else None


@handler
async def publish(call: Call, request: web.Publish) -> web.SurfaceView:
    box = await _box_of(call, request)
    return await call.fleet.surfaces.publish(call.who, box, request.name, request.html.encode())


@handler
async def read_surface_events(call: Call, request: web.ReadSurfaceEvents) -> web.SurfaceEvents:
    box = await _box_of(call, request)
    page = await call.fleet.surfaces.events(call.who, request.name, box, request.start, request.version)
    return web.SurfaceEvents(**page)


@handler
async def unpublish(call: Call, request: web.Unpublish) -> Removed:
    surface = await call.fleet.surfaces.find(call.who, request.name, await _box_of(call, request))
    await call.fleet.surfaces.remove(call.who, surface)
    return Removed(removed=[surface.name])


@handler
async def set_webhook(call: Call, request: web.SetWebhook) -> web.WebhookView:
    if request.tz is not None and request.digest is None:
        raise UsageError("--tz is for the digest's time", "add --digest HH:MM", field="tz")
    timing = None if request.digest is None else daily_at(request.digest, request.tz, "--digest")
    await call.fleet.webhooks.set(call.who, request.url.strip(), request.format, timing)
    return await show_webhook(call, web.ShowWebhook())


@handler
async def show_webhook(call: Call, request: web.ShowWebhook) -> web.WebhookView:
    target, webhook = await call.fleet.webhooks.find(call.who)
    digest = str(Timetable(webhook.digest)) if webhook.digest else None
    return web.WebhookView(host=target.host, format=webhook.format, digest=digest, failure=webhook.failure or None)


@handler
async def try_webhook(call: Call, request: web.TryWebhook) -> web.Delivered:
    await call.fleet.webhooks.test(call.who)
    return web.Delivered(delivered=True)


@handler
async def remove_webhook(call: Call, request: web.RemoveWebhook) -> Removed:
    await call.fleet.webhooks.remove(call.who)
    return Removed(removed=["webhook"])
