"""Makes a task of each issue that has a project's `issue_label`, if a writer of the repository added it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import anyio

from box_guest.protocol.text import line
from hopd.api.tasks import TaskOptions
from hopd.core.concurrency import Background
from hopd.core.errors import HopdError
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.base.locks import Locks
from hopd.fleet.base.progress import ignore_progress
from hopd.fleet.forges.clients import ForgeClients, Remote
from hopd.fleet.inbox.notifications import Notifier
from hopd.fleet.projects.definitions import ProjectDefinitions
from hopd.fleet.tasks.delegations import Accepted, Delegations
from hopd.fleet.tasks.task_options import request_of
from hopd.forges.errors import ForgeError, ForgeNotFoundError, ForgeRefusedError
from hopd.forges.protocol import Forge, IssueText, LabelledIssue
from hopd.forges.text import shortened
from hopd.forges.watching import POLL_EVERY
from hopd.store.project_records import Project
from hopd.store.pull_records import LabelledIssueRecord
from hopd.store.queries import Store

_SECONDS_FOR_EACH_PROJECT = 20
_MOST_AT_ONE_POLL = 20
_LONGEST_TASK = 200_000
_LONGEST_STEM = 24
_LABEL_IT_AGAIN = "remove the label and add it again"


def task_of(issue: LabelledIssue, text: IssueText) -> str:
    """Returns the task for an issue. Its first line becomes the title of the pull request."""
    comments = [f"A comment by {comment.author.login}:\n\n{comment.body}" for comment in text.comments]
    paragraphs = [" ".join(text.title.split()), f"Resolve this issue, which is {issue.url}.", text.body, *comments]
    return shortened("\n\n".join(filter(None, paragraphs)), _LONGEST_TASK)


@dataclass
class IssueWatch:
    _store: Store
    _clients: ForgeClients
    _projects: ProjectDefinitions
    _delegations: Delegations
    _secrets: SecretStore
    _notifier: Notifier
    _locks: Locks
    _events: Events
    _background: Background

    def __post_init__(self) -> None:
        self._watched: set[tuple[int, str]] = set()
        """The user's id and the name of each project that has a loop."""

    async def run_forever(self) -> None:
        async for _ in self._events.follow(Topic.rows("projects")):
            for project in await self._store.projects.with_an_issue_label():
                if (project.user_id, project.name) not in self._watched:
                    self._watched.add((project.user_id, project.name))
                    self._background.start_with_retry(partial(self._watch, project.user_id, project.name))

    async def _watch(self, user_id: int, name: str) -> None:
        while (project := await self._store.projects.get(user_id, name)) and project.issue_label:
            # `forge ls` and the digest have a forge's failure, and `project set` has made sure that there is a forge.
            with suppress(HopdError):
                await self._poll(project, project.issue_label)
            projects = sum(owner == user_id for owner, _ in self._watched)
            await anyio.sleep(max(POLL_EVERY, _SECONDS_FOR_EACH_PROJECT * projects))
        self._watched.discard((user_id, name))
        self._events.publish(Topic.rows("projects"))

    async def _poll(self, project: Project, label: str) -> None:
        remote = await self._clients.find(
            project.user_id, project.workspace, self._projects.options_of(project).repo or ""
        )
        place = project.user_id, remote.stored.host, remote.repository.lower()
        # Two projects may have the same repository, and an issue may have both their labels.
        async with self._locks.lock(("issues", *place)), self._clients.calling(remote) as forge:
            labelled = await forge.labelled_issues(remote.repository, label)
            known = {record.number: record for record in await self._store.pulls.issues_in(*place)}
            for record in known.values():
                if record.notice and record.project == project.name and record.number not in labelled:
                    await self._store.pulls.put_issue(record.model_copy(update={"notice": ""}))
            changed = [
                number for number, at in labelled.items() if number not in known or at > known[number].updated_at
            ]
            for number in sorted(changed, key=lambda number: (number in known, number))[:_MOST_AT_ONE_POLL]:
                new = LabelledIssueRecord(
                    user_id=place[0], host=place[1], repository=place[2], number=number, project=project.name
                )
                await self._look_at(project, forge, remote, known.get(number, new), labelled[number])

    async def _look_at(
        self, project: Project, forge: Forge, remote: Remote, record: LabelledIssueRecord, updated_at: float
    ) -> None:
        """An issue that has been a task becomes another only if that task is gone, and it is labelled anew."""
        dealt_with = record.model_copy(update={"updated_at": updated_at, "project": project.name, "notice": ""})
        if await self._store.boxes.get(record.box_id or ""):
            await self._store.pulls.put_issue(dealt_with)
            return
        try:
            issue = await forge.labelled_issue(remote.repository, record.number, project.issue_label or "")
            if issue is None or issue.labelled_at == record.labelled_at:
                await self._store.pulls.put_issue(dealt_with)
            elif not await forge.can_write(remote.repository, issue.labeller):
                reason = f"{issue.labeller.login} labelled it, and cannot write to the repository; {_LABEL_IT_AGAIN}"
                await self._pass_over(record, dealt_with, reason)
            elif issue.text is None:
                await self._pass_over(
                    record, dealt_with, f"it has been changed since it was labelled; {_LABEL_IT_AGAIN}"
                )
            else:
                await self._delegate(project, issue, issue.text, dealt_with)
        except HopdError as error:
            if isinstance(error, ForgeError) and not isinstance(error, ForgeNotFoundError | ForgeRefusedError):
                raise
            # The record keeps its old time, so the issue is tried again at each poll.
            await self._pass_over(record, record.model_copy(update={"project": project.name}), str(error))

    async def _pass_over(self, before: LabelledIssueRecord, record: LabelledIssueRecord, reason: str) -> None:
        notice = line(self._secrets.mask(record.user_id, f"issue {record.number} has not become a task: {reason}"), 400)
        async with self._store.transaction():
            await self._store.pulls.put_issue(record.model_copy(update={"notice": notice}))
            if notice != before.notice:
                await self._notifier.notify_user(
                    record.user_id, f"the project {record.project} passed over an issue", notice
                )

    async def _delegate(
        self, project: Project, issue: LabelledIssue, text: IssueText, record: LabelledIssueRecord
    ) -> None:
        owner = await self._store.users.get(project.user_id)
        if owner is None:
            return
        who = replace(Principal.of_user(owner, None), tokens=tuple(project.tokens))
        options = TaskOptions(project=project.name, agent=True, pr=True, copies=1, labels=[f"issue={issue.number}"])
        request = request_of(options, task_of(issue, text), await self._projects.finder(who))
        request = replace(
            request,
            name=None,
            name_if_free=f"{project.name[:_LONGEST_STEM]}-issue-{issue.number}",
            plan=request.plan.model_copy(update={"issue": issue.number}),
        )

        async def record_the_task(accepted: list[Accepted]) -> None:
            made = {"labelled_at": issue.labelled_at, "box_id": accepted[0].boxes[0].id}
            await self._store.pulls.put_issue(record.model_copy(update=made))

        await self._delegations.delegate(who, [request], ignore_progress, also_record=record_the_task)
