"""Finds the open pull request that a new task is to work on: that of --on-pr, or its schedule's last."""

from dataclasses import dataclass, replace

from hopd.core.errors import NotPermittedError, OptionError, RefusedError, blaming
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.forges.clients import ForgeClients, Remote
from hopd.fleet.tasks.task_options import DelegationRequest
from hopd.forges.errors import ForgeError, ForgeNotFoundError
from hopd.forges.protocol import PullRequest, PullState
from hopd.store.pull_records import Pull
from hopd.store.queries import Store
from hopd.store.records import Box


@dataclass(frozen=True)
class Joined:
    git_url: str
    remote: Remote
    pull: PullRequest

    def applied_to(self, request: DelegationRequest) -> DelegationRequest:
        """The ref's full name leaves the machine on no branch, so that the task's pushes never move its base."""
        left = [name for name in request.plan.from_project if name != "ref"]
        changes = {"ref": f"refs/heads/{self.pull.branch}", "on_pr": self.pull.number, "from_project": left}
        return replace(request, plan=request.plan.model_copy(update=changes))


def check_may_use_a_forge(who: Principal) -> None:
    if who.scope.parent_id:
        raise NotPermittedError("a box's own boxes cannot have pull requests", "use --push")


@dataclass
class Joining:
    _store: Store
    _clients: ForgeClients

    async def find(self, who: Principal, request: DelegationRequest, box: Box) -> Joined | None:
        """Also refuses a request for a pull request on a repository that has no stored forge."""
        plan = request.plan
        if not plan.has_a_pull_request:
            return None
        check_may_use_a_forge(who)
        if plan.repo:
            with blaming("pr"):
                remote = await self._clients.find(box.user_id, box.workspace, plan.repo)
            if plan.on_pr is not None:
                return Joined(plan.repo, remote, await self._named(remote, plan.on_pr))
        elif plan.on_pr is not None:
            raise OptionError("--on-pr", "needs the repository", "add --project or --repo")
        if request.schedule is None or request.copies > 1:
            return None
        last = await self._store.pulls.open_of_schedule(box.user_id, request.schedule, request.key_in_schedule)
        return await self._if_still_open(last, plan.repo or last.git_url, box) if last else None

    async def _named(self, remote: Remote, number: int) -> PullRequest:
        async with self._clients.calling(remote) as forge:
            try:
                pull = await forge.pull_request(remote.repository, number)
            except ForgeNotFoundError:
                pull = None
        if pull is None:
            raise OptionError(
                "--on-pr", f"names no pull request of {remote.repository}", "check the number, and the token"
            )
        if pull.is_from_fork:
            hint = "read it first, and then push its branch to the repository itself"
            raise RefusedError(
                f"pull request {number} is from a fork, which hopd does not push to", hint, field="on_pr"
            )
        if pull.state is not PullState.OPEN:
            raise RefusedError(f"pull request {number} is {pull.state}", "reopen it, or use --pr", field="on_pr")
        return pull

    async def _if_still_open(self, last: Pull, git_url: str, box: Box) -> Joined | None:
        """If the forge cannot say, the pull request is taken to be as it last was. It is read again before a push."""
        remote = await self._clients.find(box.user_id, box.workspace, git_url)
        if (remote.stored.host, remote.repository.lower()) != (last.host, last.repository):
            return None
        try:
            async with self._clients.calling(remote) as forge:
                pull = await forge.pull_request(remote.repository, last.number)
        except ForgeNotFoundError:
            return None
        except ForgeError:
            pull = _as_it_last_was(last)
        return Joined(git_url, remote, pull) if pull.state is PullState.OPEN else None


def _as_it_last_was(pull: Pull) -> PullRequest:
    return PullRequest(
        **pull.model_dump(include={"number", "url", "branch", "base"}),
        state=PullState.OPEN,
        title="",
        body="",
        is_draft=False,
        head_commit="",
        is_from_fork=False,
        has_conflict=None,
        updated_at=pull.read_up_to,
    )
