"""The door that boxes use. A box is known by its link, so a request names no box and can reach no other."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Annotated, Any, Literal
from weakref import WeakValueDictionary

import anyio
import structlog
from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from box_guest.agents.adapter import Assignment
from box_guest.streams import MAX_INCOMING_STREAMS, Message, ProtocolError, Stream, StreamClosedError
from box_guest.text import well_formed
from hopd.doors import narration, rendering
from hopd.egress.gateway import MAX_REQUESTS_AT_ONCE, Customer, Gateway
from hopd.egress.relay import Relay
from hopd.errors import HopdError, UnavailableError, UsageError, internal_error
from hopd.fleet.asks import Question
from hopd.fleet.fleet import Fleet
from hopd.fleet.names import CONTROL_LOGIN, SIZES
from hopd.fleet.network import BoxTraveller
from hopd.fleet.runs import RunRequest
from hopd.link.drive import serve_drive
from hopd.settings import Address
from hopd.store.records import AskKind, Box, Status
from hopd.tasks import until

log = structlog.get_logger()

_PRINT_SIZE = 256 * 1024
_WELL_FORMED = BeforeValidator(lambda value: well_formed(value) if isinstance(value, str) else value)
Text = Annotated[str, Field(max_length=1024 * 1024), _WELL_FORMED]
Word = Annotated[str, Field(max_length=4096, pattern=r"^[^\x00]*$"), _WELL_FORMED]


class _Start(BaseModel):
    key: Word
    task: Text
    cwd: Word
    env: dict[Any, Any]
    """It only goes back to the box, and may hold bytes that are not text."""
    instructions: Text
    tools: list[Word] | None
    model: Word | None
    effort: Word | None
    out: Word | None


class _Follow(BaseModel):
    run: Word
    raw: bool = False
    start: int = Field(0, ge=0)


class _Ask(BaseModel):
    question: Text
    kind: AskKind
    options: list[Text]
    timeout: float | None = Field(gt=0, lt=1e9)
    run: Word | None
    id: Word | None = None


class _Connect(BaseModel):
    host: Word
    port: int = Field(gt=0, lt=65536)


class _Collect(BaseModel):
    id: Word


class _Status(BaseModel):
    status: Literal["working", "needs-you", "done", "idle"]
    message: Text


class GuestDoor:
    def __init__(self, fleet: Fleet, gateway: Gateway, relay: Relay, address: Address) -> None:
        self._fleet = fleet
        self._gateway = gateway
        self._relay = relay
        self._control = address.ssh(CONTROL_LOGIN)
        self._allowances: WeakValueDictionary[tuple[str, str], anyio.Semaphore] = WeakValueDictionary()
        self._calls: dict[str, Callable[[Box, Stream, Message], Awaitable[Message]]] = {
            "agent.start": self._start_agent,
            "agent.follow": self._follow_agent,
            "agent.stop": self._stop_agent,
            "ask": self._ask,
            "ask.collect": self._collect,
            "status": self._status,
            "info": self._info,
        }

    async def serve(self, box: Box, stream: Stream) -> None:
        with stream, suppress(StreamClosedError):
            try:
                await self._dispatch(box, stream)
            except (ProtocolError, ValidationError) as error:
                fault = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
                stream.close({"error": UsageError(f"the request is not valid: {fault}", "correct it").as_json()})
            except HopdError as error:
                stream.close({"error": error.as_json()})
            except StreamClosedError:
                raise
            except Exception:
                log.exception("a box's request failed", box=box.id)
                stream.close({"error": internal_error().as_json()})

    async def _dispatch(self, box: Box, stream: Stream) -> None:
        if (request := await stream.receive()) is None:
            return
        op = str(request.get("op"))
        if op == "connect":
            target = _Connect.model_validate(request)
            allowance = self._allowance(box, op, MAX_INCOMING_STREAMS)
            if allowance.value == 0:
                raise UnavailableError("this box has too many connections open")
            async with allowance:
                await self._relay.serve(stream, target.host, target.port, BoxTraveller(self._fleet.network, box))
            return
        async with until(stream.closed.wait):
            if op == "drive":
                async with self._allowance(box, op, 1):
                    await serve_drive(stream, self._fleet.layout.drive(box.user_id, box.workspace))
            elif op == "gateway":
                await self._gateway.serve(stream, self._customer(box))
            elif op in self._calls:
                await stream.send({"reply": await self._calls[op](box, stream, request)})
            else:
                raise ProtocolError("an unknown operation")

    def _allowance(self, box: Box, what: str, size: int) -> anyio.Semaphore:
        return self._allowances.setdefault((box.id, what), anyio.Semaphore(size, fast_acquire=True))

    def _customer(self, box: Box) -> Customer:
        async def egress_is_open() -> bool:
            return (await self._fleet.network.policy(box)).mode == "open"

        return Customer(
            credential=lambda: self._fleet.secrets.credential(box.user_id, box.workspace),
            egress_is_open=egress_is_open,
            requests=self._allowance(box, "gateway", MAX_REQUESTS_AT_ONCE),
        )

    async def _start_agent(self, box: Box, stream: Stream, request: Message) -> Message:
        given = _Start.model_validate(request)
        assignment = Assignment(**given.model_dump(exclude={"key", "env", "out"}))
        run = await self._fleet.runs.start(box, RunRequest(given.key, assignment, given.env, given.out))
        follow, stop = f"{self._control} log {box.name} --follow", f"{self._control} stop {box.name}"
        notice = f"hopd: run {run.number} continues if you disconnect. Follow: {follow}  Stop: {stop}\n"
        return {"run": run.id, "notice": notice}

    async def _follow_agent(self, box: Box, stream: Stream, request: Message) -> Message:
        given = _Follow.model_validate(request)
        run, expected = await self._fleet.runs.with_id(box, given.run), given.start
        async for page in self._fleet.runs.follow(run, given.start):
            if given.raw:
                aside, told = narration.gap(page, expected), "".join(f"{line}\n" for line in page.lines)
            else:
                aside, told = "", narration.narrate(run, page, expected)
            expected = page.next
            while len(told) > _PRINT_SIZE:
                await stream.send({"stdout": told[:_PRINT_SIZE]})
                told = told[_PRINT_SIZE:]
            if told or aside:
                await stream.send({"stdout": told, "stderr": aside, "resume": {"start": expected}})
        run = await self._fleet.runs.with_id(box, given.run)
        aside_outcome = given.raw or run.outcome is not Status.DONE
        await stream.send({"stderr" if aside_outcome else "stdout": narration.outcome_line(run)})
        return {"exit_code": 125 if run.exit_code is None else run.exit_code}

    async def _stop_agent(self, box: Box, stream: Stream, request: Message) -> Message:
        await self._fleet.runs.stop(box, _Follow.model_validate(request).run)
        return {}

    async def _ask(self, box: Box, stream: Stream, request: Message) -> Message:
        given = _Ask.model_validate(request)
        ask_id = given.id
        if ask_id is None:
            question = Question(given.question, given.kind, given.options, given.timeout, given.run)
            ask_id = (await self._fleet.asks.pose(box, question)).id
            await stream.send({"resume": {"id": ask_id}})
        return {"id": ask_id, "answer": (await self._fleet.asks.outcome(box, ask_id)).answer}

    async def _collect(self, box: Box, stream: Stream, request: Message) -> Message:
        await self._fleet.asks.collect(box, _Collect.model_validate(request).id)
        return {}

    async def _status(self, box: Box, stream: Stream, request: Message) -> Message:
        given = _Status.model_validate(request)
        await self._fleet.report_status(box, Status(given.status), given.message)
        return {}

    async def _info(self, box: Box, stream: Stream, request: Message) -> Message:
        size = SIZES[box.size]
        facts: dict[str, object] = {
            **box.model_dump(include={"id", "name", "image", "workspace", "size"}),
            "egress": str(await self._fleet.network.policy(box)),
            "cpus": size.cpus,
            "memory_mb": size.memory_mb,
            "disk_mb": self._fleet.machines.spec(box).image.disk.stat().st_size >> 20,
            "transcript_mb": self._fleet.settings.agent_run_max_mb,
            "version": version("hopd"),
        }
        await stream.send({"stdout": rendering.as_json(facts) if request.get("as_json") else rendering.fields(facts)})
        return {}
