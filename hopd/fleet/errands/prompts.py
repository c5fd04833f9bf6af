"""What hopd itself says to a task's agent, and about its work."""

from hopd.api.vocabulary import AttemptKind
from hopd.fleet.errands.phases import Facts
from hopd.fleet.runs.launch import CONTINUE_PROMPT, SHELL
from hopd.fleet.saves.history import History
from hopd.store.records import Run

_LONGEST_SUBJECT = 72
_LONGEST_CHECK = 2000
_TYPED_BY_THE_OWNER = (AttemptKind.FIRST, AttemptKind.RETRY, AttemptKind.FOLLOW_UP)
_THE_RESULT = """
## Your result

Your result is what you leave checked out in your working folder: your commits, and one more that hopd makes of
whatever is uncommitted. Files that git ignores are no part of it, nor are those that were there untracked before you
began. Work in another worktree, on another branch or in a stash does not count, and a merge or rebase must be finished.
"""
_A_CLEAN_MACHINE = (
    "That machine is a copy of yours as it was before you began, which gets your commits and nothing else: no ignored"
    " file, no package that you installed, no process and no change outside the repository."
)
_THE_SET_UP = " The set-up runs there again first, so declare a new dependency where that installs from."
_A_PROJECTS_SET_UP = " If you change a lock file or a manifest, the set-up runs there again: declare new dependencies."


def how_it_is_judged(facts: Facts) -> str:
    """Returns the end of the agent's brief, which says what counts as its result and how that is checked."""
    check = facts.attempt.check_command
    if not check:
        return _THE_RESULT
    command = f"`{check[:_LONGEST_CHECK]}`"
    if facts.checks_in_place:
        return f"{_THE_RESULT}\nIt is then checked with {command}, in this box.\n"
    differences = _how_the_clean_machine_differs(facts)
    return f"{_THE_RESULT}\nIt is then checked with {command}, in a new machine. {differences}\n"


def _how_the_clean_machine_differs(facts: Facts) -> str:
    if facts.task.plan.setup and not facts.errand.setup_runs_once:
        return _A_CLEAN_MACHINE + (_A_PROJECTS_SET_UP if facts.task.plan.project else _THE_SET_UP)
    return _A_CLEAN_MACHINE


def asking_for_a_fix(facts: Facts, failed: Run, command: str, output: str) -> str:
    """Returns the prompt that hands a failed check back to the agent.

    `failed` is the check, or the set-up that ran before it. `command` and `output` are that run's, unmasked.
    """
    if failed.role == "check":
        sentences = [f"Your work was checked with `{command}`, which failed: {failed.reason}."]
    else:
        sentences = [f"Before your work was checked, the set-up `{command}` failed on it: {failed.reason}."]
    sentences.append("Fix the cause, and do not weaken the check.")
    if not facts.checks_in_place:
        sentences += ["It ran in a new machine.", _how_the_clean_machine_differs(facts)]
    elif facts.knows_what_the_check_built:
        sentences.append("The files that it built have been removed.")
    else:
        sentences.append("Remove what it built.")
    if facts.attempt.base_fails:
        sentences.append("It fails without your work too.")
    return f"{' '.join(sentences)} The end of its output:\n\n{output}"


def commit_subject(facts: Facts, history: History) -> str:
    """Returns the subject for the commit of what a run left uncommitted.

    It is the first sentence of what the owner last asked the agent for. It is empty for a shell command, which
    describes no change, and for a later push.
    """
    if facts.task.agent == SHELL or facts.errand.only_pushes:
        return ""
    first_line = _latest_request(facts, history).strip().partition("\n")[0][:1000]
    printable = "".join(filter(str.isprintable, first_line.replace("\t", " ")))
    words = printable.lstrip("#").split()
    sentence = " ".join(words).partition(". ")[0].rstrip(".:")
    if len(sentence) > _LONGEST_SUBJECT:
        whole_words = sentence[:_LONGEST_SUBJECT].rsplit(" ", 1)[0]
        sentence = whole_words[: _LONGEST_SUBJECT - 1] + "…"
    first_word = sentence.partition(" ")[0]
    if first_word.isalpha():
        return sentence[:1].upper() + sentence[1:]
    return sentence


def _latest_request(facts: Facts, history: History) -> str:
    """Returns the latest prompt in the attempt's lineage that the owner wrote, rather than hopd."""
    for number in history.lineage(facts.attempt.number):
        attempt = history.attempts[number - 1]
        if attempt.kind in _TYPED_BY_THE_OWNER and attempt.prompt != CONTINUE_PROMPT:
            return attempt.prompt
    return ""
