"""Performs an operation for the Python SDK, over its one `cli` connection.

The first line of stdin is `{"operation": NAME, "request": FIELDS}`. The rest is the operation's file or tar, if it
takes one. Each line of stdout is `{"reply": …}` or `{"error": …}`, and progress goes to stderr.
"""

from dataclasses import replace

from hopd.api.fields import Door
from hopd.api.parameters import parameters_of
from hopd.api.table import OPERATIONS
from hopd.core.errors import HopdError, UsageError
from hopd.doors import rendering
from hopd.doors.operations import Call, perform, read_json, read_request
from hopd.doors.operations.reading import MAX_REQUEST
from hopd.doors.ssh.session import Session
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.fleet import Fleet

COMMAND = "sdk-call"


async def serve(fleet: Fleet, who: Principal, session: Session) -> int:
    async def send(reply: object) -> None:
        await session.print(rendering.as_json({"reply": reply}))

    def tell(news: str) -> None:
        session.complain(rendering.news_text(news))

    try:
        await _perform(Call(fleet, who, Door.SDK, send=send, tell=tell), session)
    except HopdError as error:
        await session.print(rendering.as_json({"error": error.as_json()}))
        return error.exit_status
    return 0


async def _perform(call: Call, session: Session) -> None:
    line, early_input = await session.read_line(MAX_REQUEST)

    async def read() -> bytes:
        nonlocal early_input
        data, early_input = early_input, b""
        return data or await session.read()

    call = replace(call, read=read)
    message = read_json(line)
    operation = OPERATIONS.get(str(message.get("operation")))
    values = message.get("request")
    if operation is None or not operation.route or not isinstance(values, dict):
        raise UsageError("the daemon does not know that operation", "use the SDK of this daemon's release")
    for parameter in parameters_of(operation.request, Door.SDK):
        if parameter.from_stdin and parameter.is_always_on_stdin:
            values[parameter.field_name] = await call.read_all(parameter.from_stdin.limit)
    await perform(call, read_request(operation.request, values, Door.SDK))
