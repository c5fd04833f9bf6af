"""usage: box-guest browse URL [--full] [--timeout D]

Opens a page in a headless Chromium, under this box's egress policy, and prints
its title and its text after its scripts have run. The screenshot becomes the
surface "browser", and is kept as ~/.cache/box-guest/screenshot.png. Chromium is
installed on first use.

  --full        All of the text, and a screenshot of the whole page. Otherwise
                it is 20,000 characters and the first screen.
  --timeout D   Give up on a page that has not loaded by then, and exit 124
                (default: 45s)
"""

import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from box_guest.browser.devtools import RefusedError, start_chromium
from box_guest.browser.install import CACHE
from box_guest.browser.page import Page
from box_guest.commands.calls import call, show
from box_guest.commands.surface import publish
from box_guest.protocol import options
from box_guest.protocol.durations import format_duration, parse_duration
from box_guest.protocol.failure import CommandError
from box_guest.protocol.text import block, line

OPTIONS = {"--full": options.switch, "--timeout": options.value}
_TEXT_LIMIT = 20_000
_MIN_READ_TIMEOUT = 10
_LOCAL = ("localhost", "127.0.0.1", "0.0.0.0", "::1")


def run(words: list[str]) -> int:
    parsed = options.parse(words, OPTIONS)
    if parsed.end - parsed.start != 1:
        raise CommandError("browse takes one URL", "as in: box-guest browse https://example.org")
    url = checked_url(words[parsed.start])
    full = "--full" in parsed.options
    try:
        timeout = parse_duration(parsed.options.get("--timeout", "45s"))
    except ValueError as error:
        raise CommandError(str(error), "correct --timeout") from None
    timeout_message = f"{url} did not finish loading within {format_duration(timeout)}"
    try:
        with start_chromium() as devtools:
            page = Page(devtools, url)
            page.open()
            page.load(timeout)
            if page.failure:
                raise _explain(page)
            if not page.status and not page.loaded:
                raise CommandError(timeout_message, "its server is silent, or the owner has yet to allow the host", 124)
            devtools.set_timeout(max(timeout, _MIN_READ_TIMEOUT))
            if not page.loaded:
                devtools.call("Page.stopLoading")
            _report(page, full)
    except TimeoutError:
        raise CommandError(
            timeout_message, "a script in it may never end; if it is only slow, raise --timeout", 124
        ) from None
    except RefusedError as error:
        raise CommandError(f"Chromium could not show {url}: {error}", "check the URL", 1) from None
    except OSError as error:
        raise CommandError(f"Chromium could not be run: {error}", "check the box's disk", 1) from None
    if not page.loaded:
        raise CommandError(timeout_message, "what it had so far is above; to wait longer, raise --timeout", 124)
    if page.status >= 400:
        raise _http_error(page)
    return 0


def checked_url(address: str) -> str:
    """Returns the address as an http, https or file URL, or raises CommandError.

    A path to a file, or a host with no scheme, is read as a browser's address bar would read it.
    """
    is_a_path = address.startswith(("/", "./", "../"))
    if is_a_path or (address.endswith((".html", ".htm", ".svg")) and os.path.isfile(address)):
        return Path(address).resolve().as_uri()
    try:
        has_a_scheme = re.match(r"[A-Za-z][A-Za-z0-9+.-]*:(?!\d)", address)
        if not has_a_scheme:
            scheme = "http" if urlsplit(f"//{address}").hostname in _LOCAL else "https"
            address = f"{scheme}://{address}"
        parts = urlsplit(address)
        has_a_valid_host = parts.hostname and not re.search(r"[\s<>]", parts.hostname) and parts.port != 0
        if parts.scheme == "file" or (parts.scheme in ("http", "https") and has_a_valid_host):
            return address
    except ValueError:
        pass
    raise CommandError(f"{address[:200]!r} is not a web address", "give an http, https or file URL")


def _report(page: Page, full: bool) -> None:
    """Prints the page's title, URL and text, and publishes its screenshot."""
    title, text = page.read()
    if not full and len(text) > _TEXT_LIMIT:
        text = f"{text[:_TEXT_LIMIT]}\n[cut: {len(text) - _TEXT_LIMIT} more characters; --full prints them]"
    show(1, f"{line(title) or '(no title)'}\n{line(page.url, 2000)}\n\n{block(text.strip())}\n")
    image = page.screenshot(full)
    (CACHE / "screenshot.png").write_bytes(image)
    surface_url = publish("browser", "browser", image, caption=f"{title[:200]} · {page.url[:300]}")
    show(2, f"box-guest: screenshot at {surface_url}\n")


def _http_error(page: Page) -> CommandError:
    return CommandError(f"{page.url} answered with HTTP status {page.status}", "check the URL, or try again later", 1)


def _explain(page: Page) -> CommandError:
    """Explains a failed load. A policy refusal looks like any reset inside the box, so this asks the daemon."""
    if page.status >= 400:
        return _http_error(page)
    host = urlsplit(page.url).hostname or ""
    contact = call("explain", host=host)
    if contact.get("outcome") == "refused":
        hint = "its owner can allow the host with: egress set BOX POLICY"
        return CommandError(f"this box may not reach {host}: {contact['reason']}", hint, 1)
    if page.failure == "net::ERR_ABORTED":
        return CommandError(f"{page.url} is a download, or has no content", "fetch it with curl", 1)
    cause = contact.get("reason") or page.failure.removeprefix("net::ERR_").replace("_", " ").lower()
    return CommandError(f"{page.url} could not be loaded: {cause}", "check the URL, and that its server is up", 1)
