"""How a slow operation tells its caller what it is doing."""

from collections.abc import Callable

Progress = Callable[[str], None]


def ignore_progress(_: str) -> None:
    pass
