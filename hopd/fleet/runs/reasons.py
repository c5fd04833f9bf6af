"""Words the reasons for which a run failed. Users read these in `ps`, in the digest and in notices."""

from box_guest.protocol.text import line
from hopd.api.vocabulary import Status
from hopd.fleet.runs.launch import SHELL
from hopd.store.records import Run

THE_COMMAND = "the command"
_LONGEST_COMMAND = 40


def subject_of(run: Run) -> str:
    """Returns what the run's own reason calls the program that ran."""
    return THE_COMMAND if run.agent == SHELL else "the agent"


def exited(subject: str, exit_code: int | None) -> str:
    return f"{subject} exited with status {exit_code}"


def timed_out(subject: str) -> str:
    return f"{subject} ran past its --timeout"


def with_command(name: str, command: str | None) -> str:
    """Returns a step's name with the start of its command, as in "the check `make test`". Pass a masked command."""
    lines = (" ".join(text.split()) for text in (command or "").replace("\\\n", " ").splitlines())
    on_one_line = "; ".join(filter(None, lines))
    return f"{name} `{line(on_one_line, _LONGEST_COMMAND)}`"


def explain_failure(name: str, run: Run, *, retries: int = 0) -> str:
    """Returns why a command failed, with `name` as the subject and its first failure as the evidence.

    For example: "the check `make test` exited with status 1: AssertionError in test_retry".
    """
    after_retries = ""
    if retries:
        after_retries = ", after 1 retry" if retries == 1 else f", after {retries} retries"
    output = next(iter(run.failure_lines), "")
    if run.is_plain_exit:
        summary = f"{exited(name, run.exit_code)}{after_retries}"
        return f"{summary}: {output}" if output else summary
    if run.outcome is Status.TIMED_OUT and not run.memory_shortage:
        summary = f"{timed_out(name)}{after_retries}"
    else:
        summary = f"{name} failed{after_retries}: {run.reason}"
    return f"{summary}; last output: {output}" if output else summary
