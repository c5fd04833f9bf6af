"""The steps of making, starting and copying a machine, and how long each may take."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum

import anyio

from box_guest.protocol.durations import format_duration, parse_duration
from hopd.core.errors import UnavailableError
from hopd.settings import Settings

_BULK_TIMEOUT = 30 * 60


class Step(Enum):
    """A step that has a deadline. The value is how an error message names the step."""

    COPY = "copying the box's disk and memory"
    FIND = "looking for the box's machine"
    LAUNCH = "launching the box's machine"
    WARM_UP = "the new box's first command"
    SAVE = "saving the box's disk and memory"
    HOME_FILES = "putting the files of home set in the box"
    PACKAGES = "installing the box's packages"


# The other steps take longer the more data there is. A launch may have to unpack an image, or send it to a node.
_QUICK_STEPS = (Step.FIND, Step.WARM_UP)


class StepTimedOutError(UnavailableError):
    def __init__(self, step: Step, seconds: float) -> None:
        super().__init__(
            f"{step.value} did not finish within {format_duration(seconds)}",
            "try again; on a slow or busy host, raise the daemon's --boot-timeout above that",
        )


class Deadlines:
    def __init__(self, settings: Settings) -> None:
        self.boot_timeout = parse_duration(settings.boot_timeout)

    @contextmanager
    def limit(self, step: Step) -> Iterator[None]:
        """Cancels the block if it takes too long, and raises StepTimedOutError."""
        seconds = self.boot_timeout if step in _QUICK_STEPS else max(self.boot_timeout, _BULK_TIMEOUT)
        with anyio.move_on_after(seconds) as scope:
            yield
        if scope.cancelled_caught:
            raise StepTimedOutError(step, seconds)
