"""Parts that several pages list: questions, and the links to a list's other pages."""

from contextlib import suppress
from urllib.parse import urlencode

from hopd.core.errors import NotFoundError
from hopd.doors.web.live import Region, Visit
from hopd.fleet.views.models import view_ask
from hopd.store.records import Ask

PAGE = 50


async def ask_cards(visit: Visit, asks: list[Ask]) -> Region:
    region: Region = {}
    for ask in asks[:PAGE]:
        with suppress(NotFoundError):
            box = await visit.fleet.boxes.find(visit.who, ask.box_id)
            region[ask.id] = visit.parts.ask(ask, view_ask(ask, box.name))
    return region


def skipped(visit: Visit) -> int:
    return PAGE * (visit.number("page") or 0)


def pager(visit: Visit, has_more: bool) -> Region:
    number = visit.number("page") or 0
    before, after = ("?" + urlencode({"q": visit.text("q"), "page": number + step}) for step in (-1, 1))
    return {"pager": visit.parts.pager(number and before, has_more and after)} if number or has_more else {}
