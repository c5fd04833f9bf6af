"""Reads the request on each stream that a box opens, and hands it on, within the box's allowances."""

import asyncio
from collections import defaultdict
from contextlib import AsyncExitStack, suppress
from functools import partial
from weakref import WeakValueDictionary

import anyio
import structlog
from pydantic import ValidationError

from box_guest.protocol import FLEET_HOST
from box_guest.protocol.streams import MAX_INCOMING_STREAMS, ProtocolError, Stream, StreamClosedError, decode_message
from hopd.core.concurrency import until
from hopd.core.errors import HopdError, UnavailableError, UsageError, internal_error
from hopd.core.limits import TokenBucket, json_excess
from hopd.doors.guest import requests
from hopd.doors.guest.calls import Calls
from hopd.doors.ssh.transport import Acceptor, FromBox
from hopd.egress.gateway import MAX_REQUESTS_AT_ONCE, Gateway
from hopd.egress.relay import Relay
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.fleet import Fleet
from hopd.store.records import Box

log = structlog.get_logger()

# A box may have hundreds of requests up to this size under way, but only one that is larger.
_SMALL_REQUEST = 64 * 1024
# Each follower holds a page of a transcript in memory.
_MOST_FOLLOWERS = 16
CALLS_A_SECOND = 50
_CALLS_IN_A_BURST = 500
_MOST_FLEET_LOGINS = 64


class GuestDoor:
    def __init__(self, fleet: Fleet, gateway: Gateway, relay: Relay) -> None:
        self._ssh: asyncio.Future[Acceptor] = asyncio.get_running_loop().create_future()
        self._fleet = fleet
        self._gateway = gateway
        self._relay = relay
        self._allowances: WeakValueDictionary[tuple[str, str], anyio.Semaphore] = WeakValueDictionary()
        self._buckets: defaultdict[str, TokenBucket] = defaultdict(self._new_bucket)

    def lead_to(self, ssh: Acceptor) -> None:
        """Sets the SSH door that serves boxes' connections to their own fleets. Those wait until this is called."""
        self._ssh.set_result(ssh)

    def _new_bucket(self) -> TokenBucket:
        """Makes a box's limit on its rate of calls. It first drops the full buckets, which are as good as new ones."""
        for box_id in [box_id for box_id, bucket in self._buckets.items() if bucket.is_full]:
            del self._buckets[box_id]
        return TokenBucket(CALLS_A_SECOND, _CALLS_IN_A_BURST)

    def _allowance(self, box: Box, what: str, size: int) -> anyio.Semaphore:
        """Returns the semaphore that holds the box to `size` of `what` at once. It lasts only while it is in use."""
        return self._allowances.setdefault((box.id, what), anyio.Semaphore(size, fast_acquire=True))

    async def serve(self, box: Box, stream: Stream) -> None:
        with stream, suppress(StreamClosedError):
            try:
                async with AsyncExitStack() as held:
                    request = await self._read(box, stream, held)
                    await self._dispatch(box, stream, request, held)
            except (ProtocolError, ValidationError) as error:
                fault = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
                stream.close({"error": UsageError(f"the request is not valid: {fault[:200]}", "correct it").as_json()})
            except HopdError as error:
                stream.close({"error": error.as_json()})
            except StreamClosedError:
                raise
            except Exception:
                log.exception("a box's request failed", box=box.id)
                stream.close({"error": internal_error().as_json()})

    async def _read(self, box: Box, stream: Stream, held: AsyncExitStack) -> requests.Request:
        size = await stream.receive_size() or 0
        if size > _SMALL_REQUEST:
            await self._take(self._allowance(box, "large request", 1), stream, held)
        data = await stream.read_exactly(size)
        if data is None:
            raise StreamClosedError
        if excess := json_excess(data):
            raise ProtocolError(excess)
        return requests.REQUEST.validate_python(decode_message(data))

    async def _take(self, allowance: anyio.Semaphore, stream: Stream, held: AsyncExitStack) -> None:
        """Waits for a place in the allowance, and keeps it on `held`. Raises if the box closes the stream first."""
        async with until(stream.closed.wait):
            await held.enter_async_context(allowance)
            return
        raise StreamClosedError

    async def _serve_fleet(self, box: Box, stream: Stream, request: requests.Connect) -> None:
        """Hands a box's connection to FLEET_HOST to the SSH door, where the box can reach its own boxes."""

        async def pace() -> None:
            await anyio.sleep(self._buckets[box.id].spend(1))

        parent = await self._fleet.auth.as_parent(box.id)
        logins = self._allowance(box, "fleet", _MOST_FLEET_LOGINS)
        if logins.value == 0:
            raise UnavailableError(f"this box already has {_MOST_FLEET_LOGINS} connections to its fleet")
        async with logins, until(stream.closed.wait):
            await pace()
            ssh = await asyncio.shield(self._ssh)
            if request.confirm:
                await stream.send({})
            await ssh.serve_box(FromBox(parent, pace, partial(self._allowance, box)), stream)

    async def _dispatch(self, machine: Box, stream: Stream, request: requests.Request, held: AsyncExitStack) -> None:
        """Hands the request to whatever serves it.

        A task's clean machine acts as the task's box, and shares its allowances. Only its drive is its own.
        """
        guest = self._fleet.guest
        box = await guest.served_by(Principal.of_box(machine), machine) if machine.serves else machine
        who = Principal.of_box(box)
        if isinstance(request, requests.Connect) and request.host == FLEET_HOST:
            await self._serve_fleet(box, stream, request)
            return
        if isinstance(request, requests.Connect):
            # Connections are counted apart from streams, since a connection lingers after its stream has closed.
            connections = self._allowance(box, "connection", MAX_INCOMING_STREAMS)
            if connections.value == 0:
                raise UnavailableError("this box has too many connections open")
            async with connections:
                await self._relay.serve(
                    stream, request.host, request.port, guest.relay_client(who, box, machine.purpose), request.confirm
                )
            return
        if not isinstance(request, requests.Service) and not self._buckets[box.id].allows():
            raise UnavailableError(f"this box is making over {CALLS_A_SECOND} calls a second", "slow down")
        if isinstance(request, requests.SetStatus | requests.Publish):  # These hold the database while they write.
            await self._take(self._allowance(box, "write", 1), stream, held)
        if isinstance(request, requests.FollowAgent | requests.ReadEvents):
            await self._take(self._allowance(box, "follower", _MOST_FOLLOWERS), stream, held)
        async with until(stream.closed.wait):
            if isinstance(request, requests.Resolve):
                records = await self._relay.look_up(
                    request.name, request.kind, guest.relay_client(who, box, machine.purpose)
                )
                as_hex = None if records is None else [record.hex() for record in records]
                await stream.send({"records": as_hex})
            elif not isinstance(request, requests.Service):
                reply = await Calls(self._fleet, who, box, machine, stream).answer(request)
                await stream.send({"reply": reply})
            elif request.op == "gateway":
                slots = self._allowance(box, "model request", MAX_REQUESTS_AT_ONCE)
                await self._gateway.serve(stream, guest.gateway_client(who, box, slots))
            else:
                async with self._allowance(machine, "drive", 1):
                    await guest.serve_drive(Principal.of_box(machine), machine, stream)
