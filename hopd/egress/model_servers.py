"""Where a model's requests go: to its maker, at the operator's URL, or to a user's endpoint."""

import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field

import anyio
import httpx2

from hopd.api.endpoints import Api, Auth
from hopd.core.errors import HopdError, RefusedError, UnavailableError
from hopd.egress.dialects import MAKERS
from hopd.egress.http import Headers
from hopd.egress.proxies import Proxies

_VERSION = re.compile(r"/v\d\w*(/|$)")


@dataclass(frozen=True)
class ModelServer:
    """A user's endpoint, with its key."""

    name: str
    url: str
    api: Api
    auth: Auth
    key: bytes = field(repr=False)

    def url_of(self, path: str) -> str:
        """Returns the URL for a path that starts with /v1. An OpenAI client's base URL may have its own version."""
        own_path = httpx2.URL(self.url).path
        has_a_version = _VERSION.search(own_path) if self.api == "openai" else own_path.endswith("/v1")
        return self.url + (path.removeprefix("/v1") if has_a_version else path)

    def authorize(self, headers: Headers) -> Headers:
        if not self.key:
            return headers
        if self.auth == "bearer":
            return [*headers, (b"authorization", b"Bearer " + self.key)]
        # Azure's OpenAI API reads the second of these.
        names = (b"x-api-key", b"api-key") if self.api == "openai" else (b"x-api-key",)
        return [*headers, *((name, self.key) for name in names)]


async def send(transport: httpx2.AsyncBaseTransport, request: httpx2.Request) -> httpx2.Response:
    """Sends a request, and follows no redirect, so that its key goes nowhere else.

    Raises RefusedError if trying again is no use, and UnavailableError if it may be.
    """
    try:
        return await transport.handle_async_request(request)
    except HopdError:
        raise
    except ssl.SSLCertVerificationError as error:
        hint = "the operator can add its authority with --box-ca-file"
        raise RefusedError(f"its certificate did not verify: {error.verify_message}", hint) from None
    except (httpx2.HTTPError, OSError, anyio.BrokenResourceError, anyio.EndOfStream) as error:
        raise UnavailableError(type(error).__name__) from None


def redirect_in_words(response: httpx2.Response) -> str:
    target = response.headers.get("location", "nowhere").partition("?")[0][:200]
    return f"redirects to {target} ({response.status_code}), and hopd sends a key nowhere else"


def transports_to_makers(
    urls: Mapping[str, str], proxies: Proxies, tls: ssl.SSLContext
) -> dict[str, httpx2.AsyncBaseTransport]:
    """Returns a transport for each maker's API, by its dialect's name. The operator's URLs pass no address guard."""
    transports: dict[str, httpx2.AsyncBaseTransport] = {}
    for dialect in MAKERS:
        url = httpx2.URL(urls[dialect.url_setting])
        if url.scheme == "https":
            proxy = proxies.choose("https", url.host, url.port or 443)
        else:
            proxy = proxies.choose("http", url.host, url.port or 80)
        limits = httpx2.Limits(max_connections=None)
        transports[dialect.name] = httpx2.AsyncHTTPTransport(tls, limits=limits, proxy=proxy and proxy.geturl())
    return transports
