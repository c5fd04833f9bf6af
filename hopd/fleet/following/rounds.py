"""Acts on a pull request's news: one follow-up for all that waits, and one reply when that has ended."""

from dataclasses import dataclass, replace
from functools import partial

from hopd.core.concurrency import Background
from hopd.core.errors import RefusedError
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.progress import ignore_progress
from hopd.fleet.following.news import prompt_for
from hopd.fleet.following.sightings import Sightings
from hopd.fleet.forges import wording
from hopd.fleet.forges.clients import ForgeClients
from hopd.fleet.inbox.asks import Asks, Question
from hopd.fleet.runs.launch import Launcher
from hopd.fleet.tasks.attempt_changes import Changes
from hopd.fleet.tasks.reopening import Reopening
from hopd.forges.errors import ForgeNotFoundError, ForgeRefusedError
from hopd.store.pull_records import ABOUT_A_PULL_REQUEST, Pull
from hopd.store.queries import Store
from hopd.store.queries.reports import BoxFacts
from hopd.store.records import AskState, Box, Options

_STOP = "stop following it"


@dataclass
class Rounds:
    _store: Store
    _clients: ForgeClients
    _sightings: Sightings
    _reopening: Reopening
    _launcher: Launcher
    _asks: Asks
    _secrets: SecretStore
    _background: Background

    async def act(self, pull: Pull) -> None:
        """Does the next thing that is due, unless the task is at work. Raises HopdError if that has to wait."""
        facts = next(iter(await self._store.reports.facts([pull.box_id or ""])), None)
        if facts is None or facts.delegation is None or facts.busy:
            return
        if pull.reply_attempt:
            await self._reply(pull, facts)
        elif facts.delegation.errand.cancelled:
            raise RefusedError("the task was stopped", f"continue {facts.box.name}")
        elif pull.rounds >= facts.delegation.task.plan.pr_rounds + pull.extra_rounds:
            await self._ask_for_more(pull, facts.box, max(1, facts.delegation.task.plan.pr_rounds))
        else:
            options = facts.delegation.agents_options or Options()
            await self._follow_up(pull, facts.box, options, facts.delegation.errand.pushed_commit)

    async def _follow_up(self, pull: Pull, box: Box, options: Options, pushed_commit: str | None) -> None:
        owner = await self._store.users.get(box.user_id)
        if owner is None:
            return
        who = replace(Principal.of_user(owner, None), tokens=tuple(box.tokens))
        prompt, count = prompt_for(pull)

        async def record(attempt: int) -> None:
            changes = {"news": pull.news[count:], "rounds": pull.rounds + 1, "commit_before_round": pushed_commit}
            await self._store.pulls.update(pull, round_attempt=attempt, reply_attempt=attempt, **changes)

        self._launcher.check_can_run(box, options)
        follow_up = partial(self._reopening.follow_up, who, box, prompt, Changes(), None, ignore_progress, record)
        await self._background.run_to_completion(follow_up)

    async def _reply(self, pull: Pull, facts: BoxFacts) -> None:
        """Posts the comment that is owed. A repeat after a crash finds the first by its key."""
        own_ids = []
        if pull.state == "open":
            work = facts.latest("delegated")
            summary = self._secrets.mask(pull.user_id, work.result or "") if work and work.conversation else ""
            remote = await self._clients.find(pull.user_id, pull.workspace, pull.git_url)
            # One attempt may be told of again, once it has been pushed or reviewed.
            review = facts.latest("review")
            pushed = facts.errand.pushed_commit if facts.errand else None
            key = f"{pull.box_id} reply {pull.reply_attempt} {pushed} {review.number if review else ''}"
            try:
                async with self._clients.calling(remote) as forge:
                    body = wording.reply_of(facts, pull, summary)
                    own_ids.append((await forge.post_comment(remote.repository, pull.number, body, key)).id)
            except (ForgeNotFoundError, ForgeRefusedError) as error:
                await self._sightings.add_notices(pull, f"the reply could not be posted: {error}")
        await self._store.pulls.update(pull, handled=pull.handled + own_ids, round_attempt=None, reply_attempt=None)

    async def _ask_for_more(self, pull: Pull, box: Box, more: int) -> None:
        """Asks the owner whether the forge may start more follow-ups, or carries out the answer."""
        ask = await self._store.asks.get(box.id, pull.ask_id or "")
        if ask and ask.state is AskState.OPEN:
            return
        async with self._store.transaction():
            if ask is None or ask.answer is None:
                text = f"Pull request {pull.number} has used up its rounds, and has news: {pull.news[0].headline}"
                question = Question(text, "choice", [f"allow {more} more", _STOP], host=ABOUT_A_PULL_REQUEST)
                await self._store.pulls.update(pull, ask_id=(await self._asks.pose(box, question)).id)
                return
            await self._store.asks.collect_the_daemons(box.id, ABOUT_A_PULL_REQUEST)
            if ask.answer == _STOP:
                await self._store.pulls.update(pull, ask_id=None, is_followed=False, news=[])
            else:
                await self._store.pulls.update(pull, ask_id=None, extra_rounds=pull.extra_rounds + more)
