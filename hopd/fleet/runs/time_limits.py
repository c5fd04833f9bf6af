"""Works out when a run's --timeout is up. The time that the run spends waiting for its owner does not count."""

from hopd.store.records import Ask, AskState, Run


def deadline_of(run: Run, asks: list[Ask], now: float) -> float | None:
    """Returns the run's deadline, put off by the time that questions have held the run up.

    Returns None if the run has no --timeout, or while a question holds it up. `asks` are its box's, oldest first.
    """
    if run.deadline is None:
        return None
    deadline = run.deadline
    counted_until = run.started_at  # Questions may overlap, and no stretch of time is to be counted twice.
    for ask in asks:
        is_from_the_daemon = ask.host is not None
        holds_up_the_run = is_from_the_daemon or (ask.blocking and ask.run_id == run.id)
        if not holds_up_the_run or ask.created_at > deadline:
            continue
        if ask.state is AskState.OPEN:
            return None
        end = min(ask.closed_at or 0, now)
        deadline += max(0, end - max(ask.created_at, counted_until))
        counted_until = max(counted_until, end)
    return deadline
