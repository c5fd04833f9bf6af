"""Runs git's plumbing. Paths are strings with surrogate escapes, so that any name survives."""

import os
import subprocess
from collections.abc import Iterable, Mapping

from box_guest.programs import HAS_TOOLS
from box_guest.protocol import MAX_DIFF, TOOLS_MOUNT
from box_guest.protocol.failure import CommandError

Entry = tuple[str, str]
"""A file's mode and object id, as a git tree has them."""
Entries = Mapping[str, Entry | None]
"""The entry for each path. None means that the path is deleted."""

# Use hopd's own git, since an image's may be too old. Bypassing its wrapper script saves starting a shell on each call.
_GIT = f"{TOOLS_MOUNT}/lib/git-core/git" if HAS_TOOLS else "git"
_ENV = {"GIT_EXEC_PATH": f"{TOOLS_MOUNT}/lib/git-core", "GIT_TEMPLATE_DIR": ""} if HAS_TOOLS else {}
GITLINK = "160000"
"""The mode of an entry that points to a commit of another repository, as a submodule's does."""
_PATHS_AT_ONCE = 500
# Nothing that a run configured may be started by the save, or make a scratch index depend on another file.
_SETTINGS = (
    "core.fsmonitor=false",
    "core.hooksPath=/dev/null",
    "gc.auto=0",
    "core.protectNTFS=false",
    "log.showSignature=false",
)
_SCRATCH_SETTINGS = (
    "core.splitIndex=false",
    "core.sparseCheckout=false",
    "core.ignoreStat=false",
    "core.safecrlf=false",
)


class TooLargeError(CommandError):
    pass


class Git:
    """Runs git commands in one folder. A command that fails raises CommandError.

    A method's `allowed` parameter lists the exit statuses that are not failures.
    """

    def __init__(self, folder: str, *options: str, env: Mapping[str, str] | None = None, strict: bool = False) -> None:
        """With `strict`, a warning counts as a failure, since git only warns of a folder that it cannot read."""
        self.folder = folder
        self._options = options
        self._strict = strict
        self.env = {"GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C", **(env or {})}

    def with_index(self, path: str) -> "Git":
        """Returns a `Git` that uses an empty scratch index at `path`, in place of the repository's own index."""
        if os.path.exists(path):
            os.unlink(path)
        options = (word for setting in _SCRATCH_SETTINGS for word in ("-c", setting))
        return Git(self.folder, *self._options, *options, env=self.env | {"GIT_INDEX_FILE": path}, strict=self._strict)

    def start(self, *words: str) -> "subprocess.Popen[bytes]":
        settings = (word for setting in _SETTINGS for word in ("-c", setting))
        pipes = subprocess.PIPE
        argv = [_GIT, *settings, *self._options, *words]
        return subprocess.Popen(
            argv, cwd=self.folder, env=os.environ | _ENV | self.env, stdin=pipes, stdout=pipes, stderr=pipes
        )

    def finish(self, process: "subprocess.Popen[bytes]", stdin: bytes = b"", allowed: tuple[int, ...] = (0,)) -> bytes:
        output, errors = process.communicate(stdin)
        self._check(process, errors, allowed)
        return output

    def _check(self, process: "subprocess.Popen[bytes]", errors: bytes, allowed: tuple[int, ...]) -> None:
        if process.wait() not in allowed or (errors and self._strict):
            first_line = errors.decode(errors="replace").strip().partition("\n")[0]
            raise CommandError(first_line or f"git exited {process.returncode}", "", 1)

    def raw(self, *words: str, stdin: bytes = b"", allowed: tuple[int, ...] = (0,)) -> bytes:
        """Runs a command, and returns its output as bytes."""
        return self.finish(self.start(*words), stdin, allowed)

    def bounded(self, *words: str, stdin: bytes = b"", limit: int = MAX_DIFF) -> bytes:
        """Runs a command whose output may not fit in memory, and raises TooLargeError if that is over `limit` bytes.

        The command must read all of its input before it writes.
        """
        with self.start(*words) as process:
            assert process.stdin and process.stdout and process.stderr
            process.stdin.write(stdin)
            process.stdin.close()
            output = process.stdout.read(limit + 1)
            if len(output) > limit:
                process.kill()
                raise TooLargeError(f"they are over the limit of {MAX_DIFF >> 20} MiB", "", 1)
            self._check(process, process.stderr.read(), (0,))
        return output

    def lines(self, *words: str, stdin: Iterable[str] = (), allowed: tuple[int, ...] = (0,)) -> list[str]:
        """Runs a command that reads and writes lines, and returns the lines of its output."""
        encoded = os.fsencode("".join(f"{line}\n" for line in stdin))
        return os.fsdecode(self.raw(*words, stdin=encoded, allowed=allowed)).split("\n")[:-1]

    def fields(self, *words: str, stdin: Iterable[str] = (), allowed: tuple[int, ...] = (0,)) -> list[str]:
        """Runs a command that reads and writes NUL-terminated fields, as with -z, and returns those of its output."""
        encoded = os.fsencode("".join(f"{field}\0" for field in stdin))
        return split_fields(self.raw(*words, stdin=encoded, allowed=allowed))

    def value(self, *words: str) -> str | None:
        """Returns the first line of a command's output, or None. Exit status 1 is allowed, and means "not found"."""
        return next(iter(self.lines(*words, allowed=(0, 1))), None)

    def succeeds(self, *words: str) -> bool:
        """Runs a command, and returns whether it exited 0. A failure raises nothing."""
        process = self.start(*words)
        process.communicate()
        return process.returncode == 0

    def is_ancestor(self, older: str, newer: str) -> bool:
        """Returns whether `older` is in the history of `newer`. It is not if the repository lacks either commit."""
        return self.succeeds("merge-base", "--is-ancestor", older, newer)

    def entries_in(self, tree: str | None, paths: Iterable[str]) -> dict[str, Entry]:
        """Returns the entries that a tree or commit has at these paths. Folders and missing paths are left out."""
        if not tree:
            return {}
        wanted = sorted(paths)
        entries = {}
        for start in range(0, len(wanted), _PATHS_AT_ONCE):
            batch = wanted[start : start + _PATHS_AT_ONCE]
            for line in self.fields("--literal-pathspecs", "ls-tree", "-z", tree, "--", *batch):
                details, _, path = line.partition("\t")
                mode, kind, oid = details.split()
                if kind != "tree" and path in batch:
                    entries[path] = mode, oid
        return entries

    def hash_files(self, paths: Iterable[str], known: Mapping[str, Entry]) -> dict[str, Entry]:
        """Stores the files as they are now, and returns their entries.

        Call this on a scratch index. `known` tells git how the files were stored before.
        """
        self.set_entries(known)
        self.fields("update-index", "--add", "--replace", "-z", "--stdin", stdin=paths)
        entries = {}
        for line in self.fields("ls-files", "--stage", "-z"):
            details, _, path = line.partition("\t")
            mode, oid, _stage = details.split()
            entries[path] = mode, oid
        return entries

    def set_entries(self, entries: Mapping[str, Entry]) -> None:
        """Puts the entries in the index."""
        if entries:
            lines = (f"{mode} {oid}\t{path}" for path, (mode, oid) in entries.items())
            self.fields("update-index", "--replace", "-z", "--index-info", stdin=lines)

    def edit_tree(self, tree: str | None, entries: Entries) -> str:
        """Returns the id of a tree that is `tree` with these entries set or deleted."""
        return self.edit_trees(tree, [entries])[0]

    def edit_trees(self, tree: str | None, edits: Iterable[Entries]) -> list[str]:
        """Returns the id of a tree for each of the edits, all of which start from `tree`.

        This uses fast-import because, unlike an index, fast-import reads only the folders that change.
        """
        script = []
        for entries in edits:
            script += ["commit refs/hopd/scratch", "committer hopd <> 0 +0000", "data 0"]
            if tree:
                script.append(f'M 040000 {tree} ""')
            script += [f"D {_quoted(path)}" for path, entry in entries.items() if entry is None]
            script += [f"M {entry[0]} {entry[1]} {_quoted(path)}" for path, entry in entries.items() if entry]
            # Print the new tree's id, and then reset the branch to nothing, so that its ref is never written.
            script += ['ls ""', "", "reset refs/hopd/scratch", ""]
        # A tree that has no file left is listed as missing.
        listing = self.lines("fast-import", "--quiet", stdin=script)
        return [self.lines("mktree")[0] if line.startswith("missing") else line.split()[2] for line in listing]

    def changes(self, *words: str) -> dict[str, tuple[Entry | None, Entry | None]]:
        """Runs `diff-tree` or `diff-index`, and returns each changed path's entry before and after."""
        fields = self.fields(
            words[0], "-r", "-z", "--raw", "--no-abbrev", "--no-renames", "--ignore-submodules=none", *words[1:]
        )
        return changes_in(fields)


def changes_in(fields: list[str]) -> dict[str, tuple[Entry | None, Entry | None]]:
    """Returns each path's entry before and after, given the fields of a raw diff."""
    changes = {}
    for details, path in zip(fields[::2], fields[1::2], strict=True):
        old_mode, new_mode, old_oid, new_oid, _ = details[1:].split()
        # A mode of 000000 means that the path is absent on that side.
        old = (old_mode, old_oid) if int(old_mode) else None
        new = (new_mode, new_oid) if int(new_mode) else None
        changes[path] = old, new
    return changes


def split_fields(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def _quoted(path: str) -> str:
    return '"' + path.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
