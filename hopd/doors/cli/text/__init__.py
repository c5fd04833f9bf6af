"""Words each reply for a person at a terminal. With --json none of this runs."""

from hopd.doors.cli.text import account, batches, boxes, caps, digest, projects, runs, spending, tasks  # noqa: F401  They register.
from hopd.doors.cli.text.screen import Screen

__all__ = ["Screen"]
