"""Works out when a run's --timeout is up. Time that it spends waiting for its owner, or at a cap, does not count."""

from hopd.store.cap_records import Hold
from hopd.store.records import ABOUT_A_CAP, Ask, AskState, Run


def deadline_of(run: Run, asks: list[Ask], holds: list[Hold], now: float) -> float | None:
    """Returns the run's deadline, put off by the time that questions and spending caps have held the run up.

    Returns None if the run has no --timeout, or while it is held up. `asks` and `holds` are its box's.
    """
    if run.deadline is None:
        return None
    waits = [(hold.began_at, hold.ended_at) for hold in holds]
    for ask in asks:
        if _holds_up(run, ask):
            waits.append((ask.created_at, None if ask.state is AskState.OPEN else ask.closed_at or 0))
    deadline = run.deadline
    counted_until = run.started_at  # Waits may overlap, and no stretch of time is to be counted twice.
    for began_at, ended_at in sorted(waits, key=lambda wait: wait[0]):
        if began_at > deadline:
            continue
        if ended_at is None:
            return None
        end = min(ended_at, now)
        deadline += max(0, end - max(began_at, counted_until))
        counted_until = max(counted_until, end)
    return deadline


def _holds_up(run: Run, ask: Ask) -> bool:
    if ask.host == ABOUT_A_CAP:
        return False  # The question may be older than this box's wait, which its hold records.
    is_from_the_daemon = ask.host is not None
    return is_from_the_daemon or (ask.blocking and ask.run_id == run.id)
