"""usage: box-guest folder describe|begin|end [DIR]

Run by the daemon. `describe` finds a run's working folder, and `begin` also notes what is in it. `end` prints the
files changed since, as a line of JSON, and then two patches: of the files that git would not ignore, and of the rest.
"""

import json
import os
import shutil
import subprocess

from box_guest.commands.calls import show
from box_guest.commands.failure import CommandError

# Changes are tracked in a separate repository, so it makes no difference what the run commits, ignores or clones.
_STORE = "/var/tmp/hopd-changes"
_CACHES = {"__pycache__", "node_modules", ".venv", ".tox", ".pytest_cache", ".mypy_cache", ".ruff_cache"}
_TOOLS_AT_HOME = {".cache", ".claude", ".claude.json", ".codex", ".npm", ".bash_history", ".sudo_as_admin_successful"}
_GIT_ENV = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
_CHANGES = {b"A": "added", b"D": "deleted"}


def run(words: list[str]) -> int:
    if not words or words[0] not in ("describe", "begin", "end"):
        raise CommandError("folder is for the daemon", "see box-guest help")
    try:
        folder = os.path.realpath(os.path.expanduser(words[1]) if words[1:] else _default_folder())
        os.chdir(folder)
        if words[0] == "end":
            _end()
        else:
            show(1, json.dumps({"cwd": folder}) + "\n")
            if words[0] == "begin":
                _begin()
    except OSError as error:
        raise CommandError(f"{error.filename}: {error.strerror}", "", 1) from None
    return 0


def _default_folder() -> str:
    """The one repository in the home folder, as a push leaves it, or else the home folder."""
    home = os.path.expanduser("~")
    found = [f"{home}/{name}" for name in os.listdir(home) if name[0] != "." and os.path.exists(f"{home}/{name}/.git")]
    return found[0] if len(found) == 1 and not os.path.exists(f"{home}/.git") else home


def _git(*words: str, stdin: bytes = b"", ours: bool = True, check: bool = True) -> bytes:
    place = [f"--git-dir={_STORE}", "--work-tree=.", "-c", "core.looseCompression=1"] if ours else []
    done = subprocess.run(["git", *place, *words], input=stdin, capture_output=True, env=os.environ | _GIT_ENV)
    if check and done.returncode != 0:
        raise CommandError(done.stderr.decode(errors="replace").strip().partition("\n")[0], "", 1)
    return done.stdout


def _snapshot_tree() -> tuple[str, list[str]]:
    """Writes a git tree of the folder's files. Returns its id, and the repositories in or around the folder."""

    def fail(error: OSError) -> None:
        raise error

    paths, repositories = set(), []
    for parent, folders, files in os.walk(".", onerror=fail):
        skipped = {".git", *_CACHES, *(_TOOLS_AT_HOME if os.path.samefile(parent, os.path.expanduser("~")) else ())}
        found = [f"{parent}/{name}" for name in (*folders, *files) if name not in skipped]
        if ".git" in (*folders, *files):
            repositories.append(parent)
            # What a repository tracks is work, even in a folder that is usually a cache.
            tracked = _git("-C", parent, "ls-files", "-z", ours=False, check=False).split(b"\0")
            found += [
                f"{parent}/{name}" for name in map(os.fsdecode, tracked) if not skipped.isdisjoint(name.split("/"))
            ]
        paths |= {path[2:] for path in found if os.path.islink(path) or os.path.isfile(path)}
        folders[:] = [name for name in folders if name not in skipped]
    if "." not in repositories:
        repositories += map(os.fsdecode, _git("rev-parse", "--show-toplevel", ours=False, check=False).splitlines())
    gone = set(map(os.fsdecode, _git("ls-files", "-z").split(b"\0"))) - paths - {""}
    for option, names in (("--force-remove", gone), ("--add", paths)):
        if names:
            _git(
                "update-index", option, "--replace", "-z", "--stdin", stdin=b"\0".join(map(os.fsencode, names)) + b"\0"
            )
    return _git("write-tree").decode().strip(), repositories


def _begin() -> None:
    shutil.rmtree(_STORE, ignore_errors=True)
    _git("init", "--quiet", "--bare", "--template=", _STORE, ours=False)
    os.mkdir(f"{_STORE}/info")
    with open(f"{_STORE}/info/attributes", "w") as attributes:
        attributes.write("* -text -filter -ident !working-tree-encoding !diff\n")
    tree, repositories = _snapshot_tree()
    tips = {
        path: _git("-C", path, "rev-parse", "--all", ours=False, check=False).decode().split() for path in repositories
    }
    with open(f"{_STORE}/before", "w") as before:
        json.dump({"tree": tree, "tips": tips}, before)


def _end() -> None:
    with open(f"{_STORE}/before") as file:
        before = json.load(file)
    after, repositories = _snapshot_tree()
    aside = [path for path in repositories if _has_uncaptured_work(path, before["tips"].get(path, []))]
    compare = ("diff-tree", "-r", "--no-renames")
    fields = _git(*compare, "-z", before["tree"], after).split(b"\0")
    changes = {path: entry.split() for entry, path in zip(fields[::2], fields[1::2], strict=False)}
    ignored = _ignored(list(changes), repositories)

    # Ignored files get a patch of their own: they are mostly built, and would keep the first from applying elsewhere.
    _git("read-tree", before["tree"])
    entries = (b"%s %s\t%s\0" % (it[1], it[3], path) for path, it in changes.items() if path not in ignored)
    _git("update-index", "--replace", "-z", "--index-info", stdin=b"".join(entries))
    between = _git("write-tree").decode().strip()
    _git(*compare, "--binary", f"--output={_STORE}/patch", before["tree"], between)
    files = [
        {
            "path": path.decode(errors="replace"),
            "change": "ignored" if path in ignored else _CHANGES.get(it[4], "modified"),
        }
        for path, it in sorted(changes.items(), key=lambda change: change[0] in ignored)
    ]
    show(1, json.dumps({"files": files, "aside": aside, "size": os.path.getsize(f"{_STORE}/patch")}) + "\n")
    subprocess.run(["cat", f"{_STORE}/patch"], check=True)
    os.execvpe("git", ["git", f"--git-dir={_STORE}", *compare, "--binary", between, after], os.environ | _GIT_ENV)


def _ignored(paths: list[bytes], repositories: list[str]) -> set[bytes]:
    """Each path is judged by the innermost repository that holds it."""
    left, found = {os.path.abspath(path): path for path in paths}, set()
    for repository in sorted((os.fsencode(os.path.abspath(it)) for it in repositories), key=len, reverse=True):
        own = {path: left.pop(path) for path in list(left) if path.startswith(repository + b"/")}
        words = ("-C", os.fsdecode(repository), "check-ignore", "-z", "--stdin")
        found |= {
            own[it] for it in _git(*words, stdin=b"\0".join(own), ours=False, check=False).split(b"\0") if it in own
        }
    return found


def _has_uncaptured_work(repository: str, old_tips: list[str]) -> bool:
    """Whether there is new work that no patch holds: on another branch, in a stash or in a worktree elsewhere."""

    def ask(*words: str, stdin: bytes = b"") -> bytes:
        return _git("-C", repository, *words, stdin=stdin, ours=False, check=False)

    here = os.getcwdb() + b"/"
    trees = [line[9:] for line in ask("worktree", "list", "--porcelain").splitlines() if line.startswith(b"worktree ")]
    elsewhere = [os.fsdecode(tree) for tree in trees[1:] if not (tree + b"/").startswith(here)]
    known = "".join(f"^{tip}\n" for tip in old_tips).encode()
    refs = (
        "--branches",
        "--glob=refs/stas[h]",
        *(["--tags"] if old_tips else []),
    )  # A fresh clone's tags are not work.
    unmerged = ask("rev-list", "-1", "--ignore-missing", "--stdin", *refs, "--not", "HEAD", "--remotes", stdin=known)
    return bool(unmerged) or any(ask("-C", tree, "status", "--porcelain") for tree in elsewhere)
