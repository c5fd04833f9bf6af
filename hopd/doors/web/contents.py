"""What a box made, served as it is. Nothing here is ever a page of the dashboard's own origin."""

from starlette.requests import HTTPConnection
from starlette.responses import Response

from hopd.doors.web.live import Visit
from hopd.doors.web.replies import GUARDS, STATIC, ForbiddenError
from hopd.fleet.views.surfaces import image_type

# The `sandbox` directive gives a surface its own origin, and no pop-ups. A surface can fetch nothing, or it would be a
# way round its box's egress policy, and into its owner's network. Browsers have no such switch for WebRTC.
_CANVAS_POLICY = (
    "sandbox allow-scripts allow-forms allow-modals; default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; "
    "style-src 'unsafe-inline'; img-src data: blob:; font-src data:; media-src data: blob:; form-action 'none'; "
    "connect-src data: blob:; base-uri 'none'; frame-ancestors 'self'"
)
_CANVAS_START = b'<!doctype html><meta charset="utf-8"><script>%s</script>' % (STATIC / "canvas.js").read_bytes()


async def surface(visit: Visit) -> Response:
    """Serves a surface's screenshot, or its HTML."""
    record = await visit.fleet.surfaces.with_id(visit.who, visit["surface"])
    content = await visit.fleet.surfaces.content(visit.who, record)
    if record.kind == "browser":
        return Response(content, headers=GUARDS, media_type=image_type(content))
    return canvas(visit, content)


def canvas(visit: Visit, html: bytes) -> Response:
    """Serves a box's HTML, with canvas.js in front, to the frame of a viewer."""
    # Outside the viewer a surface would have no heading to say whose it is, and could lead the browser anywhere.
    if visit.request.headers.get("sec-fetch-dest", "iframe") != "iframe":
        raise ForbiddenError("a surface is shown only in its viewer", "open it from the list of surfaces")
    return _for_a_frame(_CANVAS_START + html)


def _for_a_frame(html: bytes, status: int = 200) -> Response:
    headers = GUARDS | {"Content-Security-Policy": _CANVAS_POLICY, "X-DNS-Prefetch-Control": "off"}
    del headers["Cross-Origin-Opener-Policy"]
    return Response(html, status, headers, "text/html")


def back_to_the_viewer(request: HTTPConnection, status: int) -> Response:
    """Answers a surface that has led its own frame somewhere. The browser sends no login with such a request.

    If it was only reloading itself, its viewer loads it again. Otherwise the viewer says that this is not allowed.
    """
    is_a_reload = status == 401 and request.url.path.endswith("/content")
    message = b"{reload: true}" if is_a_reload else b"{left: true}"
    return _for_a_frame(b'<!doctype html><script>parent.postMessage(%s, "*")</script>' % message, status)


async def patch(visit: Visit) -> Response:
    box = await visit.box()
    headers = GUARDS | {"Content-Disposition": f'attachment; filename="{box.name}.patch"'}
    if (step := visit.number("step")) is not None:
        content = await visit.fleet.steps.diff_after(visit.who, box, step)
    elif attempt := visit.number("attempt"):
        content, _ = await visit.fleet.saved.diff(visit.who, box, attempt)
    elif attempt == 0:
        content = await visit.fleet.steps.diff_now(visit.who, box)
    elif (so_far := await visit.fleet.steps.diff_so_far(visit.who, box)) is not None:
        content = so_far
    else:
        content, _ = await visit.fleet.saved.diff(visit.who, box)
    return Response(content, headers=headers, media_type="application/octet-stream")


async def conversation(visit: Visit) -> Response:
    file = await visit.fleet.steps.session_file(visit.who, await visit.box())
    headers = GUARDS | {"Content-Disposition": f'attachment; filename="{file.conversation}.jsonl"'}
    return Response(file.content, headers=headers, media_type="application/octet-stream")
