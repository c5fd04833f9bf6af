"""The little of Nomad's HTTP API that hopd uses, reached as Nomad's own command line would reach it."""

import os
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import httpx2

from hopd.drivers.cluster import OutOfReachError
from hopd.drivers.protocol import DriverError

_PATIENCE = 20
_LONGEST_WAIT = 60
# Nomad allows each client 100.
_CONNECTIONS = 16


class DeniedError(DriverError):
    pass


@dataclass(frozen=True)
class Access:
    address: str
    token: str
    scope: dict[str, str]
    tls: ssl.SSLContext
    server_name: str

    @classmethod
    def from_environment(cls, environ: Mapping[str, str] = os.environ) -> "Access":
        def given(name: str) -> str:
            return environ.get(f"NOMAD_{name}", "").strip()

        address = given("ADDR") or "http://127.0.0.1:4646"
        try:
            parts = urlsplit(address)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise DriverError(f"NOMAD_ADDR cannot be {address!r}", "write it as https://HOST:4646") from None
        if not (given("TOKEN").isascii() and given("TOKEN").isprintable()):
            raise DriverError("NOMAD_TOKEN is not a token", "set it to the token's secret id")
        tls, reading = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), "NOMAD_CACERT or NOMAD_CAPATH"
        try:
            if given("CACERT"):
                tls.load_verify_locations(given("CACERT"))
            elif given("CAPATH"):  # Nomad reads every file there, where OpenSSL would want them named by hash.
                for entry in os.scandir(given("CAPATH")):
                    tls.load_verify_locations(entry.path)
            elif parts.scheme == "https":
                tls.load_default_certs()
            reading = "NOMAD_CLIENT_CERT and NOMAD_CLIENT_KEY"
            if given("CLIENT_CERT") or given("CLIENT_KEY"):
                tls.load_cert_chain(given("CLIENT_CERT"), given("CLIENT_KEY") or None, password="")
        except OSError as error:
            raise DriverError(f"{reading} cannot be used: {error.strerror}", "name PEM files that exist") from None
        if given("SKIP_VERIFY").lower() in ("1", "t", "true"):
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        scope = {"namespace": given("NAMESPACE") or "default"} | (
            {"region": given("REGION")} if given("REGION") else {}
        )
        return cls(address.rstrip("/"), given("TOKEN"), scope, tls, given("TLS_SERVER_NAME"))


class Nomad:
    def __init__(self, access: Access, client: httpx2.AsyncClient) -> None:
        self.access = access
        self._client = client

    async def ask(self, method: str, path: str, body: object = None, **query: str) -> Any:
        """None if there is no such thing."""
        return (await self._send(method, path, body, query))[0]

    async def after(self, index: str, path: str, **query: str) -> tuple[Any, str]:
        """Waits a while for the answer to change since that index, and returns it with its own."""
        return await self._send("GET", path, None, query | {"index": index, "wait": f"{_LONGEST_WAIT}s"})

    async def _send(self, method: str, path: str, body: object, query: dict[str, str]) -> tuple[Any, str]:
        access = self.access
        try:
            reply = await self._client.request(
                method,
                f"{access.address}/v1/{path}",
                params=access.scope | query,
                json=body,
                headers={"X-Nomad-Token": access.token} if access.token else {},
                timeout=httpx2.Timeout(_PATIENCE + _LONGEST_WAIT * ("wait" in query), connect=5, pool=None),
                extensions={"sni_hostname": access.server_name} if access.server_name else {},
            )
        except (httpx2.HTTPError, ssl.SSLError) as error:
            raise OutOfReachError(
                f"Nomad does not answer at {access.address}: {str(error) or type(error).__name__}",
                "check that it runs, and the daemon's NOMAD_ADDR and TLS variables",
            ) from None
        if reply.status_code == 404:
            return None, "0"
        if reply.is_success:
            try:
                return reply.json(), reply.headers.get("X-Nomad-Index", "0")
            except ValueError:
                raise DriverError(f"{access.address} does not answer as Nomad does", "check NOMAD_ADDR") from None
        words = " ".join(reply.text[:300].split())
        if reply.status_code in (401, 403):
            raise DeniedError(
                f"Nomad refused the daemon's token: {words}",
                f"set NOMAD_TOKEN to one that may read nodes and run jobs in the namespace {access.scope['namespace']}",
            )
        if reply.status_code in (429, 502, 503, 504) or "leader" in words:
            raise OutOfReachError(f"Nomad cannot answer just now: {words}", "try again")
        raise DriverError(f"Nomad refused a request: {words}", "check the daemon's NOMAD_* variables, and Nomad's log")


@asynccontextmanager
async def open_nomad(access: Access) -> AsyncIterator[Nomad]:
    # The host's proxy is for the boxes' way out, and must not see the token.
    limits = httpx2.Limits(max_connections=_CONNECTIONS)
    async with httpx2.AsyncClient(verify=access.tls, limits=limits, trust_env=False) as client:
        yield Nomad(access, client)
