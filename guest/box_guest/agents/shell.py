"""The adapter for a run with no agent: the task is a shell command, and its output is only text."""

import re
from collections.abc import Iterator

from box_guest.agents.adapter import Assignment, Event, Launch, Report, Step

_READS_ONLY_THE_START = re.compile(
    r"\byes\b[^\n]*\||\|&?\s*(head\b|[ef]?grep\b[^|\n]*\s(-\w*[qml]|--quiet|--silent|--max-count)|rg\b|sed\b|awk\b|read\b)"
)
"""Matches a pipeline whose reader may stop before its writer has finished, as `head` and `grep -q` do."""
# Under pipefail, a writer that such a reader has cut off fails its pipeline, which reverses the outcome of an `if`. So
# a script with such a pipeline gets this trap instead, which checks a pipeline's statuses before the next command. A
# writer that was cut off has the status 141.
_FAIL_IN_PIPES_BUT_FOR_CUT_OFF_WRITERS = """set -T; trap '
    hopd_statuses=("${PIPESTATUS[@]}")
    for hopd_status in "${hopd_statuses[@]}"; do
        (( hopd_statuses[-1] != 0 || hopd_status == 0 || hopd_status == 141 )) || exit "$hopd_status"
    done' DEBUG"""


def _stopping_at_a_failure(script: str) -> str:
    """Returns a bash program that runs the script from the file `$0`, and stops at the first command that fails."""
    pipes = _FAIL_IN_PIPES_BUT_FOR_CUT_OFF_WRITERS if _READS_ONLY_THE_START.search(script) else "set -o pipefail"
    return f'set -e; {pipes}; eval "$(<"$0")\n\nexit"'


class Shell:
    credentials: tuple[str, ...] = ()
    prints_events = False

    def launch(self, assignment: Assignment, folder: str) -> Launch:
        options = ["-c", _stopping_at_a_failure(assignment.task)] if assignment.stops_at_a_failure else []
        argv = ["sh", "-c", 'exec bash "$@" 2>&1', "sh", *options, f"{folder}/task"]
        return Launch(argv, "", files={"task": assignment.task})

    def conversation_files(self, conversation: str) -> list[str]:
        return []

    def is_heartbeat(self, event: Event) -> bool:
        return False

    def report(self, event: Event) -> Report | None:
        return None

    def steps(self, event: Event) -> Iterator[Step]:
        return iter(())


ADAPTER = Shell()
