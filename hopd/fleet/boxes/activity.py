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
    """What one box is doing, and when it last did. All times are by the event loop's clock."""

    under_way: Counter[Use] = field(default_factory=Counter)
    """How many uses of each kind are under way."""
    last_active: float = field(default_factory=current_time)
    last_notified: float = -math.inf
    """When the box's own `needs-you` last sent its owner a notice."""
    last_model_request: float = -math.inf
    cpu_sample: tuple[float, float] | None = None
    """When the box's CPU was last measured, and the seconds that it had used by then."""
    outages: dict[str, float] | None = None
    """When the model's API began to fail, for each run that it is failing. None until this daemon has seen a reply."""

    def touch(self) -> None:
        """Notes that the box is active, which starts the measuring of its idleness anew."""
        self.last_active = current_time()
        self.cpu_sample = None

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
        """Whether any use keeps the box awake. An asker does not, since a box may sleep while it awaits an answer."""
        return any(count for use, count in self.under_way.items() if use != "asker")


Activities = defaultdict[str, Activity]
"""Each box's activity, by its id."""
