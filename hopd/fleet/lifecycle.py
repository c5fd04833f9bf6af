"""The states that a box's machine moves through."""

from hopd.store.records import State

TRANSITIONS: dict[State, frozenset[State]] = {
    State.OFF: frozenset({State.STARTING}),
    State.STARTING: frozenset({State.RUNNING, State.OFF}),
    State.RUNNING: frozenset({State.OFF}),
}


def states_before(state: State) -> list[State]:
    return [before for before, after in TRANSITIONS.items() if state in after]
