"""The rules of an errand: which phase comes next, whether the disk is kept, and how it all went.

Each is a function of the task's records alone, so a daemon that starts after a crash decides as the last one would.
"""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from box_guest.protocol import SHARED_FOLDER
from hopd.api.vocabulary import AttemptKind, Status
from hopd.fleet.runs.launch import SHELL
from hopd.fleet.runs.reasons import THE_COMMAND, explain_failure, with_command
from hopd.fleet.runs.status import closing_question
from hopd.store.records import Role, Run
from hopd.store.task_records import Attempt, Errand, LeftoverKind, Phase, Save, Task

_STEP_NAMES: dict[Role, str] = {"check": "the check", "push": "the push", "then": "the --then command"}
_ROLES_AFTER_THE_SAVE: tuple[Role, ...] = ("check", "hook", "push", "then")
_VISITS = {"before": "it was used before its run began", "after": "it was used after its diff was saved"}
"""The reason to keep a box, by when someone was in it. Each follows "the box was kept, because"."""


@dataclass(frozen=True)
class Facts:
    """The records on which the rules decide: a task, its errand, and that errand's attempt with its save and runs."""

    task: Task
    attempt: Attempt
    errand: Errand
    save: Save | None = None
    """The attempt's own save, if it has one yet."""
    runs: Mapping[Role, Run] = field(default_factory=dict)
    """The attempt's latest run of each role. A clone, a set-up, a hook or a push counts only if it is this errand's."""
    has_messages: bool = False
    """Whether the owner has said something that the agent has not had yet."""

    @property
    def work(self) -> Run | None:
        """The run of the task itself, if it has had one."""
        return self.runs.get("delegated")

    def succeeded(self, role: Role) -> bool:
        return role in self.runs and self.runs[role].outcome is Status.DONE

    def has_ended(self, role: Role, *, even_if_cut_short: bool = False) -> bool:
        """Returns whether that step has an outcome. By default, one that lost its machine or network does not count."""
        run = self.runs.get(role)
        if run is None or run.outcome is None:
            return False
        return even_if_cut_short or not (run.cut_short or run.lost_connections)

    @property
    def is_under_way(self) -> bool:
        """Whether one of the attempt's runs has not ended yet."""
        return any(run.outcome is None for run in self.runs.values())

    @property
    def checks_in_place(self) -> bool:
        return self.task.plan.check_in_place or self.works_in_a_shared_folder

    @property
    def has_a_clean_check(self) -> bool:
        return bool(self.attempt.check_command) and not self.checks_in_place

    @property
    def needs_clean_machines(self) -> bool:
        pushes = self.task.plan.push or self.errand.only_pushes
        return self.has_a_clean_check or (pushes and not self.works_in_a_shared_folder)

    @property
    def obstacle(self) -> str:
        """Why the save cannot be taken for the result of a run that succeeded. It is empty if it can."""
        if self.save is None or self.attempt.is_planning:
            return ""
        # What is in a shared folder outlives the box, with or without a save.
        if self.save.has_failed and not self.works_in_a_shared_folder:
            return "the task's work was not saved"
        kinds = {LeftoverKind.UNFINISHED, LeftoverKind.WORKTREE}
        if self.save.branch_is_empty:
            kinds.add(LeftoverKind.ASIDE)
        return next((leftover.text for leftover in self.save.leftovers if leftover.kind in kinds), "")

    @property
    def can_be_checked(self) -> bool:
        is_no_result = self.obstacle or self.question or self.resolves_a_conflict or self.attempt.is_planning
        return self.succeeded("delegated") and not is_no_result

    @property
    def has_a_plan_to_approve(self) -> bool:
        return self.attempt.is_planning and self.succeeded("delegated") and not self.errand.cancelled

    @property
    def goes_on_with_messages(self) -> bool:
        has_a_conversation = self.work is not None and bool(self.work.conversation)
        is_the_agents = not (self.errand.only_pushes or self.errand.reviewer or self.is_combining)
        return self.has_messages and has_a_conversation and is_the_agents and not self.errand.is_abandoned

    @property
    def is_combining(self) -> bool:
        """Whether the attempt is one of `merge`'s own, and not a follow-up to its result."""
        own_kinds = (AttemptKind.FIRST, AttemptKind.RETRY, AttemptKind.COMBINE)
        return self.errand.combination is not None and self.attempt.kind in own_kinds

    @property
    def resolves_a_conflict(self) -> bool:
        return self.errand.combination is not None and bool(self.errand.combination.conflicts)

    @property
    def is_partly_combined(self) -> bool:
        """Whether the attempt lacks a branch that `merge` has not left out. Such work is never ready."""
        combination = self.errand.combination
        if combination is None:
            return False
        is_behind = combination.arranged_for is None or self.attempt.number < combination.arranged_for
        return is_behind or not combination.is_whole

    @property
    def question(self) -> str | None:
        """The question with which the agent ended, if it asked one instead of changing anything."""
        if self.work is None or not self.work.conversation:
            return None
        if self.save is None or not self.save.changed_nothing:
            return None
        return closing_question(self.work.result or "")

    @property
    def is_good(self) -> bool:
        """Whether the run succeeded, its save can be taken for its whole result, and any check passed."""
        return self.has_passed and not self.is_partly_combined

    @property
    def has_passed(self) -> bool:
        return self.can_be_checked and (self.succeeded("check") or not self.attempt.check_command)

    @property
    def has_nothing_to_push(self) -> bool:
        return self.save is not None and self.save.branch_is_empty

    @property
    def judgement(self) -> Run | None:
        """The run that judged the work: the check, or a set-up that failed on the branch before the check could run."""
        if check := self.runs.get("check"):
            return check
        refresh = self.runs.get("refresh")
        if refresh and refresh.outcome not in (None, Status.DONE) and not self.errand.setup_runs_once:
            return refresh
        return None

    @property
    def works_in_a_shared_folder(self) -> bool:
        return posixpath.join(self.attempt.options.cwd or "", "").startswith(f"{SHARED_FOLDER}/")

    @property
    def has_stragglers(self) -> bool:
        """Whether a process that the run had started was still there when the work was saved."""
        return self.save is not None and self.save.stragglers

    @property
    def knows_what_the_check_built(self) -> bool:
        """Whether all changes since the save are the check's. That is unknown if anyone else may have written too."""
        return not (self.has_stragglers or self.errand.visited == "after" or self.works_in_a_shared_folder)


def next_phase(facts: Facts) -> Phase:
    """Returns the phase after the errand's present one. Going back to REOPENING or RUNNING begins another attempt."""
    errand = facts.errand
    plan = facts.task.plan
    match errand.phase:
        case Phase.QUEUED:
            return Phase.PREPARING
        case Phase.PREPARING if errand.rebuilding:  # The machine did not get as far as the work.
            return Phase.CLOSING
        case Phase.PREPARING if errand.only_pushes:  # The machine has just been given the save, so it needs no other.
            return Phase.PUBLISHING
        case Phase.PREPARING | Phase.REOPENING:
            return Phase.SAVING if errand.only_pushes else Phase.RUNNING
        case Phase.RUNNING:
            return Phase.SAVING
        case Phase.SAVING if _waits_for_its_limit(facts):
            return Phase.PARKED
        case Phase.PARKED if not errand.is_abandoned:
            return Phase.RUNNING
        case Phase.SAVING | Phase.CHECKING if facts.goes_on_with_messages:
            return Phase.INSPECTING
        case Phase.SAVING if _is_to_be_checked(facts):
            return Phase.CHECKING
        case Phase.SAVING | Phase.CHECKING if _is_to_be_reviewed(facts):
            return Phase.IN_REVIEW
        case Phase.IN_REVIEW if errand.reviewer:
            return Phase.FINISHED
        case Phase.IN_REVIEW if _goes_on(facts):  # What is about to be changed is not pushed.
            return Phase.INSPECTING
        case Phase.SAVING | Phase.CHECKING | Phase.IN_REVIEW if plan.push or plan.then or errand.only_pushes:
            return Phase.PUBLISHING
        case Phase.SAVING | Phase.PARKED | Phase.CHECKING | Phase.IN_REVIEW | Phase.PUBLISHING:
            return Phase.INSPECTING if any(what_to_inspect(facts)) or _goes_on(facts) else Phase.CLOSING
        case Phase.INSPECTING:
            return Phase.REOPENING if _goes_on(facts) else Phase.CLOSING
        case Phase.CLOSING | Phase.FINISHED:
            return Phase.FINISHED


def _waits_for_its_limit(facts: Facts) -> bool:
    may_wait = facts.task.plan.wait_for_limit and not (facts.errand.only_pushes or facts.errand.is_abandoned)
    return may_wait and facts.work is not None and facts.work.outcome is Status.RATE_LIMITED


def _is_to_be_checked(facts: Facts) -> bool:
    """Returns whether the check is to run on the save.

    A later push checks only work that has been changed by hand, which is then an attempt that has not ended.
    """
    is_wanted = bool(facts.attempt.check_command) and facts.can_be_checked
    pushes_an_ended_attempt = facts.errand.only_pushes and facts.attempt.outcome is not None
    return is_wanted and not pushes_an_ended_attempt


def _is_to_be_reviewed(facts: Facts) -> bool:
    has_work = facts.save is not None and not facts.save.changed_nothing
    return facts.task.plan.review and facts.is_good and has_work and not facts.errand.only_pushes


def _goes_on(facts: Facts) -> bool:
    return facts.goes_on_with_messages or tries_again(facts)


def tries_again(facts: Facts) -> bool:
    """Returns whether another attempt follows by itself: a fix under --retries, or the next try of `merge`."""
    if facts.errand.only_pushes or facts.errand.is_abandoned:
        return False
    check = facts.judgement
    has_failed = check is not None and check.outcome in (Status.FAILED, Status.TIMED_OUT) and not check.cut_short
    if not facts.is_combining:
        return (has_failed or facts.attempt.needs_changes) and facts.attempt.retries_used < facts.task.plan.retries
    if facts.resolves_a_conflict:
        return facts.work is not None and facts.work.outcome is not Status.CANCELLED and not facts.work.cut_short
    return has_failed or (facts.has_passed and facts.is_partly_combined)


class Inspection(NamedTuple):
    inside: bool
    """Whether the folder and the home are compared with their save."""
    outside: bool
    """Whether the rest of the disk is searched for what a visitor wrote."""


def what_to_inspect(facts: Facts) -> Inspection:
    """Returns where the box's disk is to be searched for changes that the save does not hold."""
    task = facts.task
    errand = facts.errand
    if facts.work is None or errand.rebuilding:
        return Inspection(inside=False, outside=False)
    may_go_on = bool(task.keep or errand.unsaved or errand.visited or _goes_on(facts))
    has_built_in_place = any(
        run.machine_id is None for role, run in facts.runs.items() if role in _ROLES_AFTER_THE_SAVE
    )
    return Inspection(
        inside=facts.has_stragglers or (has_built_in_place and may_go_on),
        outside=errand.visited == "during" and not task.keep,
    )


class Keeping(NamedTuple):
    keeps: bool
    because: str = ""
    """Why the disk is kept. It is empty if the owner would expect that, as after --keep."""


def keep_or_archive(facts: Facts, *, is_in_use: bool, was_used_since: bool) -> Keeping:
    """Decides whether the box keeps its disk when the errand ends.

    `was_used_since` says that a run which is no part of the task has ended after the task's own.
    """
    errand = facts.errand
    work = facts.work
    if errand.rebuilding:  # Nobody could enter the machine, and the saves have all the work.
        return Keeping(False)
    if errand.unsaved:
        return Keeping(True, errand.why_unsaved)
    if is_in_use:
        return Keeping(True, "it is in use")
    if was_used_since:
        return Keeping(True, _VISITS["after"])
    is_the_same_disk = not (errand.only_pushes and errand.makes_a_machine)
    own_steps = (run for role, run in facts.runs.items() if role not in ("clone", "setup") and run.machine_id is None)
    if is_the_same_disk and any(run.cut_short for run in own_steps):
        has_a_conversation = work and work.conversation
        return Keeping(True, "the task can be continued" if has_a_conversation else "the task had not finished")
    if facts.has_a_plan_to_approve:
        return Keeping(True)
    if errand.visited in _VISITS:
        return Keeping(True, _VISITS[errand.visited])
    if work is None:  # An errand that never got its run leaves the box as it found it.
        return Keeping(facts.task.keep or not errand.makes_a_machine)
    return Keeping(facts.task.keep or (is_the_same_disk and work.outcome is Status.RATE_LIMITED))


def outcome_of(facts: Facts) -> tuple[Status, str]:
    """Returns how the errand went, and the reason that its owner reads in `ps` and the digest."""
    errand = facts.errand
    work = facts.work
    plan = facts.task.plan
    if work is None or work.outcome is None:
        if errand.cancelled:
            return Status.CANCELLED, "stopped before the task began"
        return Status.FAILED, errand.failure or "the task could not be started"
    if errand.only_pushes and (ending := _bad_ending(facts, "push")):
        return ending
    if work.outcome is Status.RATE_LIMITED and errand.cancelled:
        return Status.CANCELLED, "stopped while waiting for the usage limit to be reset"
    if work.cut_short and errand.cancelled:  # The box was removed in mid-run, and has been restored.
        return Status.CANCELLED, facts.attempt.reason or work.reason
    if work.outcome is not Status.DONE:
        reason = explain_failure(THE_COMMAND, work) if work.is_plain_exit else work.reason
        return work.outcome, reason
    if facts.attempt.is_planning:
        return (Status.CANCELLED, "its plan was not approved") if errand.cancelled else (Status.DONE, "")
    if facts.obstacle:
        return Status.FAILED, facts.obstacle
    if facts.is_partly_combined and errand.is_abandoned:
        status = Status.CANCELLED if errand.cancelled else Status.FAILED
        return status, errand.failure or "stopped before all the branches were combined"
    if facts.question or facts.resolves_a_conflict:
        return Status.DONE, ""
    if facts.attempt.check_command and (ending := _bad_ending(facts, "check")):
        return ending
    if facts.is_partly_combined:
        return Status.DONE, "the check passes with only some of the branches"
    if facts.attempt.needs_changes and _goes_on(facts):
        return Status.FAILED, "the reviewer asked for changes"
    if plan.push and facts.has_nothing_to_push:
        return Status.DONE, "the branch has no changes, so nothing was pushed"
    if plan.push and (ending := _bad_ending(facts, "push")):
        return ending
    if plan.has_a_pull_request and facts.is_good and not errand.is_proposed:
        status = Status.CANCELLED if errand.cancelled else Status.FAILED
        return status, f"the branch was pushed, but has no pull request: {errand.failure}"
    if plan.then and (ending := _bad_ending(facts, "then")):
        return ending
    return work.outcome, work.reason


def changed_nothing(facts: Facts) -> bool:
    """Returns whether a task that is done was meant to change something, and did not.

    A shell command that was not to be pushed need not have changed anything.
    """
    was_meant_to = facts.task.agent != SHELL or facts.task.plan.push
    return facts.attempt.is_planning or (was_meant_to and facts.save is not None and facts.save.changed_nothing)


def _bad_ending(facts: Facts, role: Role) -> tuple[Status, str] | None:
    """Returns the task's outcome and reason if the check, the push or --then did not succeed, and otherwise None."""
    errand = facts.errand
    name = _STEP_NAMES[role]
    step = facts.judgement if role == "check" else facts.runs.get(role)
    if step is None:
        if errand.cancelled:
            return Status.CANCELLED, f"stopped before {name}"
        if facts.goes_on_with_messages:
            return Status.CANCELLED, f"a message came before {name}"
        if errand.failure:
            return Status.FAILED, f"{name} did not run: {errand.failure}"
        return Status.FAILED, f"{name} did not run"
    if step.outcome is Status.CANCELLED:
        return Status.CANCELLED, f"stopped during {name}"
    if step.outcome is Status.DONE:
        return None
    if step.cut_short and step.machine_id:
        return Status.FAILED, f"the machine for {name} failed: {step.reason}"
    retries = facts.attempt.retries_used if role == "check" else 0
    return Status.FAILED, explain_failure(_name_with_command(facts, role, step), step, retries=retries)


def _name_with_command(facts: Facts, role: Role, step: Run) -> str:
    """Returns the name of a step that failed, with the command that the owner gave for it, if there is one."""
    if step.role == "refresh":
        return f"{with_command('the set-up', facts.task.plan.setup)}, run again on the branch,"
    if role == "check":
        return with_command(_STEP_NAMES[role], facts.attempt.check_command)
    if role == "then":
        return with_command(_STEP_NAMES[role], facts.task.plan.then)
    return _STEP_NAMES[role]
