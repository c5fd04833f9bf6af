"""Finds, in the log of a CI job, the end of the step that failed. The end of the log itself is only the clean-up."""

import re
from contextlib import suppress
from datetime import datetime

from box_guest.protocol.text import block

MOST_LINES = 200
MOST_CHARACTERS = 16_000
_LONGEST_LINE = 2000
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_STAMPED = re.compile(r"\ufeff?(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.\d+)?Z ?(.*)", re.DOTALL)
_FAILURE = re.compile(r"##\[error\]|\s*❌\s+Failure - ")
"""Matches the line with which GitHub's runner, or Gitea's, ends a step that has failed."""
_GITLAB_CLEAN_UP = re.compile(r"section_start:\d+:(after_script|archive_cache|upload_artifacts|cleanup_file_variables)")
_GITLAB_SECTION = re.compile(r"section_(start|end):\d+:[^\r\n]*\r")


def end_of_actions_step(log: str, started_at: float | None, completed_at: float | None) -> str:
    """Returns the end of a step of GitHub's or Gitea's Actions, whose logs have the time at the start of each line."""
    every_line = []
    in_step = []
    written_at = 0.0
    for line in log.split("\n"):
        if stamped := _STAMPED.fullmatch(line):
            line = stamped[2]
            with suppress(ValueError):
                written_at = datetime.fromisoformat(f"{stamped[1]}Z").timestamp()
        every_line.append(line)
        if started_at and completed_at and started_at <= written_at <= completed_at:
            in_step.append(line)
    lines = in_step or every_line
    # A step's times are whole seconds, so the next step may have begun within them. Gitea 1.25 gives no steps.
    errors = [number for number, line in enumerate(lines) if _FAILURE.match(line)]
    return _end_of(lines[: errors[-1] + 1] if errors else lines)


def end_of_gitlab_script(log: str) -> str:
    """Returns the end of a GitLab job's own script, without the sections that the runner adds after it."""
    if clean_up := _GITLAB_CLEAN_UP.search(log):
        log = log[: clean_up.start()]
    return _end_of(_GITLAB_SECTION.sub("", log).split("\n"))


def _end_of(lines: list[str]) -> str:
    kept: list[str] = []
    room = MOST_CHARACTERS
    for line in reversed(lines[-MOST_LINES:]):
        # A progress bar redraws its line after each carriage return.
        last_drawn = line.rstrip("\r").rpartition("\r")[2]
        plain = block(_COLOUR.sub("", last_drawn))[:_LONGEST_LINE]
        room -= len(plain) + 1
        if room < 0:
            break
        kept.append(plain)
    return "\n".join(reversed(kept)).strip()
