"""The steps that take a saved branch to its remote: the repository's own hook, and then the push."""

import os
import subprocess
import sys
from typing import Any

from box_guest.protocol.failure import CommandError
from box_guest.saving.git import GITLINK, Git
from box_guest.saving.origin_branch import last_fetched, taken_off
from box_guest.saving.repository import Repository, is_on_this_disk

_ALIAS = "https://the-origin-of-the-task.invalid/repository"


def run_pre_commit_hook(repository: Repository, tip: str, base: str | None, *, is_known: bool) -> int:
    """Runs the pre-commit hook with the branch's files staged, and returns its exit status.

    With `base`, HEAD is moved there meanwhile, so that the hook sees the whole change. `is_known` says that the task
    began with a hook. A missing hook is then an error, since its absence must not pass for its consent.
    """
    git = repository.git
    index = f"/var/tmp/hopd-index-{os.getpid()}"
    hook = repository.pre_commit_hook()
    if hook is None:
        if is_known:
            raise CommandError("the task began with a pre-commit hook, which this machine does not have", "", 1)
        return 0
    scratch = git.with_index(index)
    scratch.raw("read-tree", tip)
    scratch.succeeds("update-index", "-q", "--refresh")
    if base:
        git.raw("update-ref", "HEAD", base)
    try:
        # Run the hook through a shell, as git does for a script that names no interpreter.
        argv = ["sh", "-c", '"$0"', hook]
        return subprocess.call(
            argv, cwd=repository.folder, env=os.environ | {"GIT_INDEX_FILE": index, "GIT_EDITOR": ":"}
        )
    finally:
        os.unlink(index)
        if base:
            git.raw("update-ref", "HEAD", tip)


def destination_of(repository: Repository, url: str | None, *, is_shared: bool) -> str:
    """Returns the remote's name or the URL to push to. For an alias, also sets the variables that tell git its meaning.

    `url` is where origin led when the task began. A run may have changed origin in a shared folder, but not in a clean
    machine.
    """
    present = repository.push_url()
    if present is None and url is None:
        raise CommandError("the repository has no remote called origin", "add one, or use --repo", 1)
    if not is_shared and is_on_this_disk(present or url or ""):
        raise CommandError("origin is on the box's own disk, where a push would be lost", "use git fetch", 1)
    if url and is_shared and present != url:
        # Git rewrites an address only once. So if `url` is reached by an alias, no rule of the run's can rewrite it.
        os.environ |= {
            "GIT_CONFIG_COUNT": "1",
            "GIT_CONFIG_KEY_0": f"url.{url}.insteadOf",
            "GIT_CONFIG_VALUE_0": _ALIAS,
        }
        return _ALIAS
    return url if url and present is None else "origin"


def survey(
    repository: Repository, destination: str, tip: str, branch: str, patterns: list[str], earlier_tips: list[str | None]
) -> dict[str, Any]:
    """Returns the fields of the daemon's `Survey`. If the remote cannot be reached, the push will say why."""
    tips = _tips_on(repository, destination, patterns)
    theirs = tips.get(branch)
    if theirs is None:
        return {"tips": tips}
    git = repository.git
    _fetch_if_missing(repository, destination, branch, theirs)
    if taken_off(git, [*earlier_tips, last_fetched(git, branch)], theirs, tip):
        return {"tips": tips, "is_rewritten": True}
    return {"tips": tips, "is_ahead": git.is_ancestor(theirs, tip), "is_within": git.is_ancestor(tip, theirs)}


def _tips_on(repository: Repository, destination: str, patterns: list[str]) -> dict[str, str]:
    """Returns the tips of the remote's branches that match the patterns, by their names."""
    argv = ["git", "ls-remote", "--", destination, *(f"refs/heads/{pattern}" for pattern in patterns)]
    env = os.environ | {"GIT_TERMINAL_PROMPT": "0"}
    listed = subprocess.run(argv, cwd=repository.folder, env=env, stdout=subprocess.PIPE, errors="replace").stdout
    rows = (line.split("\t") for line in listed.splitlines())
    return {ref.removeprefix("refs/heads/"): commit for commit, ref in rows if ref.startswith("refs/heads/")}


def _fetch_if_missing(repository: Repository, destination: str, branch: str, commit: str) -> None:
    if not repository.git.succeeds("cat-file", "-e", commit):
        options = ("--quiet", "--no-write-fetch-head", "--no-tags", "--refmap=")
        repository.git.succeeds("fetch", *options, "--", destination, f"refs/heads/{branch}")


def push(
    repository: Repository,
    destination: str,
    branch: str,
    tip: str,
    own_tips: list[str],
    pushed: str | None,
    their_commit: str | None,
    *,
    no_verify: bool,
) -> None:
    """Pushes the tip as `branch`.

    The push may overwrite one of the task's `own_tips`, as after a rebase, but nobody else's work. `pushed` is
    what hopd last pushed there, and `their_commit` the last that someone else is known to have.
    """
    ref = f"refs/heads/{branch}"
    git = repository.git
    options = ["--no-verify"] if no_verify else []
    remote_tip = _tips_on(repository, destination, [branch]).get(branch)
    if remote_tip:
        _fetch_if_missing(repository, destination, branch, remote_tip)
        if removed := taken_off(git, [pushed, their_commit, last_fetched(git, branch)], remote_tip, tip):
            problem = f"the push would bring back {removed[:12]}, which someone has taken off {branch}"
            raise CommandError(problem, "continue moves the work onto the branch as it is now", 1)
    if remote_tip and not git.is_ancestor(remote_tip, tip):
        if remote_tip not in own_tips and git.is_ancestor(tip, remote_tip):
            print(f"origin's {branch} has this commit already, and later ones")
            return
        if remote_tip not in own_tips:
            raise CommandError(f"origin's {branch} has commits that are not this task's", "continue takes them in", 1)
        if their_commit and git.is_ancestor(their_commit, remote_tip) and not git.is_ancestor(their_commit, tip):
            problem = f"the push would drop {their_commit[:12]}, which someone else pushed to {branch}"
            raise CommandError(problem, "continue takes it in", 1)
        options.append(f"--force-with-lease={ref}:{remote_tip}")
    os.chdir(repository.folder)
    os.environ["GIT_TERMINAL_PROMPT"] = "0"
    # Push the large files explicitly, since git otherwise leaves that to a hook.
    has_large_files = os.path.isdir(f"{repository.common_dir}/lfs/objects")
    if has_large_files and subprocess.call(["git", "lfs", "push", destination, tip]) != 0:
        raise CommandError("the branch's large files could not be pushed", "", 1)
    _run_git_push([*options, "--", destination, f"{tip}:{ref}"])


def _run_git_push(words: list[str]) -> None:
    """Runs `git push`. If the remote refuses the ref, ends with its reason, which git's own last line leaves out."""
    done = subprocess.run(["git", "push", "--porcelain", *words], stdout=subprocess.PIPE, errors="replace")
    print(done.stdout, end="", flush=True)
    for line in done.stdout.splitlines():
        if line.startswith("!\t"):
            raise CommandError(line.rpartition("\t")[2], "", 1)
    if done.returncode:
        sys.exit(done.returncode)


def check_submodules_are_pushed(repository: Repository, tip: str, changed: list[str]) -> None:
    """Raises CommandError if the tip points to a submodule's commit that is on no remote.

    `changed` lists the repositories inside this one that have work.
    """
    for folder, (mode, commit) in repository.git.entries_in(tip, changed).items():
        if mode == GITLINK:
            inner = Git(os.path.join(repository.folder, folder))
            inner.succeeds("fetch", "--quiet", "--all")
            if inner.lines("rev-list", "-1", commit, "--not", "--remotes"):
                raise CommandError(f"the work in the submodule {folder} is on no remote", "fetch it from the box", 1)


def note_the_push(repository: Repository, branch: str, tip: str) -> None:
    """Leaves the repository as if the push had been made from it, which is what a command such as `gh` expects."""
    repository.git.succeeds("update-ref", "-m", "update by push", f"refs/remotes/origin/{branch}", tip)
    for key, value in (("remote", "origin"), ("merge", f"refs/heads/{branch}")):
        repository.git.raw("config", f"branch.{branch}.{key}", value)
