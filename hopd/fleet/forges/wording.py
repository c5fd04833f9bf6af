"""What hopd writes on a forge. Its own statements come first, so that no text from a box can hide or mimic them."""

import re

from hopd.api.reviews import ReviewVerdict
from hopd.api.vocabulary import Status
from hopd.forges.text import defused, shortened
from hopd.store.pull_records import Pull
from hopd.store.queries.reports import BoxFacts

_LONGEST_TITLE = 100
_LONGEST_SUMMARY = 20_000
_LONGEST_REVIEW = 10_000
_LONGEST_REPLY = 1500
_LONGEST_CHECK = 2000


def title_of(task: str) -> str:
    """Returns the first sentence of a task's text, which must be masked."""
    first_line = task.strip().partition("\n")[0][:1000].lstrip("# ")
    sentence = " ".join(first_line.split()).partition(". ")[0].rstrip(".:")
    return defused(shortened(sentence[:1].upper() + sentence[1:], _LONGEST_TITLE)) or "A task"


def body_of(facts: BoxFacts, task: str, summary: str) -> str:
    """Returns the body of a task's pull request. `task` and `summary` must be masked."""
    assert facts.delegation
    issue = facts.delegation.task.plan.issue
    paragraphs = [f"Closes #{issue}."] if issue else []
    paragraphs += [*_verdict(facts), _cost(facts), *_review(facts)]
    if summary.strip():
        paragraphs += ["### Summary", _quoted(summary, _LONGEST_SUMMARY)]
    if not issue:
        paragraphs += ["### The task", _quoted(task, _LONGEST_SUMMARY)]
    return "\n\n".join(paragraphs)


def reply_of(facts: BoxFacts, pull: Pull, summary: str) -> str:
    """Returns the comment that says how a follow-up went. The reason for a failure is for the owner alone."""
    errand = facts.errand
    save = facts.save
    assert errand
    is_pushed = save is not None and save.head_commit == errand.pushed_commit
    is_as_before = is_pushed and pull.round_attempt is not None and errand.pushed_commit == pull.commit_before_round
    if is_pushed and errand.outcome is Status.DONE and not is_as_before:
        paragraphs = [*_verdict(facts), *_review(facts)]
    elif errand.only_pushes:
        return "\n\n".join([f"Its owner has pushed {errand.pushed_commit}, which is not ready.", *_verdict(facts)])
    elif errand.outcome is Status.DONE:
        paragraphs = ["The agent has changed nothing."]
        if pull.conflicting_commit:
            paragraphs.append("The branch still conflicts with its base.")
    else:
        ending = "was stopped" if errand.outcome is Status.CANCELLED else "did not succeed"
        return f"The follow-up {ending}, so nothing was pushed. Its owner has been told."
    if summary.strip():
        paragraphs.append(_quoted(summary, _LONGEST_REPLY))
    return "\n\n".join(paragraphs)


def _verdict(facts: BoxFacts) -> list[str]:
    assert facts.delegation and facts.save
    commit = facts.save.head_commit
    command = facts.delegation.attempt.check_command
    check = facts.latest("check")
    if not (command and check and check.attempt == facts.save.attempt):
        return [f"The commit {commit} was not checked."]
    place = "in a clean machine" if check.machine_id else "in the agent's own machine"
    verdict = "passed" if check.outcome is Status.DONE else "did not pass"
    return [f"This check {verdict} on the commit {commit}, {place}:", fenced(defused(command[:_LONGEST_CHECK]))]


def _review(facts: BoxFacts) -> list[str]:
    """The reason why a review has failed is for the owner alone."""
    review = facts.delegation.attempt.review if facts.delegation else None
    if review is None:
        return []
    if review.verdict is ReviewVerdict.NOT_REVIEWED:
        return ["A second agent was to review this commit, but gave no verdict. It is not reviewed."]
    findings = "".join(f"\n- {' '.join(finding.in_words().split())}" for finding in review.findings)
    words = f"{review.summary}\n{findings}".strip()
    verdict = f"A second agent has reviewed this commit: {review.in_words()}."
    return [verdict, _quoted(words, _LONGEST_REVIEW)] if words else [verdict]


def _cost(facts: BoxFacts) -> str:
    dollars = sum(usage.cost_usd or 0 for usage in facts.usages)
    if facts.usages and all(usage.cost_usd is None for usage in facts.usages):
        return "The cost of the work is not known, since its model has no known price."
    if any(usage.cost_usd is None for usage in facts.usages):
        return f"The work cost ${dollars:.2f}, and more for a model that has no known price."
    return f"The work cost ${dollars:.2f}."


def _quoted(text: str, longest: int) -> str:
    return "\n".join(f"> {line}" for line in defused(shortened(text.strip(), longest)).splitlines())


def fenced(text: str) -> str:
    """Returns the text as a block of code that nothing in it can end."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}\n{text}\n{fence}"
