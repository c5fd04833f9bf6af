"""When a run's --timeout is up. The time that it spends waiting for its owner does not count."""

from hopd.store.records import Ask, AskState, Run


def deadline_of(run: Run, asks: list[Ask], now: float) -> float | None:
    """`asks` are its box's, oldest first. There is no deadline while one of them holds the run up."""
    if run.deadline is None:
        return None
    deadline, counted_until = run.deadline, run.started_at
    for ask in asks:
        holds_it_up = ask.host is not None or (ask.blocking and ask.run_id == run.id)
        if not holds_it_up or ask.created_at > deadline:
            continue
        if ask.state is AskState.OPEN:
            return None
        end = min(ask.closed_at or 0, now)
        deadline += max(0, end - max(ask.created_at, counted_until))
        counted_until = max(counted_until, end)
    return deadline
