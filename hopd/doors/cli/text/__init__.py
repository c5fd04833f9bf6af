"""Words each reply for a person at a terminal. With --json none of this runs."""

# Importing these registers their presenters.
from hopd.doors.cli.text import (  # noqa: F401
    account,
    batches,
    boxes,
    caps,
    digest,
    endpoints,
    forges,
    projects,
    runs,
    spending,
    steering,
    tasks,
)
from hopd.doors.cli.text.screen import Screen

__all__ = ["Screen"]
