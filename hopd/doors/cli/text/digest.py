"""The digest as text. Each entry has one line beside its name, and may have more below that."""

import textwrap
from collections.abc import Callable
from functools import partial

from box_guest.protocol.durations import duration_in_words
from box_guest.protocol.text import line
from hopd.api.batches import Digest, DigestEntry, ReadDigest
from hopd.doors import narration, rendering
from hopd.doors.cli.text.screen import Screen, presenter
from hopd.doors.operations.batches import period_of
from hopd.fleet.runs.failure_lines import without_colour
from hopd.fleet.views.digest import SECTIONS, forge_in_words, skips_in_words, verdict_in_words, with_the_same_reason
from hopd.settings import Address

_MOST_IN_A_SECTION = 15
_MOST_LINES_OF_A_PLAN = 12
_MOST_FINDINGS = 5
_REASON_WIDTH = 64
_MOST_LINES_OF_A_REASON = 4

Describe = Callable[[DigestEntry], list[str]]


@presenter
def read_digest(screen: Screen, request: ReadDigest, digest: Digest) -> str:
    describers: dict[str, Describe] = {
        "needs_you": _what_it_needs,
        "failed": _why_it_failed,
        "changes_requested": partial(_where_its_work_is, address=screen.call.address),
        "ready": partial(_where_its_work_is, address=screen.call.address),
        "unchanged": _what_its_agent_said,
        "working": _what_it_is_doing,
        "stopped": _what_it_is_doing,
    }
    lines = []
    for name, title in SECTIONS.items():
        entries = getattr(digest, name)
        groups = with_the_same_reason(entries) if name in ("failed", "stopped") else [[entry] for entry in entries]
        lines += _section(title, groups, describers[name], screen.width)
    for schedule in digest.failed_schedules:
        lines.append(line(f"The schedule {schedule.name} started nothing: {schedule.failure}"))
    lines += [line(forge_in_words(forge)) for forge in digest.failing_forges]
    lines += map(line, skips_in_words(digest.skipped_tasks))
    if not lines:
        return f"Nothing has run in the last {duration_in_words(period_of(request))}.\n"
    known = narration.cost(digest.cost_usd, []) or "$0"
    cost = f"Cost: {known}"
    if digest.unpriced_models:
        amount = f"{known}, and more" if digest.cost_usd else "not known"
        cost = f"Cost: {amount} for {line(', '.join(digest.unpriced_models), 60)}, which has no price"
    return "".join(f"{text}\n" for text in [*lines, cost])


def _section(title: str, groups: list[list[DigestEntry]], describe: Describe, width: int) -> list[str]:
    if not groups:
        return []
    shown = groups[-_MOST_IN_A_SECTION:]
    name_width = max(len(group[0].name) for group in shown)
    lines = [f"{title} ({sum(map(len, groups))})"]
    for entry, *alike in shown:
        headline, *details = describe(entry)
        if alike:
            names = ", ".join(other.name for other in alike)
            details += textwrap.wrap(f"and the same for {names}", _REASON_WIDTH, break_on_hyphens=False)
        if entry.pull_request:
            details.append(entry.pull_request.in_words())
        details += entry.notices
        details += [f"assumed {ask.assumed:.40} for: {ask.question:.80}" for ask in entry.assumed]
        lines.append(line(f"  {entry.name:{name_width}}  {' '.join(without_colour(headline[:1000]).split())}", width))
        lines += [line(f"      {detail}", 1000) for detail in details]
    if earlier := sum(map(len, groups[:-_MOST_IN_A_SECTION])):
        lines.append(f"  and {earlier} earlier; --json or --label has them")
    return lines


def _what_it_needs(entry: DigestEntry) -> list[str]:
    if entry.asks_for_approval:
        heading, *plan = [text for text in entry.message.splitlines() if text.strip()]
        rest = ["… asks has all of it"] if len(plan) > _MOST_LINES_OF_A_PLAN else []
        return [heading, *plan[:_MOST_LINES_OF_A_PLAN], *rest, f"answer {entry.ask} yes"]
    return [entry.message, f"answer {entry.ask} …"] if entry.ask else [entry.message]


def _what_it_is_doing(entry: DigestEntry) -> list[str]:
    return [entry.message or entry.task or ""]


def _why_it_failed(entry: DigestEntry) -> list[str]:
    reason = textwrap.wrap(f"{entry.status}: {entry.message[:1000]}", _REASON_WIDTH, break_long_words=False)
    lines = reason[:_MOST_LINES_OF_A_REASON]
    is_whole = len(lines) == len(reason)
    for failure in entry.failure_lines:
        if not (is_whole and failure in entry.message):
            lines += textwrap.wrap(failure, _REASON_WIDTH + 10, subsequent_indent="  ")
    if entry.base_fails:
        lines.append("the base fails too")
    return lines


def _what_its_agent_said(entry: DigestEntry) -> list[str]:
    summary = entry.result or entry.task or ""
    return [summary, entry.message] if entry.message else [summary]


def _where_its_work_is(entry: DigestEntry, address: Address) -> list[str]:
    headline = entry.result or entry.message or entry.task or ""
    if entry.files is not None:
        headline = f"{rendering.count_of(entry.files, 'file')}: {headline}"
    lines = [headline, verdict_in_words(entry)]
    findings = entry.review.findings if entry.review else []
    lines += [" ".join(finding.in_words().split())[:200] for finding in findings[:_MOST_FINDINGS]]
    if len(findings) > _MOST_FINDINGS:
        lines.append(f"and {len(findings) - _MOST_FINDINGS} more; show {entry.name} has them")
    if entry.result and entry.message:
        lines.append(entry.message)
    if entry.question:
        lines.append(f"it asks: {entry.question}")
    if entry.files and entry.branch is None:
        lines.append(f"diff {entry.name}")
    elif entry.files and entry.pushed:
        lines.append(f"pushed to origin as {entry.pushed_branch}")
    elif entry.files and entry.branch:
        lines.append(address.git_fetch(entry.name, entry.repository or "~", entry.branch))
    if entry.branch and entry.outputs:
        lines.append(f"outputs: {', '.join(entry.outputs)}")
    return lines
