"""Has a second agent review an attempt's branch, in a clean machine from which nothing is saved."""

from dataclasses import dataclass
from functools import partial

from box_guest.agents.manifests import AGENTS, DEFAULT_AGENT
from hopd.api.reviews import Review, ReviewVerdict
from hopd.api.vocabulary import AttemptKind, Status
from hopd.core.errors import HopdError, RefusedError
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.errands.clean_machines import CleanMachines
from hopd.fleet.errands.errand import STEP_TIMEOUT, ErrandUnderWay
from hopd.fleet.errands.handover import Handover
from hopd.fleet.errands.verdicts import asking_for_a_review, not_reviewed, read_verdict
from hopd.fleet.machines.running_machine import BoxDownError
from hopd.fleet.runs.launch import CONTINUE_PROMPT, SHELL, Launcher, RunRequest, check_is_an_agent
from hopd.store.message_records import Message
from hopd.store.queries import Store
from hopd.store.records import Box, Options, Run
from hopd.store.task_records import Save


def reviewers_options(
    launcher: Launcher, box: Box, author: str, authors: Options, choice: str | None, endpoint: str | None
) -> Options:
    """Returns how to start the reviewer that `choice` names, as AGENT[:MODEL].

    It has the author's endpoint unless another is named, so that code which is kept from a model's maker stays so.
    """
    agent, _, model = (choice or "").partition(":")
    if choice is None:
        agent = author if author != SHELL else launcher.image_agent(box) or DEFAULT_AGENT
    check_is_an_agent(agent, "review_with")
    scope = None
    if endpoint is None:
        if not launcher.speaks_to(box, AGENTS[agent], authors):
            hint = (
                "choose another reviewer, or name its endpoint; the endpoint none sends the code to the model's maker"
            )
            raise RefusedError(f"{agent} cannot use the task's endpoint, {authors.endpoint}", hint)
        endpoint, scope = authors.endpoint, authors.endpoint_scope
    if not model and agent == author and endpoint == authors.endpoint:
        model = authors.model or ""
    return Options(agent_cli=agent, model=model or None, endpoint=endpoint, endpoint_scope=scope)


def why_it_cannot_be_reviewed(save: Save | None, *, is_shared: bool) -> str:
    if is_shared:
        return "its work is in /wrk, where a reviewer could change it"
    if save is None or save.head_commit is None or save.branch_is_empty:
        return "it has no saved branch with changes"
    return ""


@dataclass
class Reviewing:
    _store: Store
    _launcher: Launcher
    _clean: CleanMachines
    _handover: Handover
    _secrets: SecretStore

    async def review(self, errand: ErrandUnderWay) -> None:
        """Stores the attempt's review. Raises HopdError if it cannot, and the caller then calls `record_failure`."""
        facts = errand.facts
        if obstacle := why_it_cannot_be_reviewed(facts.save, is_shared=facts.works_in_a_shared_folder):
            raise HopdError(obstacle)
        if not facts.has_ended("review"):
            await self._clean.again_if_one_fails(errand, partial(self._run_the_reviewer, errand))
        await self._clean.discard(errand.box, "review")
        run = errand.facts.runs.get("review")
        await self._record(errand, self._review_of(errand, run), run)

    async def record_failure(self, errand: ErrandUnderWay, error: HopdError) -> None:
        """A review that fails is no fault of the work, so the task goes on without one."""
        reason = self._secrets.mask(errand.box.user_id, str(error))
        await self._record(errand, not_reviewed(reason), errand.facts.runs.get("review"))

    async def _record(self, errand: ErrandUnderWay, review: Review, run: Run | None) -> None:
        """A later review that gives no verdict does not wipe out the request for changes of an earlier one."""
        earlier = errand.attempt.review
        if earlier and errand.attempt.needs_changes and review.verdict is ReviewVerdict.NOT_REVIEWED:
            earlier.later_failure = review.summary
            await self._store.delegations.set_review(errand.attempt, earlier)
            return
        review.commit = errand.facts.save.head_commit if errand.facts.save else None
        if run:
            review.agent = run.agent
            review.run = run.number
        await self._store.delegations.set_review(errand.attempt, review)

    def _review_of(self, errand: ErrandUnderWay, run: Run | None) -> Review:
        if run is None or run.outcome is Status.CANCELLED:
            return not_reviewed("it was stopped")
        if run.outcome is Status.RATE_LIMITED:
            return not_reviewed(f"a usage limit was reached; review {errand.box.name} tries again")
        if run.outcome is not Status.DONE:
            return not_reviewed(run.reason)
        review = read_verdict(run.result or "")
        # The result was masked as JSON, in which a secret may have been spelled with escapes.
        mask = partial(self._secrets.mask, errand.box.user_id)
        review.summary = mask(review.summary)
        for finding in review.findings:
            finding.text = mask(finding.text)
            finding.file = finding.file and mask(finding.file)
        return review

    async def _run_the_reviewer(self, errand: ErrandUnderWay) -> None:
        save = errand.facts.save
        assert save and save.head_commit
        if errand.record.is_abandoned and not errand.facts.is_under_way:
            return
        plan = errand.task.plan
        options = errand.record.reviewer or reviewers_options(
            self._launcher,
            errand.box,
            errand.task.agent,
            errand.attempt.options,
            plan.review_with,
            plan.review_endpoint,
        )
        machine = await self._clean.get(errand, "review")
        if not errand.roles_run_in(machine):
            # The set-up is not run again, so none of the branch's code runs before the reviewer does.
            await self._handover.check_out(errand, machine, keeps_files=True)
        request = RunRequest(
            errand.key_in(machine, "review"),
            asking_for_a_review(
                _requests_of(errand, await self._store.messages.of(errand.box.id)), save.base_commit, save.head_commit
            ),
            options.model_copy(update={"cwd": save.repository}),
            role="review",
            timeout=errand.attempt.timeout or STEP_TIMEOUT,
            shown=f"review {save.head_commit[:12]}",
            machine=machine,
            without_secrets=True,
        )
        run = await errand.run(request)
        if run and run.cut_short:
            raise BoxDownError(run.reason)


def _requests_of(errand: ErrandUnderWay, messages: list[Message]) -> list[str]:
    """Returns the task's text, and what its owner has said since. Nothing that the author said is among them."""
    requests = [errand.task.text]
    for number in reversed(errand.history.lineage(errand.attempt.number)):
        attempt = errand.history.attempts[number - 1]
        if attempt.kind is AttemptKind.FOLLOW_UP or attempt.seed:
            requests.append(attempt.prompt)
        run = errand.history.work_of(attempt)
        requests += [message.text for message in messages if run and message.run_id == run.id]
    return [request for request in dict.fromkeys(requests) if request not in ("", CONTINUE_PROMPT)]
