"""An owner's comments on the lines of a diff. They go to the agent as one message, and are kept with the attempt."""

import textwrap
from dataclasses import dataclass

from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.progress import ignore_progress
from hopd.fleet.steering.messages import Steering
from hopd.fleet.tasks.control import Work
from hopd.store.queries import Store
from hopd.store.records import Box
from hopd.store.task_records import Comment

_MOST_KEPT = 200
_LONGEST_KEPT = 2000


@dataclass
class Comments(Operations):
    _store: Store
    _work: Work
    _steering: Steering
    _secrets: SecretStore

    @operation(Action.WORK)
    async def send(self, who: Principal, box: Box, attempt: int, comments: list[Comment]) -> None:
        """Gives the comments to the box's agent, whether it is at work or not. `attempt` is the one they are about."""
        comments = sorted(comments, key=lambda comment: (comment.path, comment.number))
        text = _in_words(comments)
        if await self._store.work.is_busy(box.id):
            await self._steering.say(who, box, text, None, ignore_progress, interrupts=False)
        else:
            await self._work.follow_up(who, box, text, ignore_progress)
        async with self._store.transaction():
            for reviewed in await self._store.delegations.attempts(box.id):
                if reviewed.number == attempt:
                    kept = [*reviewed.comments, *(self._masked(box, comment) for comment in comments)]
                    await self._store.delegations.set_comments(box.id, attempt, kept[-_MOST_KEPT:])

    def _masked(self, box: Box, comment: Comment) -> Comment:
        texts = comment.model_dump(include={"path", "quote", "text"})
        masked = {name: self._secrets.mask(box.user_id, text)[:_LONGEST_KEPT] for name, text in texts.items()}
        return comment.model_copy(update=masked)


def _in_words(comments: list[Comment]) -> str:
    paragraphs = [comment.text.strip() for comment in comments if not comment.path]
    on_lines = [comment for comment in comments if comment.path]
    if on_lines:
        paragraphs.append("Comments on your changes:")
    for comment in on_lines:
        separator = ", removed line " if comment.kind == "removed" else ":"
        quote = textwrap.indent(comment.quote[1:], "> ")
        paragraphs.append(f"{comment.path}{separator}{comment.number}\n{quote}\n{comment.text.strip()}")
    return "\n\n".join(paragraphs)
