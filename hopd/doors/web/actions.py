"""What the dashboard's forms do. Each returns the path to go on to."""

from urllib.parse import parse_qsl

from starlette.requests import Request

from hopd.doors.web.live import Visit
from hopd.doors.web.replies import read_body
from hopd.errors import UsageError
from hopd.store.records import Options

MAX_FORM = 4 * 1024 * 1024

Form = dict[str, str]


async def read_form(request: Request) -> Form:
    body = await read_body(request, MAX_FORM, "a form")
    try:
        fields = parse_qsl(body.decode(errors="replace"), max_num_fields=16)
    except ValueError:
        raise UsageError("that form has too many fields", "reload the page") from None
    return {name: value.replace("\r\n", "\n") for name, value in fields}


async def answer(visit: Visit, form: Form) -> str:
    # An option goes by its index, since its words may have been masked or escaped for showing.
    option = int(given) if (given := form.get("option", "")).isdecimal() and len(given) < 4 else None
    ask = await visit.fleet.inbox.answer(visit.who, visit["ask"], form.get("text", ""), option)
    return f"/asks/{ask.id}"


async def send_turn(visit: Visit, form: Form) -> str:
    session = await visit.fleet.sessions.send(visit.who, visit["session"], form.get("text", ""))
    return f"/boxes/{session.box_id}"


async def start_session(visit: Visit, form: Form) -> str:
    box = await visit.fleet.boxes.find(visit.who, visit["box"])
    await visit.fleet.sessions.start(visit.who, box, Options(), form.get("text", ""))
    return f"/boxes/{box.id}"


async def stop(visit: Visit, form: Form) -> str:
    await visit.fleet.work.stop(visit.who, box := await visit.fleet.boxes.find(visit.who, visit["box"]))
    return f"/boxes/{box.id}"


async def add_event(visit: Visit, form: Form) -> str:
    surface = await visit.fleet.surfaces.with_id(visit.who, visit["surface"])
    await visit.fleet.surfaces.add_event(visit.who, surface, form.get("data", ""))
    return f"/surfaces/{surface.id}"
