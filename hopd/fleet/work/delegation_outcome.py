"""How an attempt at a delegated task went, as its records tell."""

from hopd.fleet.work.attempt import Attempt
from hopd.store.records import Role, Status

_STEP_NAMES: dict[Role, str] = {"check": "check", "push": "push", "then": "--then"}


async def outcome_of(attempt: Attempt) -> tuple[Status, str]:
    it, run = attempt.record, await attempt.run_of("delegated")
    if run is None or run.outcome is None:
        if it.cancelled:
            return Status.CANCELLED, "stopped before it began"
        return Status.FAILED, it.failure or "it could not be started"
    if it.push_of and (ending := await _bad_ending(attempt, "push")):
        return ending
    if run.outcome is Status.RATE_LIMITED and it.cancelled:
        return Status.CANCELLED, "stopped while it waited for its usage limit"
    if run.outcome is not Status.DONE:
        return run.outcome, run.reason
    for role, is_wanted in zip(_STEP_NAMES, (it.check_command, it.plan.push, it.plan.then), strict=True):
        if is_wanted and (ending := await _bad_ending(attempt, role)):
            return ending
    return run.outcome, run.reason


async def _bad_ending(attempt: Attempt, role: Role) -> tuple[Status, str] | None:
    it, name, step = attempt.record, _STEP_NAMES[role], await attempt.run_of(role)
    if step is None and it.cancelled:
        return Status.CANCELLED, f"stopped before its {name}"
    if step is None:
        return Status.FAILED, f"its {name} did not run{it.failure and f': {it.failure}'}"
    if step.outcome is Status.CANCELLED:
        return Status.CANCELLED, f"stopped during its {name}"
    if step.outcome is Status.DONE:
        return None
    retried = f", after {it.retries_used} {'retry' if it.retries_used == 1 else 'retries'}" * (it.retries_used > 0)
    return Status.FAILED, f"its {name} failed{retried * (role == 'check')}: {step.reason}"
