"""What a run took and did, in words."""

import time

from box_guest.durations import format_duration
from hopd.doors import narration
from hopd.fleet.billing.budgets import Bill
from hopd.fleet.views.models import BoxDetail, RunView
from hopd.store.records import Run


def _tokens(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {kind.replace('_', ' ')}" for kind, count in counts.items() if count)


def of_one_run(run: Run, own: Bill, whole: Bill) -> dict[str, object]:
    """`whole` is the bill of all the box's runs."""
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


def receipt(box: BoxDetail, run: RunView) -> dict[str, object]:
    check = run.check and f"{run.check.command}: {run.check.state}"
    return {
        "needs you": run.last_message,
        "denied": narration.denials(run.denials),
        "notices": "; ".join(run.notices),
        "folder": run.cwd,
        "branch": run.branch
        and f"{run.branch}, {'pushed to origin, and ' * run.pushed}at {box.name}@HOST:{run.repository}",
        "base": run.base_commit,
        "head": run.head_commit,
        "took": format_duration((run.ended_at or time.time()) - run.started_at),
        "tokens": _tokens(run.tokens),
        "cost": narration.cost(box.cost_usd, run.unpriced_models),
        "budget": box.max_cost and f"${box.max_cost:g}",
        "files": None
        if run.files is None
        else ", ".join(f"{it['path']} ({it['change']})" for it in run.files[:30]) + " …" * (len(run.files) > 30)
        or "none changed",
        "hosts": ", ".join(run.hosts),
        **{f"ask {it['id']}": f"{it['question']:.200} → {it['answer'] or '(no answer)':.200}" for it in run.asks},
        "check": check and check + (f" (log {box.name} --run {run.check.run})" if run.check and run.check.run else ""),
        "retries": run.retries or None,
        **{it.step: f"{it.outcome or 'running'} (log {box.name} --run {it.run})" for it in run.steps},
    }
