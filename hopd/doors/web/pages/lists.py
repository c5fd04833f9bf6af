"""Parts that several pages list: questions, and the links to a list's other pages."""

from contextlib import suppress
from urllib.parse import urlencode

from hopd.core.errors import NotFoundError
from hopd.doors.web.live import Region, Visit
from hopd.fleet.views.models import view_ask
from hopd.store.records import Ask

PAGE = 50
"""How many items one page of a list holds."""


async def ask_cards(visit: Visit, asks: list[Ask]) -> Region:
    region: Region = {}
    for ask in asks[:PAGE]:
        with suppress(NotFoundError):
            box = await visit.fleet.boxes.find(visit.who, ask.box_id)
            region[ask.id] = visit.parts.ask(ask, view_ask(ask, box.name))
    return region


def skipped(visit: Visit) -> int:
    """Returns how many items come before the page that the query asks for."""
    return PAGE * (visit.number("page") or 0)


def pager(visit: Visit, has_more: bool) -> Region:
    """Returns the links to the previous and next pages, where there are such pages."""

    def address_of(page: int) -> str:
        return "?" + urlencode({"q": visit.text("q"), "page": page})

    number = visit.number("page") or 0
    before = address_of(number - 1) if number else None
    after = address_of(number + 1) if has_more else None
    return {"pager": visit.parts.pager(before, after)} if before or after else {}
