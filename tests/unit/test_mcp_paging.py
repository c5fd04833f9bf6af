import json

import pytest

from hopd.doors.mcp.paging import MAX_PAGE, dump, one_page, shortened, start_that_fits
from hopd.doors.mcp.toolbox import UNTRUSTED

ROOM = MAX_PAGE - len(UNTRUSTED)


@pytest.mark.parametrize("piece", ["a", '"', "\x01", "é\n"])
def test_text_and_events_fit_a_page_however_they_are_escaped(piece):
    assert ROOM - 1000 < len(dump({"diff": start_that_fits(piece * 99_000), "next": 2**40})) <= ROOM
    for size in (10, 3000, 99_000):
        page = one_page({"events": [{"seq": at, "data": piece * size} for at in range(2000)], "next": 2000})
        assert page["next"] == len(page["events"]) > 0 and len(dump(page)) <= ROOM


def test_a_reply_about_a_hundred_boxes_names_them_all():
    box = {"id": "b" * 17, "state": "archived", "status": "rate-limited", "message": "m" * 500, "task": "t" * 999}
    boxes = [box | {"name": f"{number:032}", "key": "k" * 200, "created": False} for number in range(100)]
    text = shortened({"finished": True, "boxes": boxes})
    assert len(text) <= ROOM and [it["name"] for it in json.loads(text)["boxes"]] == [it["name"] for it in boxes]
