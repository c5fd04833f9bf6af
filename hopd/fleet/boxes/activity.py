"""What the daemon sees each box doing, for telling an idle box from one that is only quiet."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from anyio import current_time

Use = Literal["client", "model request", "held connection", "asker"]


@dataclass
class Activity:
    """Times are the event loop's."""

    under_way: Counter[Use] = field(default_factory=Counter)
    last_active: float = field(default_factory=current_time)
    last_notified: float = -math.inf
    """When the box's own `needs-you` last sent its owner a notice."""
    last_model_request: float = -math.inf
    cpu_sample: tuple[float, float] | None = None
    """When the box's CPU was last measured, and the seconds that it had used by then."""
    outages: dict[str, float] | None = None
    """For each run that the model's API is failing, since when. None until this daemon has seen the API's answer."""

    def touch(self) -> None:
        self.last_active, self.cpu_sample = current_time(), None

    @contextmanager
    def during(self, use: Use) -> Iterator[None]:
        self.under_way[use] += 1
        try:
            yield
        finally:
            self.under_way[use] -= 1
            self.touch()

    @property
    def in_use(self) -> bool:
        """An asker does not count, since a box may sleep while it waits for an answer."""
        return any(count for use, count in self.under_way.items() if use != "asker")


Activities = defaultdict[str, Activity]
"""By box id."""
