"""What the daemon sees each box doing, for telling an idle one from a quiet one."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

Engagement = Literal["client", "model request", "held connection", "asker"]


@dataclass
class Activity:
    """Times are monotonic."""

    under_way: Counter[Engagement] = field(default_factory=Counter)
    last_active: float = field(default_factory=time.monotonic)
    last_asked: float = -math.inf
    last_called_owner: float = -math.inf
    last_model_request: float = field(default_factory=time.monotonic)
    """A new daemon cannot know, and assumes the one that keeps a box awake."""
    clients_so_far: int = 0
    cpu_sample: tuple[float, float] | None = None

    def touch(self) -> None:
        self.last_active, self.cpu_sample = time.monotonic(), None

    @contextmanager
    def during(self, what: Engagement) -> Iterator[None]:
        self.under_way[what] += 1
        self.clients_so_far += what == "client"
        if what == "model request":
            self.last_model_request = time.monotonic()
        try:
            yield
        finally:
            self.under_way[what] -= 1
            self.touch()

    @property
    def engaged(self) -> bool:
        return any(count for what, count in self.under_way.items() if what != "asker")

    @property
    def only_waiting(self) -> bool:
        """An agent that has called its model since it asked has put the question in the background, and works on."""
        return self.under_way["asker"] > 0 and self.last_asked >= self.last_model_request
