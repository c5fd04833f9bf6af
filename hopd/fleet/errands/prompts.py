"""The texts that hopd writes for a task: what it tells the agent, and the subject of the commit that it makes."""

from hopd.api.vocabulary import AttemptKind
from hopd.fleet.errands.phases import Facts
from hopd.fleet.runs.launch import CONTINUE_PROMPT, SHELL
from hopd.fleet.saves.history import History
from hopd.store.records import Run

APPROVED = "Your plan is approved. Carry it out now."
_LONGEST_SUBJECT = 72
_LONGEST_QUOTED_COMMAND = 2000
_TYPED_BY_THE_OWNER = (AttemptKind.FIRST, AttemptKind.RETRY, AttemptKind.FOLLOW_UP)
_THE_RESULT = """
## Your result

Your result is what you leave checked out in your working folder: your commits, and one more that hopd makes of
whatever is uncommitted. Files that git ignores are no part of it, nor are those that were there untracked before you
began. Work in another worktree, on another branch or in a stash does not count, and a merge or rebase must be finished.
Put a report or any other file for your owner in your home folder. What you leave in /tmp is thrown away.
"""
_ONLY_A_PLAN = """
## Plan first

Your owner wants to approve a plan before you do the task. Read whatever you need, and change nothing: what you write
now is thrown away. End your turn with the whole plan as your last message, in at most 7,000 characters, since that
message is all that they see. You will then be told that it is approved, or what to change.
"""
_LONGEST_PLAN = 7500
_A_CLEAN_MACHINE = (
    "That machine is a copy of yours as it was before you began, which gets your commits and nothing else: no ignored"
    " file, no package that you installed, no process and no change outside the repository."
)
_SET_UP_RUNS_AGAIN = " The set-up runs there again first, so declare a new dependency where that installs from."
_SET_UP_MAY_RUN_AGAIN = (
    " If you change a lock file or a manifest, the set-up runs there again: declare new dependencies."
)


def how_it_is_judged(facts: Facts) -> str:
    """Returns the end of the agent's brief, which says what counts as its result and how that is checked."""
    if facts.attempt.is_planning:
        return _ONLY_A_PLAN
    check = facts.attempt.check_command
    if not check:
        return _THE_RESULT
    command = f"`{check[:_LONGEST_QUOTED_COMMAND]}`"
    if facts.checks_in_place:
        return f"{_THE_RESULT}\nIt is then checked with {command}, in this box.\n"
    differences = _how_the_clean_machine_differs(facts)
    return f"{_THE_RESULT}\nIt is then checked with {command}, in a new machine. {differences}\n"


def _how_the_clean_machine_differs(facts: Facts) -> str:
    """Returns the sentences that tell the agent what the check's machine lacks, and whether the set-up runs there.

    A set-up that has proved unrepeatable is not run again, and a project's only if its lock files or manifests change.
    """
    if facts.task.plan.setup and not facts.errand.setup_runs_once:
        return _A_CLEAN_MACHINE + (_SET_UP_MAY_RUN_AGAIN if facts.task.plan.project else _SET_UP_RUNS_AGAIN)
    return _A_CLEAN_MACHINE


def what_failed(failed: Run, command: str) -> str:
    if failed.role == "check":
        return f"Your work was checked with `{command}`, which failed: {failed.reason}."
    return f"Before your work was checked, the set-up `{command}` failed on it: {failed.reason}."


def asking_for_a_fix(facts: Facts, failed: Run, command: str, output: str) -> str:
    """Returns the prompt that hands a failed check back to the agent.

    `failed` is the check, or the set-up that ran before it. `command` and `output` are that run's, with any secrets
    still in them, so the caller must mask the prompt before it is stored.
    """
    sentences = [what_failed(failed, command), "Fix the cause, and do not weaken the check."]
    if not facts.checks_in_place:
        sentences += ["It ran in a new machine.", _how_the_clean_machine_differs(facts)]
    elif facts.knows_what_the_check_built:
        sentences.append("The files that it built have been removed.")
    else:
        # Others may have written in the folder too, so hopd could not tell which files were the check's.
        sentences.append("Remove what it built.")
    if facts.attempt.base_fails:
        sentences.append("It fails without your work too.")
    return f"{' '.join(sentences)} The end of its output:\n\n{output}"


def asking_for_approval(name: str, plan: str) -> str:
    """Returns the question that puts an agent's plan to its owner."""
    rest = f"\n\n… log {name} has the rest." if len(plan) > _LONGEST_PLAN else ""
    return f"Approve this plan?\n\n{plan[:_LONGEST_PLAN].strip() or '(It gave none.)'}{rest}"


def asking_to_resolve(name: str, conflicts: list[str]) -> str:
    """Returns the prompt for a branch that `merge` cannot take in by itself."""
    return (
        f"Resolve the conflicts with the branch of {name}.\n\n"
        f"Several finished branches are being combined. A merge of that one is under way in your folder, and conflicts "
        f"in: {', '.join(conflicts)}. Keep what each side meant to do, change nothing else, and commit the merge. "
        "If the two cannot both be kept, run `git merge --abort` and say why."
    )


def commit_subject(facts: Facts, history: History) -> str:
    """Returns the subject for the commit of what a run left uncommitted.

    It is the first sentence of what the owner last asked the agent for. It is empty for a shell command, which
    describes no change, and for an errand begun by `push`, in which no agent runs. Given an empty subject, the box
    makes one from the names of the changed files.
    """
    if facts.task.agent == SHELL or facts.errand.only_pushes:
        return ""
    first_line = _latest_request(facts, history).strip().partition("\n")[0][:1000]
    printable = "".join(filter(str.isprintable, first_line.replace("\t", " ")))
    words = printable.lstrip("#").split()  # The request may begin with a Markdown heading.
    sentence = " ".join(words).partition(". ")[0].rstrip(".:")
    if len(sentence) > _LONGEST_SUBJECT:
        whole_words = sentence[:_LONGEST_SUBJECT].rsplit(" ", 1)[0]
        sentence = whole_words[: _LONGEST_SUBJECT - 1] + "…"
    first_word = sentence.partition(" ")[0]
    if first_word.isalpha():  # A path or an identifier, such as setup.py, keeps its case.
        return sentence[:1].upper() + sentence[1:]
    return sentence


def _latest_request(facts: Facts, history: History) -> str:
    """Returns the latest prompt that the owner wrote, rather than hopd, in this attempt or those it goes on from."""
    for number in history.lineage(facts.attempt.number):
        attempt = history.attempts[number - 1]
        # A `continue` with no text is the owner's attempt, but hopd supplied its prompt.
        if attempt.kind in _TYPED_BY_THE_OWNER and attempt.prompt not in (CONTINUE_PROMPT, APPROVED):
            return attempt.prompt
    return facts.task.text
