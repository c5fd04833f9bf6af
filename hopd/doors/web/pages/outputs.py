"""A task's outputs: their list, and each one to view or to download. They come from a box, as a surface does."""

import base64
import posixpath
import stat
from urllib.parse import quote

from starlette.responses import Response

from box_guest.protocol.text import decode
from hopd.doors.web.contents import canvas
from hopd.doors.web.conversation import cut
from hopd.doors.web.live import View, Visit
from hopd.doors.web.pages.box_frame import BoxPage
from hopd.doors.web.pages.lists import PAGE, pager, skipped
from hopd.doors.web.replies import GUARDS

_LARGEST_SHOWN = 8 * 1024 * 1024
_LONGEST_TEXT = 500_000
_LONGEST_MARKDOWN = 100_000
_PAGES = (".html", ".htm")
_IMAGES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".svg": "image/svg+xml",
}


def _suffix(path: str) -> str:
    return posixpath.splitext(path)[1].lower()


async def listing(visit: Visit) -> View:
    page = await BoxPage.read(visit)
    save = page.delegation.save if page.delegation else None
    saved_at = save.saved_at if save else None
    if visit.memo.get("saved_at", 0) != saved_at:
        outputs = await visit.fleet.saved.outputs(visit.who, page.box)
        files = sorted((path, output.size) for path, (output, _) in outputs.items() if not stat.S_ISLNK(output.mode))
        visit.memo |= {"saved_at": saved_at, "files": files}
    skip = skipped(visit)
    files = visit.memo["files"]
    region = {"outputs": visit.parts.outputs(page.box, files[skip : skip + PAGE])} | pager(
        visit, skip + PAGE < len(files)
    )
    return await page.view(visit, "outputs", await page.main_run(visit), talk=region)


async def viewer(visit: Visit) -> View:
    """Shows a page or an image in a frame that has an origin of its own. Text is escaped, like all other text."""
    box = await visit.box()
    path = visit.text("path")
    content = await visit.fleet.saved.output(visit.who, box, path, None)
    text = ""
    if len(content) > _LARGEST_SHOWN:
        kind = "too large"
    elif _suffix(path) in (*_PAGES, *_IMAGES):
        kind = "frame"
    else:
        text = decode(content)
        kind = "markdown" if _suffix(path) == ".md" and len(text) <= _LONGEST_MARKDOWN else "text"
        kind = "binary" if "\0" in text else kind
    values = {"box": box, "path": path, "shown_as": kind, "text": cut(text, _LONGEST_TEXT), "size": len(content)}
    return View("output", values, {})


async def content(visit: Visit) -> Response:
    path = visit.text("path")
    output = await visit.fleet.saved.output(visit.who, await visit.box(), path, None)
    if media_type := _IMAGES.get(_suffix(path)):
        source = b"data:%s;base64,%s" % (media_type.encode(), base64.b64encode(output))
        return canvas(visit, b'<img style="max-width: 100%%" alt="The output" src="%s">' % source)
    return canvas(visit, decode(output).encode())


async def download(visit: Visit) -> Response:
    path = visit.text("path")
    output = await visit.fleet.saved.output(visit.who, await visit.box(), path, None)
    disposition = f"attachment; filename*=UTF-8''{quote(posixpath.basename(path), safe='')}"
    headers = GUARDS | {"Content-Disposition": disposition}
    return Response(output, headers=headers, media_type="application/octet-stream")
