"""A client for the parts of Nomad's HTTP API that hopd uses. It reads the same NOMAD_* variables as Nomad's CLI."""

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

_REQUEST_TIMEOUT = 20
_BLOCKING_QUERY_WAIT = 60
# Nomad allows 100 connections for each client.
_MAX_CONNECTIONS = 16


class DeniedError(DriverError):
    """Nomad refused the daemon's token."""


@dataclass(frozen=True)
class NomadAccess:
    """Where Nomad is, and what the daemon needs in order to talk to it."""

    address: str
    token: str
    scope: dict[str, str]
    """The query parameters of every request: the namespace, and the region if one is set."""
    tls: ssl.SSLContext
    server_name: str

    @classmethod
    def from_environment(cls, environ: Mapping[str, str] = os.environ) -> "NomadAccess":
        def setting(name: str) -> str:
            return environ.get(f"NOMAD_{name}", "").strip()

        address = setting("ADDR") or "http://127.0.0.1:4646"
        try:
            parts = urlsplit(address)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise DriverError(f"NOMAD_ADDR cannot be {address!r}", "write it as https://HOST:4646") from None
        token = setting("TOKEN")
        if not (token.isascii() and token.isprintable()):
            raise DriverError("NOMAD_TOKEN is not a token", "set it to the token's secret id")
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        variables = "NOMAD_CACERT or NOMAD_CAPATH"
        try:
            if setting("CACERT"):
                tls.load_verify_locations(setting("CACERT"))
            elif setting("CAPATH"):  # Nomad reads every file there, where OpenSSL would want them named by hash.
                for entry in os.scandir(setting("CAPATH")):
                    tls.load_verify_locations(entry.path)
            elif parts.scheme == "https":
                tls.load_default_certs()
            variables = "NOMAD_CLIENT_CERT and NOMAD_CLIENT_KEY"
            if setting("CLIENT_CERT") or setting("CLIENT_KEY"):
                tls.load_cert_chain(setting("CLIENT_CERT"), setting("CLIENT_KEY") or None, password="")
        except OSError as error:
            raise DriverError(f"{variables} cannot be used: {error.strerror}", "name PEM files that exist") from None
        if setting("SKIP_VERIFY").lower() in ("1", "t", "true"):
            tls.check_hostname = False
            tls.verify_mode = ssl.CERT_NONE
        scope = {"namespace": setting("NAMESPACE") or "default"}
        if setting("REGION"):
            scope["region"] = setting("REGION")
        return cls(address.rstrip("/"), token, scope, tls, setting("TLS_SERVER_NAME"))


class Nomad:
    def __init__(self, access: NomadAccess, client: httpx2.AsyncClient) -> None:
        self.access = access
        self._client = client

    async def request(self, method: str, path: str, body: object = None, **query: str) -> Any:
        """Returns the decoded reply, or None for a 404."""
        result, _ = await self._send(method, path, body, query)
        return result

    async def blocking_query(self, index: str, path: str, **query: str) -> tuple[Any, str]:
        """Waits up to a minute for the result to change after `index`. Returns the result and its new index."""
        return await self._send("GET", path, None, query | {"index": index, "wait": f"{_BLOCKING_QUERY_WAIT}s"})

    async def _send(self, method: str, path: str, body: object, query: dict[str, str]) -> tuple[Any, str]:
        """Returns the decoded reply and its index. A 404 gives None, and any other failure raises a DriverError."""
        access = self.access
        timeout = _REQUEST_TIMEOUT
        if "wait" in query:
            timeout += _BLOCKING_QUERY_WAIT
        try:
            reply = await self._client.request(
                method,
                f"{access.address}/v1/{path}",
                params=access.scope | query,
                json=body,
                headers={"X-Nomad-Token": access.token} if access.token else {},
                timeout=httpx2.Timeout(timeout, connect=5, pool=None),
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
        detail = " ".join(reply.text[:300].split())
        if reply.status_code in (401, 403):
            raise DeniedError(
                f"Nomad refused the daemon's token: {detail}",
                f"set NOMAD_TOKEN to one that may read nodes and run jobs in the namespace {access.scope['namespace']}",
            )
        if reply.status_code in (429, 502, 503, 504) or "leader" in detail:
            raise OutOfReachError(f"Nomad cannot answer just now: {detail}", "try again")
        raise DriverError(f"Nomad refused a request: {detail}", "check the daemon's NOMAD_* variables, and Nomad's log")


@asynccontextmanager
async def open_nomad(access: NomadAccess) -> AsyncIterator[Nomad]:
    # Ignore the host's proxy settings: they are meant for boxes' egress, and the proxy must not see the token.
    limits = httpx2.Limits(max_connections=_MAX_CONNECTIONS)
    async with httpx2.AsyncClient(verify=access.tls, limits=limits, trust_env=False) as client:
        yield Nomad(access, client)
