"""The rules of an errand, as tables."""

import pytest

from hopd.api.vocabulary import Status
from hopd.fleet.errands.phases import Facts, keep_or_archive, next_phase, outcome_of
from hopd.store.records import Options, Run
from hopd.store.task_records import Attempt, Errand, Leftover, Plan, Save, Task

CUT_SHORT = {"outcome": "failed", "cut_short": True}
UNSAVED = {"unsaved": [Leftover(text="it has a stash")]}
LATER_PUSH = {"only_pushes": True, "attempt_outcome": "done"}


def facts(
    work="done", steps=(), plan=(), keep=False, check=None, cwd="/home/dev", save=(), attempt_outcome=None, **errand
):
    """A run is given as its outcome, or as its fields. `save` is None if there is none."""
    runs = {
        role: Run.model_construct(**({"outcome": given} if isinstance(given, str) else given))
        for role, given in {"delegated": work, **dict(steps)}.items()
        if given
    }
    return Facts(
        Task.model_construct(keep=keep, plan=Plan(**dict(plan))),
        Attempt.model_construct(options=Options(cwd=cwd), check_command=check, outcome=attempt_outcome),
        Errand(box_id="box", user_id=1, **errand),
        None if save is None else Save.model_construct(**{"files": [], **dict(save)}),
        {role: run.model_copy(update={"outcome": Status(run.outcome)}) for role, run in runs.items()},
    )


FAILED_CHECK = {"check": "make", "steps": {"check": "failed"}, "plan": {"retries": 1}}


@pytest.mark.parametrize(
    ("phase", "given", "following"),
    [
        ("queued", {}, "preparing"),
        ("preparing", {}, "running"),
        ("preparing", {"rebuilding": True}, "closing"),
        ("preparing", LATER_PUSH, "publishing"),
        ("reopening", {}, "running"),
        ("reopening", LATER_PUSH, "saving"),
        ("running", {"cancelled": True}, "saving"),
        ("saving", {}, "closing"),
        ("saving", {"check": "make"}, "checking"),
        ("saving", {"check": "make", **LATER_PUSH}, "publishing"),
        ("saving", {"check": "make", "only_pushes": True}, "checking"),
        ("saving", {"plan": {"then": "ls"}}, "publishing"),
        ("saving", {"save": {"stragglers": True}}, "reviewing"),
        ("saving", {"visited": "during"}, "reviewing"),
        ("saving", {"visited": "during", "keep": True}, "closing"),
        ("saving", {"work": "rate-limited", "plan": {"wait_for_limit": True}}, "parked"),
        ("saving", {"work": "rate-limited", "plan": {"wait_for_limit": True}, "cancelled": True}, "closing"),
        ("parked", {}, "running"),
        ("parked", {"cancelled": True}, "closing"),
        ("checking", {"steps": {"check": "done"}}, "closing"),
        ("checking", {"steps": {"check": "done"}, "keep": True}, "reviewing"),
        ("checking", FAILED_CHECK, "reviewing"),
        ("reviewing", FAILED_CHECK, "reopening"),
        ("reviewing", FAILED_CHECK | {"plan": {}}, "closing"),
        ("reviewing", FAILED_CHECK | {"steps": {"check": CUT_SHORT}}, "closing"),
        ("reviewing", FAILED_CHECK | {"cancelled": True}, "closing"),
        ("reviewing", FAILED_CHECK | LATER_PUSH, "closing"),
        ("closing", {}, "finished"),
    ],
)
def test_the_next_phase(phase, given, following):
    assert next_phase(facts(phase=phase, **given)) == following


@pytest.mark.parametrize(
    ("given", "keeps", "because"),
    [
        ({}, False, ""),
        ({"work": "failed"}, False, ""),
        ({"keep": True}, True, ""),
        ({"work": "rate-limited"}, True, ""),
        (UNSAVED, True, "it has a stash"),
        ({"visited": "during"}, False, ""),
        ({"visited": "before"}, True, "it was used before its run began"),
        ({"visited": "after"}, True, "it was used after its diff was saved"),
        ({"work": CUT_SHORT}, True, "the task had not finished"),
        ({"work": CUT_SHORT | {"conversation": "c"}}, True, "the task can be continued"),
        ({"work": {"outcome": "failed", "reason": "the run was cut short, said the agent"}}, False, ""),
        ({"steps": {"check": CUT_SHORT}}, True, "the task had not finished"),
        ({"work": CUT_SHORT, **LATER_PUSH}, False, ""),
        ({"work": None}, False, ""),
        ({"work": None, "makes_a_machine": False}, True, ""),
        ({"work": None, "rebuilding": True, "keep": True, "visited": "before", **UNSAVED}, False, ""),
    ],
)
def test_whether_the_disk_is_kept(given, keeps, because):
    assert keep_or_archive(facts(**given), is_in_use=False, was_used_since=False) == (keeps, because)


@pytest.mark.parametrize("use", ["is_in_use", "was_used_since"])
def test_a_disk_that_is_used_is_kept(use):
    assert keep_or_archive(facts(), **{"is_in_use": False, "was_used_since": False, use: True}).keeps


@pytest.mark.parametrize(
    ("given", "outcome"),
    [
        ({}, "done"),
        ({"save": {"files": None}}, "failed"),
        ({"save": {"files": None}, "cwd": "/wrk/live"}, "done"),
        ({"save": {"files": None}, "cwd": "/wrkshop"}, "failed"),
        ({"work": None, "cancelled": True}, "cancelled"),
        ({"check": "make"}, "failed"),
        ({"check": "make", "steps": {"check": "done"}}, "done"),
        ({"steps": {"push": "failed"}, **LATER_PUSH}, "failed"),
    ],
)
def test_the_outcome(given, outcome):
    assert outcome_of(facts(**given))[0] == outcome


EXITED = {"outcome": "failed", "exit_code": 1, "reason": "the command exited with status 1", "is_plain_exit": True}
TIMED_OUT = {"outcome": "timed-out", "exit_code": 124, "reason": "the command ran past its --timeout"}
LOST = {"outcome": "failed", "exit_code": 125, "reason": "the box lost track of the run"}


@pytest.mark.parametrize(
    ("check", "run", "reason"),
    [
        ("make", EXITED | {"failure_lines": ["Error in b"]}, "the check `make` exited with status 1: Error in b"),
        (
            "make",
            TIMED_OUT | {"failure_lines": ["waiting"]},
            "the check `make` ran past its --timeout; last output: waiting",
        ),
        ("make", LOST, "the check `make` failed: the box lost track of the run"),
        ("make\n" + "x" * 99, EXITED, f"the check `make; {'x' * 33}…` exited with status 1"),
    ],
)
def test_the_reason_names_the_check_and_says_how_it_failed(check, run, reason):
    assert outcome_of(facts(check=check, steps={"check": run})) == ("failed", reason)
