"""Pull requests, and labelled issues."""

from hopd.store.pull_records import LabelledIssueRecord, Pull
from hopd.store.queries.base import PRESENT, Queries

_HAS_ITS_BOX = f"EXISTS (SELECT 1 FROM boxes WHERE boxes.id = pulls.box_id AND {PRESENT})"
_IN_REPOSITORY = "user_id = ? AND host = ? AND repository = ?"


class PullQueries(Queries):
    async def get(self, pull_id: str | None) -> Pull | None:
        return await self._db.first(Pull, "id = ?", pull_id)

    async def with_number(self, user_id: int, host: str, repository: str, number: int) -> Pull | None:
        return await self._db.first(Pull, f"{_IN_REPOSITORY} AND number = ?", user_id, host, repository, number)

    async def forges_to_watch(self) -> list[tuple[int, str]]:
        """Returns the user's id and the host of each forge that has an open pull request whose task is still there."""
        rows = await self._db.rows(f"SELECT DISTINCT user_id, host FROM pulls WHERE state = 'open' AND {_HAS_ITS_BOX}")
        return [(user_id, host) for user_id, host in rows]

    async def watched(self, user_id: int, host: str) -> list[Pull]:
        return await self._db.select(
            Pull, f"user_id = ? AND host = ? AND state = 'open' AND {_HAS_ITS_BOX}", user_id, host
        )

    async def ids_with_something_due(self, user_id: int, host: str) -> list[str]:
        """Returns the pull requests that have news or are owed a reply, and whose tasks are not at work."""
        is_idle = "EXISTS (SELECT 1 FROM errands WHERE errands.box_id = pulls.box_id AND phase = 'finished')"
        where = f"user_id = ? AND host = ? AND (news != '[]' OR reply_attempt) AND {is_idle} AND {_HAS_ITS_BOX}"
        return await self._db.column(f"SELECT id FROM pulls WHERE {where}", user_id, host)

    async def let_go(self, pull: Pull, box_id: str) -> None:
        """Records that the task has gone on to another pull request, since this one has closed."""
        await self._db.update(Pull, "id = ? AND box_id = ?", pull.id, box_id, box_id=None, state="closed")

    async def stacked_on(self, pull: Pull) -> list[Pull]:
        where = f"{_IN_REPOSITORY} AND state = 'open' AND base = ?"
        return await self._db.select(Pull, where, pull.user_id, pull.host, pull.repository, pull.branch)

    async def open_of_schedule(self, user_id: int, schedule: str, key: str | None) -> Pull | None:
        where = "user_id = ? AND schedule = ? AND key_in_schedule = ? AND state = 'open' ORDER BY rowid DESC"
        return await self._db.first(Pull, where, user_id, schedule, key)

    async def add(self, pull: Pull) -> None:
        await self._db.insert(pull)

    async def update(self, pull: Pull, **changes: object) -> None:
        await self._db.update(Pull, "id = ?", pull.id, **changes)

    async def delete_unneeded(self) -> None:
        """Deletes the rows that no task shows, and that no schedule will add to."""
        is_shown = "EXISTS (SELECT 1 FROM errands WHERE pull_id = pulls.id)"
        await self._db.delete(Pull, f"box_id IS NULL AND (state != 'open' OR schedule IS NULL) AND NOT {is_shown}")

    async def issues_in(self, user_id: int, host: str, repository: str) -> list[LabelledIssueRecord]:
        return await self._db.select(LabelledIssueRecord, _IN_REPOSITORY, user_id, host, repository)

    async def issue_notices(self, user_id: int, project: str) -> list[str]:
        sql = "SELECT notice FROM labelled_issues WHERE user_id = ? AND project = ? AND notice != '' ORDER BY number"
        return await self._db.column(f"{sql} DESC LIMIT 20", user_id, project)

    async def put_issue(self, issue: LabelledIssueRecord) -> None:
        await self._db.insert(issue, replace=True)
