"""Runs git's plumbing. Paths are strings with surrogate escapes, so that any name survives."""

import os
import subprocess
from collections.abc import Iterable, Mapping

from box_guest.programs import HAS_TOOLS
from box_guest.protocol import MAX_DIFF, TOOLS
from box_guest.protocol.failure import CommandError

Entry = tuple[str, str]
"""A mode and an object id."""
Entries = Mapping[str, Entry | None]
"""By path. None is a deletion."""

# hopd's own git, since an image's may be too old. Going round its wrapper saves a shell's start on each call.
_GIT = f"{TOOLS}/lib/git-core/git" if HAS_TOOLS else "git"
_ENV = {"GIT_EXEC_PATH": f"{TOOLS}/lib/git-core", "GIT_TEMPLATE_DIR": ""} if HAS_TOOLS else {}
GITLINK = "160000"
_PATHS_AT_ONCE = 500
# Nothing that a run configured may be started by the save, or make a scratch index depend on another file.
_SETTINGS = ("core.fsmonitor=false", "core.hooksPath=/dev/null", "gc.auto=0", "core.protectNTFS=false")
_SCRATCH_SETTINGS = (
    "core.splitIndex=false",
    "core.sparseCheckout=false",
    "core.ignoreStat=false",
    "core.safecrlf=false",
)


class TooLargeError(CommandError):
    pass


class Git:
    def __init__(self, folder: str, *options: str, env: Mapping[str, str] | None = None, strict: bool = False) -> None:
        """With `strict` a warning is a failure, as git only warns of a folder that it cannot read."""
        self.folder, self._options, self._strict = folder, options, strict
        self.env = {"GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C", **(env or {})}

    def with_index(self, path: str) -> "Git":
        """With an empty scratch index in place of its own."""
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
            said = errors.decode(errors="replace").strip().partition("\n")[0]
            raise CommandError(said or f"git exited {process.returncode}", "", 1)

    def raw(self, *words: str, stdin: bytes = b"", allowed: tuple[int, ...] = (0,)) -> bytes:
        return self.finish(self.start(*words), stdin, allowed)

    def bounded(self, *words: str, stdin: bytes = b"", limit: int = MAX_DIFF) -> bytes:
        """For a command that reads all of its input first, and whose output may not fit in memory."""
        with self.start(*words) as process:
            assert process.stdin and process.stdout and process.stderr
            process.stdin.write(stdin)
            process.stdin.close()
            if len(output := process.stdout.read(limit + 1)) > limit:
                process.kill()
                raise TooLargeError(f"they are over the limit of {MAX_DIFF >> 20} MiB", "", 1)
            self._check(process, process.stderr.read(), (0,))
        return output

    def lines(self, *words: str, stdin: Iterable[str] = (), allowed: tuple[int, ...] = (0,)) -> list[str]:
        given = os.fsencode("".join(f"{line}\n" for line in stdin))
        return os.fsdecode(self.raw(*words, stdin=given, allowed=allowed)).split("\n")[:-1]

    def fields(self, *words: str, stdin: Iterable[str] = (), allowed: tuple[int, ...] = (0,)) -> list[str]:
        """For a command with -z."""
        given = os.fsencode("".join(f"{field}\0" for field in stdin))
        return split_fields(self.raw(*words, stdin=given, allowed=allowed))

    def value(self, *words: str) -> str | None:
        """For a command that exits 1 if there is none."""
        return next(iter(self.lines(*words, allowed=(0, 1))), None)

    def succeeds(self, *words: str) -> bool:
        (process := self.start(*words)).communicate()
        return process.returncode == 0

    def entries_in(self, tree: str | None, paths: Iterable[str]) -> dict[str, Entry]:
        wanted, found = sorted(paths) if tree else [], {}
        for at in range(0, len(wanted), _PATHS_AT_ONCE):
            some = wanted[at : at + _PATHS_AT_ONCE]
            for line in self.fields("--literal-pathspecs", "ls-tree", "-z", tree or "", "--", *some):
                about, _, path = line.partition("\t")
                mode, kind, oid = about.split()
                if kind != "tree" and path in some:
                    found[path] = mode, oid
        return found

    def hash_files(self, paths: Iterable[str], known: Mapping[str, Entry]) -> dict[str, Entry]:
        """Stores the files as they are now. Call it on a scratch index; `known` tells git how they were stored."""
        self.set_entries(known)
        self.fields("update-index", "--add", "--replace", "-z", "--stdin", stdin=paths)
        listed = (line.partition("\t") for line in self.fields("ls-files", "--stage", "-z"))
        return {path: (about.split()[0], about.split()[1]) for about, _, path in listed}

    def set_entries(self, entries: Mapping[str, Entry]) -> None:
        if entries:
            lines = (f"{mode} {oid}\t{path}" for path, (mode, oid) in entries.items())
            self.fields("update-index", "--replace", "-z", "--index-info", stdin=lines)

    def edit_tree(self, tree: str | None, entries: Entries) -> str:
        """Returns the new tree. Unlike an index, fast-import reads only the folders that change."""
        script = ["commit refs/hopd/scratch", "committer hopd <> 0 +0000", "data 0"]
        script += [f'M 040000 {tree} ""'] if tree else []
        script += [f"D {_quoted(path)}" for path, entry in entries.items() if entry is None]
        script += [f"M {entry[0]} {entry[1]} {_quoted(path)}" for path, entry in entries.items() if entry]
        # A branch that is reset to nothing is never written.
        (listed,) = self.lines("fast-import", "--quiet", stdin=[*script, 'ls ""', "", "reset refs/hopd/scratch", ""])
        return listed.split()[2] if not listed.startswith("missing") else self.lines("mktree")[0]

    def changes(self, *words: str) -> dict[str, tuple[Entry | None, Entry | None]]:
        """What `diff-tree` or `diff-index` finds: each path's entry before and after."""
        fields = self.fields(
            words[0], "-r", "-z", "--raw", "--no-abbrev", "--no-renames", "--ignore-submodules=none", *words[1:]
        )
        found = {}
        for about, path in zip(fields[::2], fields[1::2], strict=True):
            old_mode, new_mode, old, new, _ = about[1:].split()
            found[path] = (old_mode, old) if int(old_mode) else None, (new_mode, new) if int(new_mode) else None
        return found


def split_fields(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def _quoted(path: str) -> str:
    return '"' + path.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
