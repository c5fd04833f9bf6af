"""Says in a few words what a busy box is doing now, for `top` and for the progress of `wait`."""

from box_guest.agents import load_adapter
from box_guest.agents.adapter import Step
from hopd.doors.steps import read_steps
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.fleet import Fleet
from hopd.fleet.runs.failure_lines import last_words
from hopd.fleet.views.glances import Glance
from hopd.store.records import Run
from hopd.store.task_records import Phase

_LINES_READ = 10
_LONGEST = 300
_PHASES: dict[Phase | None, str] = {
    Phase.QUEUED: "waiting for a machine",
    Phase.PREPARING: "preparing its machine",
    Phase.REOPENING: "waking its machine",
    Phase.RUNNING: "starting",
    Phase.SAVING: "saving the work",
    Phase.CHECKING: "checking",
    Phase.IN_REVIEW: "being reviewed",
    Phase.PUBLISHING: "pushing",
    Phase.INSPECTING: "finishing",
    Phase.CLOSING: "finishing",
}
_ROLES = {
    "clone": "cloning",
    "setup": "setting up",
    "prepare": "setting up",
    "refresh": "setting up",
    "check": "checking",
    "base": "checking the base",
    "review": "being reviewed",
    "hook": "running the pre-commit hook",
    "push": "pushing",
    "then": "running --then",
}


def what_it_is_doing(fleet: Fleet, who: Principal, glance: Glance) -> str:
    """Returns words that may be the box's own, and so have to be escaped."""
    box, run = glance.view, glance.run
    if run is None:
        return box.message or _PHASES.get(glance.phase) or box.status
    latest = _latest_step(run, fleet.logs.tail(who, glance.box, run, _LINES_READ))
    words = ": ".join(filter(None, [_ROLES.get(run.role), latest])) or box.message or run.task
    return " ".join(words[:_LONGEST].split())


def _latest_step(run: Run, lines: list[str]) -> str:
    adapter = load_adapter(run.agent)
    if not adapter.prints_events:
        return "".join(last_words(lines, 1))
    for line in reversed(lines):
        for step in reversed(list(read_steps(adapter, line))):
            if isinstance(step, Step) and step.kind in ("tool", "text"):
                return f"{step.tool} {step.text[:_LONGEST]}".strip()
    return ""
