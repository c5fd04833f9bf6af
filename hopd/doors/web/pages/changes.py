"""The page of a task's changes: all of them, those since its owner's last review, or those between two attempts."""

import time
from dataclasses import dataclass

import anyio
from starlette.responses import HTMLResponse, Response

from hopd.api.vocabulary import AttemptKind, State
from hopd.core.errors import HopdError
from hopd.doors.web.comparing import between, with_renames
from hopd.doors.web.conversation import cut
from hopd.doors.web.live import Region, View, Visit
from hopd.doors.web.pages.box_frame import BoxPage
from hopd.doors.web.patches import FileDiff, files_in, first_lines_of, more_lines_of
from hopd.doors.web.replies import GUARDS
from hopd.fleet.saves.history import History
from hopd.store.records import Box
from hopd.store.task_records import Attempt, Comment

START = 0
"""As `since`, the task's starting point."""
NOW = 0
"""As `attempt`, the files as they are in the box, which no save has yet."""
_SECONDS_BETWEEN_LOOKS = 5


@dataclass(frozen=True)
class Span:
    """The two states of the work that a page compares. Each is an attempt's number, or START or NOW."""

    since: int
    attempt: int

    @property
    def query(self) -> str:
        return f"since={self.since}&attempt={self.attempt}"


async def _files(visit: Visit, box: Box, span: Span) -> tuple[list[FileDiff], bool]:
    """Returns the files that differ, and whether files that git ignores have changed too."""
    saved = visit.fleet.saved
    if span.attempt == NOW:
        patch, ignored = await visit.fleet.steps.diff_now(visit.who, box), b""
    else:
        patch, ignored = await saved.diff(visit.who, box, span.attempt)
    earlier = None if span.since == START else (await saved.diff(visit.who, box, span.since))[0]

    def compare() -> list[FileDiff]:
        return with_renames(files_in(patch) if earlier is None else between(files_in(earlier), files_in(patch)))

    return await anyio.to_thread.run_sync(compare), bool(ignored)


async def lines(visit: Visit) -> Response:
    """Serves more lines of one changed file, for the page to insert."""
    box = await visit.box()
    span = Span(visit.number("since") or START, visit.number("attempt") or NOW)
    files, _ = await _files(visit, box, span)
    number = visit.number("file") or 0
    file = more_lines_of(files, number, visit.text("path"), visit.number("from") or 0)
    return HTMLResponse(visit.parts.diff_lines(box, span, number, file), headers=GUARDS)


def _last_review(history: History, attempt: int) -> tuple[Attempt, list[Comment]] | None:
    """Returns the attempt that the latest follow-up before this one was about, and what that follow-up said."""
    saved = {save.attempt for save in history.saves if not save.has_failed}
    for number in history.lineage(attempt):
        follow_up = history.attempts[number - 1]
        if follow_up.kind is AttemptKind.FOLLOW_UP and follow_up.parent in saved:
            reviewed = history.attempts[(follow_up.parent or 1) - 1]
            if not reviewed.is_planning:
                return reviewed, reviewed.comments or [Comment(text=cut(follow_up.prompt, 5000))]
    return None


async def changes(visit: Visit) -> View:
    page = await BoxPage.read(visit)
    parts = visit.parts
    history = await visit.fleet.reports.history(visit.who, page.box)
    saved = [save.attempt for save in history.saves if not save.has_failed]
    span = _span_to_show(visit, page, history, saved)
    run = await page.main_run(visit)
    if page.delegation is None or span is None:
        nothing = parts.no_diff(page.delegation.errand if page.delegation else None)
        return await page.view(visit, "diff", run, talk={"diff": nothing})
    review = _last_review(history, span.attempt or page.delegation.attempt.number)
    comments = review[1] if review and review[0].number == span.since else []
    is_the_latest = span.attempt in (NOW, *saved[-1:])
    region = {
        "compare": parts.compare(saved, span, review[0].number if review else None, history.attempts),
        "covers": parts.coverage(page, span.attempt == NOW) if is_the_latest else parts.not_the_latest(span.attempt),
    }
    if span.attempt != NOW:
        attempt = page.detail.attempts[span.attempt - 1]
        region["verdict"] = parts.verdict(page.detail, attempt)
        region["findings"] = parts.findings(page.detail, attempt.review)
    region |= await _rendered_once(visit, page, history, span, comments)
    takes_comments = is_the_latest and (page.takes_a_follow_up or page.takes_a_message)
    turn = {"review": parts.review(page.box, span.attempt)} if takes_comments else {}
    return await page.view(visit, "diff", run, talk=region, turn=turn)


def _span_to_show(visit: Visit, page: BoxPage, history: History, saved: list[int]) -> Span | None:
    """Returns what the query asks for. By default that is the latest work, since the last comments on its lines."""
    attempt = visit.number("attempt")
    if not attempt and page.has_worked_since_its_save and page.box.state is State.RUNNING and not page.is_rebuilding:
        attempt = NOW
    elif not attempt:
        if not saved or history.saves[-1].has_failed:
            return None
        attempt = saved[-1]
    elif attempt not in saved:
        return None
    since = visit.number("since")
    if since is None:
        review = _last_review(history, attempt or history.latest.number)
        since = review[0].number if review and review[0].comments else START
    return Span(since, attempt)


async def _rendered_once(visit: Visit, page: BoxPage, history: History, span: Span, comments: list[Comment]) -> Region:
    """Renders the commits and the diff. A live page does so again only for a new save, or as the box goes on."""
    moment = time.monotonic() // _SECONDS_BETWEEN_LOOKS if page.detail.busy else page.last_worked_at
    key = (span, len(comments), moment if span.attempt == NOW else None)
    if visit.memo.get("key") != key:
        try:
            files, has_ignored = await _files(visit, page.box, span)
            commits = await _commits(visit, page.box, history, span)
        except HopdError as error:
            return {"diff": visit.parts.unreadable_diff(error)}
        shown = await anyio.to_thread.run_sync(first_lines_of, files)
        region = {
            "commits": visit.parts.commits(commits),
            "diff": visit.parts.diff(page.box, span, shown, len(files) - len(shown), has_ignored, comments),
        }
        visit.memo |= {"key": key, "region": region}
    return dict(visit.memo["region"])


async def _commits(visit: Visit, box: Box, history: History, span: Span) -> list[dict[str, str]]:
    by_attempt = {save.attempt: save.commits for save in history.saves}
    later = await visit.fleet.steps.commits_now(visit.who, box) if span.attempt == NOW else by_attempt[span.attempt]
    earlier = {commit["id"] for commit in by_attempt.get(span.since, ())}
    return [commit for commit in later if commit["id"] not in earlier]
