"""Records which task follows a pull request."""

import secrets

from hopd.fleet.base.repo_urls import without_login
from hopd.fleet.forges.clients import Remote
from hopd.forges.protocol import PullRequest
from hopd.store.pull_records import Pull
from hopd.store.queries import Store
from hopd.store.records import Box
from hopd.store.task_records import Task


async def begin_following(store: Store, box: Box, task: Task, git_url: str, remote: Remote, found: PullRequest) -> Pull:
    """Makes the task the one that follows the pull request, in place of any other. Call it in a transaction.

    For a task that joins it, what has been said so far is not news, unless another task was following it then.
    """
    host = remote.stored.host
    earlier = await store.pulls.with_number(box.user_id, host, remote.repository.lower(), found.number)
    pull = Pull(
        id=earlier.id if earlier else f"p{secrets.token_hex(8)}",
        user_id=box.user_id,
        workspace=box.workspace,
        git_url=without_login(git_url),
        host=host,
        repository=remote.repository.lower(),
        number=found.number,
        url=found.url if found.url.startswith(("https://", "http://")) else f"https://{host}/{remote.repository}",
        branch=found.branch,
        base=found.base,
        box_id=box.id,
        schedule=task.schedule,
        key_in_schedule=task.key_in_schedule,
        since=found.updated_at if task.plan.on_pr == found.number else 0,
    )
    if earlier is None:
        await store.pulls.add(pull)
        return pull
    if earlier.ask_id:
        await store.asks.withdraw(earlier.ask_id, box.created_at)
    kept = {"handled", "read_up_to"}
    if earlier.is_followed and earlier.state == "open" and await store.boxes.get(earlier.box_id or ""):
        kept |= {"since", "news"}
    if task.schedule is None:
        kept |= {"schedule", "key_in_schedule"}
    await store.pulls.update(pull, **pull.model_dump(exclude={"id", *kept}))
    return pull
