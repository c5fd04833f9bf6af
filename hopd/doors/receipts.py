"""What a run took and did, in words."""

import shlex
import time

from box_guest.protocol.durations import format_duration
from hopd.api.receipts import BoxDetail, CheckView, RunView
from hopd.api.reviews import Review, ReviewVerdict
from hopd.api.vocabulary import AttemptKind
from hopd.core.sizes import format_size
from hopd.doors import narration, rendering
from hopd.fleet.billing.budgets import Bill
from hopd.settings import Address
from hopd.store.records import Run

_MOST_LISTED = 30
_STEP_NAMES = {"prepare": "clean setup", "refresh": "setup again", "base": "trial of the base"}


def _tokens(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {kind.replace('_', ' ')}" for kind, count in counts.items() if count)


def of_one_run(run: Run, own: Bill, whole: Bill) -> dict[str, object]:
    """Returns the receipt of one run. `own` is its bill, and `whole` is the bill of all the box's runs."""
    total = (narration.cost(whole.cost_usd, whole.unpriced), _tokens(whole.tokens._asdict()))
    return {
        "needs you": run.last_message,
        "denied": narration.denials(run.denials),
        "notices": "; ".join(run.notices),
        "folder": run.options.cwd,
        "took": run.ended_at and format_duration(run.ended_at - run.started_at),
        "tokens": _tokens(own.tokens._asdict()),
        "cost": narration.cost(own.cost_usd, own.unpriced),
        "whole box": own != whole and "; ".join(filter(None, total)),
    }


def size_in_words(size: int) -> str:
    return format_size(size) if size >= 1024 else rendering.count_of(size, "byte")


def _outputs(box: BoxDetail, run: RunView) -> str:
    listed = [f"{output.path} ({size_in_words(output.size)})" for output in run.outputs[:_MOST_LISTED]]
    if len(run.outputs) > _MOST_LISTED:
        listed.append("…")
    return f"{', '.join(listed)}; read one with: output {box.name} PATH" if listed else ""


def attempts_in_words(box: BoxDetail) -> dict[str, object]:
    """Returns a line for each attempt, unless there has been only one."""
    lines: dict[str, object] = {}
    if len(box.attempts) == 1:
        return lines
    for attempt in box.attempts:
        prompt = "" if attempt.kind is AttemptKind.FIX else " ".join(attempt.prompt[:60].split())
        parts = [
            f"{attempt.kind}, {attempt.status}",
            narration.cost(attempt.cost_usd, []) if attempt.cost_usd else "",
            attempt.ref or ("saved" if attempt.saved else ""),
            attempt.snapshot and f"its disk is the snapshot {attempt.snapshot}",
            prompt and f'"{prompt}"',
        ]
        lines[f"attempt {attempt.number}"] = "; ".join(filter(None, parts))
    return lines


def _some(listed: list[str], count: int) -> str:
    shown = listed[:_MOST_LISTED]
    rest = f" and {count - len(shown):,} more" if count > len(shown) else ""
    return ", ".join(shown) + rest


def _with_a_remark(names: list[str], remark: str) -> str:
    return f"{', '.join(names)}: {remark}" if names else ""


def _files(run: RunView) -> str:
    listed = [f"{file['path']} ({file['change']})" for file in run.files or ()]
    return _some(listed, max(len(listed), run.file_count)) or "none changed"


def ask_in_words(ask: dict[str, str | None]) -> str:
    answer = f"(no answer in time; assumed: {ask['assumed']})" if ask["assumed"] else ask["answer"] or "(no answer)"
    return f"{ask['question']:.200} → {answer:.200}"


def how_it_was_checked(check: CheckView) -> str:
    """Returns the words that follow the check's state: where it ran, on which commit, and what else to know."""
    if check.state in ("not run", "running"):
        return ""
    place = " in place" if check.in_place else " in a clean machine"
    if check.commit:
        place += f", at {check.commit[:12]}"
    remarks = [place, *check.notices]
    if check.base_fails is not None:
        remarks.append("the base fails too" if check.base_fails else "it passes on the base")
    return "; ".join(remarks)


def check_in_words(box: BoxDetail, run: RunView) -> str | None:
    check = run.check
    if check is None:
        return "not checked" if box.attempts else None
    log = f" (log {box.name} --run {check.run})" if check.run else ""
    return f"{check.command}: {check.state}{how_it_was_checked(check)}{log}"


def _review_in_words(box: BoxDetail, review: Review | None) -> dict[str, object]:
    if review is None:
        return {}
    log = f" (log {box.name} --run {review.run})" if review.run else ""
    return {
        "review": f"{review.in_words()}{log}",
        "reviewer says": None if review.verdict is ReviewVerdict.NOT_REVIEWED else review.summary,
        "later review": review.later_failure,
        **{f"finding {number}": finding.in_words() for number, finding in enumerate(review.findings, 1)},
    }


def branch_in_words(run: RunView) -> str | None:
    if not run.pushed:
        return run.branch
    other_name = "" if run.pushed_branch == run.branch else f" as {run.pushed_branch}"
    return f"{run.branch}, pushed to origin{other_name}"


def forge_work_in_words(box: BoxDetail) -> dict[str, object]:
    """Returns the lines about the task's pull request, and about the branches that it combines."""
    lines: dict[str, object] = {}
    if pull := box.pull_request:
        following = f"followed, with {rendering.count_of(pull.rounds, 'round')} so far" if pull.is_followed else ""
        lines["pull request"] = "; ".join(filter(None, [pull.url, pull.state, following]))
        lines["unresolved"] = "; ".join(pull.notices)
    for state in ("merged", "pending"):
        lines[state] = ", ".join(branch.name for branch in box.merged if branch.state == state)
    lines["not merged"] = "; ".join(f"{branch.name}, which {branch.reason}" for branch in box.merged if branch.reason)
    return lines


def receipt(box: BoxDetail, run: RunView, address: Address) -> dict[str, object]:
    return {
        "needs you": run.last_message,
        "denied": narration.denials(run.denials),
        "notices": "; ".join(run.notices),
        "folder": run.cwd,
        "open it": run.open_command and f"{address.ssh(box.name)} -t {shlex.quote(run.open_command)}",
        "branch": branch_in_words(run),
        "fetch": run.branch and address.git_fetch(box.name, run.repository or "~", run.branch),
        "base": run.base_commit,
        "head": run.head_commit,
        "took": format_duration(run.seconds_in_all(time.time())),
        "tokens": _tokens(run.tokens),
        "cost": narration.cost(box.cost_usd, run.unpriced_models),
        "budget": box.max_cost and f"${box.max_cost:g}",
        "files": None if run.files is None else _files(run),
        "left out": _with_a_remark(run.left_out, "uncommitted before the run, and so not in the branch"),
        "also changed": _with_a_remark(run.other_repositories, "each has a branch of its own"),
        "outputs": _outputs(box, run),
        "hosts": ", ".join(run.hosts),
        **{f"ask {ask['id']}": ask_in_words(ask) for ask in run.asks},
        "it asks": run.question,
        "check": check_in_words(box, run),
        "tests changed": run.check and _some(run.check.changed_files, len(run.check.changed_files)),
        **_review_in_words(box, run.review),
        "retries": run.retries or None,
        **{
            _STEP_NAMES.get(step.step, step.step): f"{step.outcome or 'running'} (log {box.name} --run {step.run})"
            for step in run.steps
        },
    }
