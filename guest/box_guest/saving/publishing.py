"""The steps that take a saved branch to its remote: the repository's own hook, and then the push."""

import os
import subprocess

from box_guest.protocol.failure import CommandError
from box_guest.saving.git import GITLINK, Git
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


def push(
    repository: Repository, destination: str, branch: str, tip: str, own_tips: list[str | None], *, no_verify: bool
) -> None:
    """Replaces this process with `git push`.

    The push may overwrite one of the task's `own_tips`, as after a rebase, but nobody else's work.
    """
    ref = f"refs/heads/{branch}"
    os.chdir(repository.folder)
    os.environ["GIT_TERMINAL_PROMPT"] = "0"
    # Push the large files explicitly, since git otherwise leaves that to a hook.
    has_large_files = os.path.isdir(f"{repository.common_dir}/lfs/objects")
    if has_large_files and subprocess.call(["git", "lfs", "push", destination, tip]) != 0:
        raise CommandError("the branch's large files could not be pushed", "", 1)
    options = ["--no-verify"] if no_verify else []
    listed = subprocess.run(
        ["git", "ls-remote", "--", destination, ref], stdout=subprocess.PIPE, text=True
    ).stdout.split()
    if listed:
        remote_tip = listed[0]
        if remote_tip in own_tips:
            options.append(f"--force-with-lease={ref}:{remote_tip}")
        elif not repository.git.succeeds("merge-base", "--is-ancestor", remote_tip, tip):
            hint = "delete it there, or have the agent merge it with continue"
            raise CommandError(f"origin's {branch} has commits that are not this task's", hint, 1)
    os.execvp("git", ["git", "push", *options, "--", destination, f"{tip}:{ref}"])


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
