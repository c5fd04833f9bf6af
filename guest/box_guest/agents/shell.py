"""The adapter for a run with no agent: the task is a shell command, and its output is only text."""

import re
from collections.abc import Iterator

from box_guest.agents.adapter import Assignment, Event, Launch, Report, Steering, Step
from box_guest.agents.and_lists import stopping_at_failed_lists
from box_guest.protocol import BOX_GUEST_FOLDER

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
# This ends a set-up. It is also the EXIT trap, for a script that exits by itself, and so must act only once.
_END_A_SET_UP = """hopd_end() {{
    local hopd_status=$?
    if (( hopd_status == 0 )) && [[ -z ${{hopd_noted-}} ]]; then
        hopd_noted=1
        {box_guest} set_up {scratch} || hopd_status=$?
    fi
    exit "$hopd_status"
}}; trap hopd_end EXIT"""


def _stopping_at_a_failure(assignment: Assignment) -> str:
    """Returns a bash program that runs the script from the file `$0`, and stops at the first command that fails."""
    has_a_cut_off_writer = _READS_ONLY_THE_START.search(assignment.task)
    pipes = _FAIL_IN_PIPES_BUT_FOR_CUT_OFF_WRITERS if has_a_cut_off_writer else "set -o pipefail"
    if not assignment.is_a_set_up:
        return f'set -e; {pipes}; eval "$(<"$0")\n\nexit"'
    ending = _END_A_SET_UP.format(box_guest=f"{BOX_GUEST_FOLDER}/box_guest/bin/box-guest", scratch=assignment.scratch)
    return f'{ending}; set -e; {pipes}; eval "$(<"$0")\n\nhopd_end"'


class Shell:
    steering: Steering | None = None
    prints_events = False

    def credentials_for(self, model: str | None) -> tuple[str, ...]:
        return ()

    def launch(self, assignment: Assignment, folder: str) -> Launch:
        options = ["-c", _stopping_at_a_failure(assignment)] if assignment.stops_at_a_failure else []
        argv = ["sh", "-c", 'exec bash "$@" 2>&1', "sh", *options, f"{folder}/task"]
        script = stopping_at_failed_lists(assignment.task) if assignment.stops_at_a_failure else assignment.task
        return Launch(argv, "", files={"task": script})

    def conversation_files(self, conversation: str) -> list[str]:
        return []

    def is_heartbeat(self, event: Event) -> bool:
        return False

    def report(self, event: Event) -> Report | None:
        return None

    def steps(self, event: Event) -> Iterator[Step]:
        return iter(())


ADAPTER = Shell()
