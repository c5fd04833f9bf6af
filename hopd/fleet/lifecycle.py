"""The states that a box's machine moves through."""

from hopd.store.records import State

TRANSITIONS: dict[State, frozenset[State]] = {
    State.QUEUED: frozenset({State.STARTING, State.ARCHIVED}),
    State.OFF: frozenset({State.STARTING, State.ARCHIVED}),
    State.ARCHIVED: frozenset(),
    State.STARTING: frozenset({State.RUNNING, State.SUSPENDED, State.OFF}),
    State.RUNNING: frozenset({State.SUSPENDED, State.OFF}),
    State.SUSPENDED: frozenset({State.STARTING, State.ARCHIVED}),
}


def states_before(state: State) -> list[State]:
    return [before for before, after in TRANSITIONS.items() if state in after]
