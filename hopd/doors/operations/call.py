"""One call of an operation: what its handler is given, and what is done around every handler."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar, get_type_hints

from hopd.api.fields import Door, Request, Selection
from hopd.api.parameters import parameters_of
from hopd.api.table import operation_of
from hopd.core.errors import HopdError, UsageError, blaming
from hopd.doors.operations.reading import word_for
from hopd.fleet.accounts.audit import subject_of
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.base.names import CONTROL_LOGIN
from hopd.fleet.base.progress import Progress, ignore_progress
from hopd.fleet.boxes.image_index import once_its_image_is_built
from hopd.fleet.boxes.options import parse_labels
from hopd.fleet.fleet import Fleet
from hopd.settings import Address
from hopd.store.records import Box

_FROM_A_BOX = Address("hopd", 22)


async def _drop(reply: object) -> None:
    pass


async def _no_input() -> bytes:
    return b""


@dataclass(frozen=True)
class Call:
    fleet: Fleet
    who: Principal
    door: Door
    send: Callable[[Any], Awaitable[None]] = _drop
    """Gives the client a reply. A handler calls it itself only to send several."""
    tell: Progress = ignore_progress
    """Gives the client a line of progress or a notice, for a person to read."""
    advise: Progress = ignore_progress
    """Gives a hint that only someone who typed the command, and reads its text, has a use for."""
    read: Callable[[], Awaitable[bytes]] = _no_input
    """Returns the next bytes of the tar that follows the request, and none at its end."""
    idempotency_key: str | None = None
    subject: list[str] = field(default_factory=list)
    """What the audit log is to say that the call was about. A handler adds the names that the request lacks."""

    @property
    def address(self) -> Address:
        """Where this caller reaches the daemon, for hints that can be pasted."""
        return _FROM_A_BOX if self.who.scope.parent_id else self.fleet.info.ssh

    async def find(self, reference: str) -> Box:
        with blaming("box"):
            return await self.fleet.boxes.find(self.who, reference)

    async def select(self, request: Selection) -> list[Box]:
        if not (request.box or request.labels):
            command = operation_of(type(request)).name
            raise UsageError(f"{command} needs a box", "name one, or give a label; ps lists your boxes", field="box")
        with blaming("label" if request.labels else "box"):
            return await self.fleet.boxes.select(self.who, request.box, parse_labels(request.labels))

    async def read_all(self, limit: int) -> bytes:
        """Returns all of the input, or somewhat more than `limit` bytes of it."""
        content = bytearray()
        while len(content) <= limit and (data := await self.read()):
            content += data
        return bytes(content)


Handler = Callable[[Call, Any], Awaitable[Any]]
AnyHandler = TypeVar("AnyHandler", bound=Handler)
HANDLERS: dict[type[Request], Handler] = {}


def request_type_of(function: Callable[..., object]) -> type[Request]:
    request: type[Request] = get_type_hints(function)["request"]
    return request


def handler(function: AnyHandler) -> AnyHandler:
    """Registers the function for the type of its `request`. It returns the reply, or None if it has sent its own."""
    HANDLERS[request_type_of(function)] = function
    return function


async def perform(call: Call, request: Request, instead: Handler | None = None, *, action: str = "") -> None:
    """Runs the request's handler, sends its reply, and records the call in the audit log.

    A door whose released reply has another shape gives a handler to run `instead`. The audit log calls the operation
    by its name, unless the door has an `action` of its own for it.
    """
    operation = operation_of(type(request))
    parameters = parameters_of(operation.request, call.door)
    call.subject.extend(subject_of({parameter.key: getattr(request, parameter.field_name) for parameter in parameters}))
    recording = call.fleet.audit.recording(
        call.who, call.door, action or operation.name, call.subject, read_only=operation.is_read_only
    )
    try:
        async with recording:
            handle = partial(instead or HANDLERS[operation.request], call, request)
            # A tar can be read only once.
            reply = await (handle() if operation.takes_a_tar else once_its_image_is_built(handle, call.tell))
            if reply is not None:
                await call.send(reply)
    except HopdError as error:
        _word_for_the_caller(error, call, operation.request)
        raise


async def reply_to(call: Call, request: Request, instead: Handler | None = None, *, action: str = "") -> Any:
    """Performs a request that follows nothing, and returns its one reply."""
    replies = []

    async def keep(reply: object) -> None:
        replies.append(reply)

    await perform(replace(call, send=keep), request, instead, action=action)
    return replies[-1]


def _word_for_the_caller(error: HopdError, call: Call, request: type[Request]) -> None:
    """Calls the field at fault what this door calls it, and gives a suggested command this caller's address."""
    if error.next_command:
        error.hint = error.next_command.worded(call.address.ssh(CONTROL_LOGIN))
    for parameter in parameters_of(request, call.door):
        if parameter.key == error.field:
            word_for(call.door, error, parameter)
            return
