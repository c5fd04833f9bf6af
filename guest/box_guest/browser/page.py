"""Loads one page, and reads what its scripts have made of it."""

import base64
import time
from contextlib import suppress
from dataclasses import dataclass

from box_guest.browser.devtools import DevTools, Message, RefusedError

_START_TIMEOUT = 300
_NETWORK_IDLE_TIMEOUT = 5
_MAX_SCREENSHOT_HEIGHT = 16_000
_MAX_SCREENSHOT_SIZE = 5 * 1024 * 1024
_READ_JS = """(root => [document.title, root ? root.innerText ?? root.textContent : "", location.href].map(String))
    (document.body ?? document.documentElement)"""


@dataclass
class Page:
    """A page's loading state. After a redirect, even one by a script, it describes the new page."""

    devtools: DevTools
    url: str
    status: int = 0
    failure: str = ""
    """Chromium's name for the load error, such as net::ERR_CONNECTION_RESET."""
    loaded: bool = False
    idle: bool = False
    _frame: str = ""
    _loader: str = ""

    def open(self) -> None:
        """Creates a blank tab, attaches to it, and subscribes to its events."""
        tools = self.devtools
        tools.set_timeout(_START_TIMEOUT)
        self._frame = tools.call("Target.createTarget", url="about:blank")["targetId"]
        tools.session = tools.call("Target.attachToTarget", targetId=self._frame, flatten=True)["sessionId"]
        for domain in ("Page", "Network", "Inspector"):
            tools.call(f"{domain}.enable")
        tools.call("Page.setLifecycleEventsEnabled", enabled=True)
        tools.on_event = self._on_event

    def load(self, timeout: float) -> None:
        """Navigates to the URL. On a timeout it returns with `loaded` false, rather than raise."""
        tools = self.devtools
        tools.set_timeout(timeout)
        end = tools.deadline
        with suppress(TimeoutError):
            failure = tools.call("Page.navigate", url=self.url).get("errorText", "")
            self.failure = self.failure or failure
            while not self.idle and not self.failure:
                if self.loaded:
                    # Wait only briefly for the network to go idle, since a page that polls is never idle.
                    tools.deadline = min(tools.deadline, time.monotonic() + _NETWORK_IDLE_TIMEOUT)
                else:
                    tools.deadline = end
                tools.receive()

    def _on_event(self, method: str, event: Message) -> None:
        is_main_document = event.get("frameId") == self._frame and event.get("type") == "Document"
        if method == "Page.javascriptDialogOpening":
            self.devtools.send("Page.handleJavaScriptDialog", accept=False)
        elif method == "Network.requestWillBeSent" and is_main_document:
            self.url = event["request"]["url"]
            self._loader = event["loaderId"]
            self.status = 0
            self.loaded = False
            self.idle = False
        elif method == "Network.responseReceived" and is_main_document:
            self.status = event["response"]["status"]
        elif method == "Network.loadingFailed" and event["requestId"] == self._loader and not event.get("canceled"):
            self.failure = event["errorText"]
        elif method == "Page.lifecycleEvent" and event["loaderId"] == self._loader:
            if event["name"] == "load":
                self.loaded = True
            elif event["name"] == "networkIdle" and self.loaded:
                self.idle = True

    def read(self) -> tuple[str, str]:
        """Returns the page's title and text. They are read in an isolated world, which its scripts cannot alter."""
        world = self.devtools.call("Page.createIsolatedWorld", frameId=self._frame)["executionContextId"]
        reply = self.devtools.call("Runtime.evaluate", expression=_READ_JS, contextId=world, returnByValue=True)
        if "value" not in reply["result"]:
            raise RefusedError("its text could not be read")
        title, text, self.url = reply["result"]["value"]
        return title, text

    def screenshot(self, full: bool) -> bytes:
        """Returns a PNG of the first screen, or with `full` of the whole page. It is a JPEG if a PNG is too large."""
        area: Message = {}
        if full:
            size = self.devtools.call("Page.getLayoutMetrics")["cssContentSize"]
            clip = {
                "x": 0,
                "y": 0,
                "width": min(size["width"], 2560),
                "height": min(size["height"], _MAX_SCREENSHOT_HEIGHT),
            }
            area = {"captureBeyondViewport": True, "clip": clip | {"scale": 1}}
        for form in ({"format": "png"}, {"format": "jpeg", "quality": 70}, {"format": "jpeg", "quality": 10}):
            image = base64.b64decode(self.devtools.call("Page.captureScreenshot", **area, **form)["data"])
            if len(image) <= _MAX_SCREENSHOT_SIZE:
                return image
        raise RefusedError("its screenshot is too large")
