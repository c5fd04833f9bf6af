"""Words each reply for a person at a terminal. With --json none of this runs."""

# Importing these registers their presenters.
from hopd.doors.cli.text import account, batches, boxes, caps, digest, forges, projects, runs, spending, tasks  # noqa: F401
from hopd.doors.cli.text.screen import Screen

__all__ = ["Screen"]
