"""Opens a task's pull request. While its forge cannot be used, the task waits with no machine running."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import anyio

from hopd.api.vocabulary import AttemptKind
from hopd.core.errors import HopdError, UnavailableError
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.boxes.activity import Activities
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.errands.clean_machines import CleanMachines
from hopd.fleet.errands.errand import ErrandUnderWay, is_in_use
from hopd.fleet.forges import wording
from hopd.fleet.forges.clients import ForgeClients, Remote
from hopd.fleet.forges.pull_rows import begin_following
from hopd.fleet.machines.capacity import Capacity
from hopd.fleet.machines.manager import Machines
from hopd.fleet.saves.save_files import SaveFiles
from hopd.fleet.saves.save_format import SavedBranch
from hopd.forges.errors import ForgeError, ForgeNotFoundError, ForgeRefusedError
from hopd.forges.protocol import Forge, Proposal, PullRequest, PullState
from hopd.store.pull_records import Pull
from hopd.store.queries import Store
from hopd.store.records import Box

T = TypeVar("T")
_FIRST_PAUSE = 5
_LONGEST_PAUSE = 300


@dataclass
class Proposing:
    _store: Store
    _clients: ForgeClients
    _secrets: SecretStore
    _saves: SaveFiles
    _machines: Machines
    _capacity: Capacity
    _lifecycle: BoxLifecycle
    _activity: Activities
    _clean: CleanMachines
    _events: Events

    async def before_the_start(self, errand: ErrandUnderWay) -> None:
        """Makes sure that the forge knows the repository, before anything is cloned or spent."""
        if url := errand.exact_plan.repo:
            await self._patiently(errand, url, lambda forge, remote: forge.default_branch(remote.repository))

    async def before_the_push(self, errand: ErrandUnderWay) -> None:
        """Waits until the forge answers. Raises HopdError if the pull request that the work is for has closed."""
        url, _ = await self._origin_of(errand)
        pull = await self._store.pulls.get(errand.record.pull_id)
        if pull is None:
            await self._patiently(errand, url, lambda forge, remote: forge.default_branch(remote.repository))
            return
        found = await self._patiently(
            errand, url, lambda forge, remote: forge.pull_request(remote.repository, pull.number)
        )
        # Only the owner's own command opens another pull request.
        may_open_another = errand.task.plan.pr and not _is_a_round(errand, pull)
        if found.state is not PullState.OPEN and not (may_open_another or errand.record.only_pushes):
            raise HopdError(
                f"pull request {pull.number} has been {found.state}; push {errand.box.name} --pr opens another"
            )

    async def propose(self, errand: ErrandUnderWay) -> None:
        """Opens a pull request for the pushed branch, unless that has an open one, which is then owed a comment."""
        url, branch = await self._origin_of(errand)
        earlier = await self._store.pulls.get(errand.record.pull_id)

        async def open_it(forge: Forge, remote: Remote) -> tuple[Remote, PullRequest, list[str]]:
            repository = remote.repository
            if earlier:
                found = await forge.pull_request(repository, earlier.number)
                if found.state is PullState.OPEN or not errand.task.plan.pr:
                    return remote, found, []
            proposal = await self._proposal(errand, await self._base(errand, forge, remote, branch, earlier))
            # The key names the pull request that this one follows, so that a repeat finds it even once it has closed.
            opened = await forge.open_pull_request(repository, proposal, f"{errand.box.id} {errand.record.pull_id}")
            return remote, opened, await _ask_for_reviews(forge, remote, opened, errand.task.plan.pr_reviewer)

        remote, found, notices = await self._patiently(errand, url, open_it)
        async with self._store.transaction():
            pull = await self._store.pulls.get(errand.record.pull_id)
            if pull is None or pull.number != found.number or pull.box_id != errand.box.id:
                if pull and pull.number != found.number:
                    await self._store.pulls.let_go(pull, errand.box.id)
                pull = await begin_following(self._store, errand.box, errand.task, url, remote, found)
                await self._store.pulls.update(
                    pull, notices=[self._secrets.mask(pull.user_id, text) for text in notices]
                )
            elif found.state is PullState.OPEN:
                reply_attempt = pull.reply_attempt or errand.attempt.number
                is_followed = pull.is_followed or errand.record.only_pushes
                await self._store.pulls.update(pull, state="open", is_followed=is_followed, reply_attempt=reply_attempt)
            await errand.update(pull_id=pull.id, is_proposed=True)

    async def owe_a_comment(self, errand: ErrandUnderWay) -> None:
        """Has the pull request told of a later review, or that work which is not ready has been pushed to it."""
        pull = await self._store.pulls.get(errand.record.pull_id)
        if pull and pull.state == "open" and pull.box_id == errand.box.id:
            await self._store.pulls.update(pull, reply_attempt=errand.attempt.number)

    async def _origin_of(self, errand: ErrandUnderWay) -> tuple[str, SavedBranch]:
        save = errand.facts.save
        description = await self._saves.describe(errand.box, save.attempt) if save and not save.has_failed else None
        branch = description.main_branch if description else None
        url = errand.exact_plan.repo or (branch and (branch.push_url or branch.origin))
        if not (branch and url):
            raise HopdError("the work is not in a single git repository that has an origin")
        return url, branch

    async def _base(
        self, errand: ErrandUnderWay, forge: Forge, remote: Remote, branch: SavedBranch, earlier: Pull | None
    ) -> str:
        """Returns --pr-base, or else the nearest branch that the work builds on and that the forge has."""
        plan = errand.task.plan
        if plan.pr_base:
            return plan.pr_base
        candidates = [
            await self._branch_of_the_task_before(errand),
            earlier and earlier.base,
            plan.ref,
            branch.began_on,
        ]
        for name in (candidate.removeprefix("refs/heads/") for candidate in candidates if candidate):
            if name != errand.branch_on_origin:
                with suppress(ForgeNotFoundError):
                    await forge.branch_head(remote.repository, name)
                    return name
        return await forge.default_branch(remote.repository)

    async def _branch_of_the_task_before(self, errand: ErrandUnderWay) -> str | None:
        """Returns the branch of origin that has the work of the task which --after names."""
        first = await self._store.delegations.of(errand.task.after_box or "")
        if first is None or not first.errand.pushed_commit:
            return None
        pull = await self._store.pulls.get(first.errand.pull_id)
        return pull.base if pull and pull.state != "open" else first.branch_on_origin

    async def _proposal(self, errand: ErrandUnderWay, base: str) -> Proposal:
        box = errand.box
        (facts,) = await self._store.reports.facts([box.id])
        work = errand.facts.work
        task = self._secrets.mask(box.user_id, errand.task.text)
        summary = self._secrets.mask(box.user_id, work.result or "") if work else ""
        return Proposal(
            branch=errand.branch_on_origin,
            base=base,
            title=wording.title_of(task),
            body=wording.body_of(facts, task, summary),
            is_draft=errand.task.plan.pr_draft,
        )

    async def _patiently(self, errand: ErrandUnderWay, url: str, work: Callable[[Forge, Remote], Awaitable[T]]) -> T:
        """Does the work, again and again while the forge is down, slow, limiting the token or refusing it.

        Raises HopdError if the forge refuses the work itself, or if the task is stopped while it waits.
        """
        box = errand.box
        pause = _FIRST_PAUSE
        while True:
            token_is_replaced = self._events.watch(Topic.rows("forges", box.user_id))
            remote = await self._clients.find(box.user_id, box.workspace, url)
            try:
                async with self._clients.calling(remote) as forge:
                    result = await work(forge, remote)
                break
            except (ForgeNotFoundError, ForgeRefusedError) as error:
                raise HopdError(self._secrets.mask(box.user_id, str(error))) from None
            except ForgeError as error:
                reason = self._secrets.mask(box.user_id, error.message)
            await self._free_the_room(box)
            await self._store.boxes.set_note(box.id, f"waiting for {remote.stored.host}: {reason}", errand.now())
            with anyio.move_on_after(pause):
                await self._wait_for_a_change(errand, token_is_replaced.is_set)
            if errand.record.cancelled:
                raise HopdError(f"stopped while waiting for {remote.stored.host}")
            pause = min(2 * pause, _LONGEST_PAUSE)
        if pause > _FIRST_PAUSE:
            await self._store.boxes.set_note(box.id, "", 0)
        return result

    async def _wait_for_a_change(self, errand: ErrandUnderWay, has_a_new_token: Callable[[], bool]) -> None:
        box = errand.box
        topics = Topic.rows("errands", box.id), Topic.schedule(box.id), Topic.rows("forges", box.user_id)
        async for _ in self._events.follow(*topics):
            await errand.refresh()
            if errand.record.cancelled or has_a_new_token():
                return

    async def _free_the_room(self, box: Box) -> None:
        async def suspend(current: Box) -> None:
            if box.id in self._machines.running and not await is_in_use(self._store, self._activity, current):
                await self._lifecycle.suspend_locked(current, "until its forge answers")

        await self._clean.discard(box)
        with suppress(UnavailableError):
            await self._lifecycle.with_lock(box, suspend)
        if box.id not in self._machines.running:
            self._capacity.release(box)


def _is_a_round(errand: ErrandUnderWay, pull: Pull) -> bool:
    """Returns whether the forge started the attempt, or the one that it mends."""
    for number in errand.history.lineage(errand.attempt.number):
        if errand.history.attempts[number - 1].kind not in (AttemptKind.FIX, AttemptKind.RESUME):
            return number == pull.round_attempt
    return False


async def _ask_for_reviews(forge: Forge, remote: Remote, pull: PullRequest, logins: list[str]) -> list[str]:
    """Returns a notice for each reviewer that the forge refuses."""
    notices = []
    for login in logins:
        try:
            await forge.request_review(remote.repository, pull.number, login)
        except (ForgeNotFoundError, ForgeRefusedError) as error:
            notices.append(f"{login} could not be asked for a review: {error.message}")
    return notices
