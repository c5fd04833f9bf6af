"""An httpx transport for the URLs that users give. Each connection passes the same address guards as a box's."""

import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

import anyio
import httpcore2
import httpx2
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from hopd.egress.dialer import Dialer

_HANDSHAKE_TIMEOUT = 60


class GuardedTransport(httpx2.AsyncBaseTransport):
    """Opens one connection for each request, so that the guards see every request's host."""

    def __init__(self, dialer: Dialer, tls: ssl.SSLContext) -> None:
        self._dialer = dialer
        self._tls = tls

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url = request.url
        host = url.raw_host.decode()
        is_secure = url.scheme == "https"
        port = url.port or (443 if is_secure else 80)
        route = await self._dialer.dial(host, port, "https" if is_secure else "http")
        try:
            stream: ByteStream = route.stream
            target = url.raw_path
            headers = request.headers.raw
            if is_secure:
                with anyio.fail_after(_HANDSHAKE_TIMEOUT):
                    stream = await TLSStream.wrap(
                        stream, hostname=host, ssl_context=self._tls, standard_compatible=False
                    )
            elif route.proxy_headers is not None:
                # The stream leads to a proxy, which needs the whole URL.
                target = b"http://" + url.netloc + url.raw_path
                headers = [*headers, *route.proxy_headers]
            address = httpcore2.URL(scheme=url.raw_scheme, host=url.raw_host, port=port, target=target)
            connection = httpcore2.AsyncHTTP11Connection(address.origin, _NetworkStream(stream))
            with _as_transport_errors():
                assert isinstance(request.stream, httpx2.AsyncByteStream)
                reply = await connection.handle_async_request(
                    httpcore2.Request(
                        request.method, address, headers=headers, content=request.stream, extensions=request.extensions
                    )
                )
        except BaseException:
            await anyio.aclose_forcefully(route.stream)
            raise
        return httpx2.Response(reply.status, headers=reply.headers, stream=_Body(reply, route.stream))


@contextmanager
def _as_transport_errors() -> Iterator[None]:
    try:
        yield
    except (httpcore2.ProtocolError, httpcore2.NetworkError, anyio.BrokenResourceError, OSError) as error:
        raise httpx2.TransportError(str(error)) from error


class _NetworkStream(httpcore2.AsyncNetworkStream):
    """Lets httpcore use a connection that has been dialled already."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        try:
            with anyio.fail_after(timeout):
                return await self._stream.receive(max_bytes)
        except anyio.EndOfStream:
            return b""

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if buffer:
            with anyio.fail_after(timeout):
                await self._stream.send(buffer)

    async def aclose(self) -> None:
        await anyio.aclose_forcefully(self._stream)


class _Body(httpx2.AsyncByteStream):
    """A reply's body. Closing it closes the connection too."""

    def __init__(self, reply: httpcore2.Response, connection: ByteStream) -> None:
        self._reply = reply
        self._connection = connection

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _as_transport_errors():
            async for chunk in self._reply.aiter_stream():
                yield chunk

    async def aclose(self) -> None:
        await anyio.aclose_forcefully(self._connection)
