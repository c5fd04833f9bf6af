"""Runs a box's saving code, with the real git, on a folder of this machine, and judges the save from outside."""

import json
import os
import shutil
import sys
from itertools import accumulate, pairwise
from pathlib import Path

import box_guest
from tests.support.daemon import run

_GUEST = f"import sys; sys.path.insert(0, {str(Path(box_guest.__file__).parent.parent)!r}); import box_guest.commands"
_SETTINGS = """[user]
name = Dev
email = dev@box.test
[init]
defaultBranch = main
[protocol "file"]
allow = always
"""
_CACHES = (".git", "__pycache__", "node_modules", ".venv")
# Root may enter any folder, and a box's user may not.
_AS_A_USER = ("setpriv", "--bounding-set=-dac_override,-dac_read_search") if os.getuid() == 0 else ()


class Home:
    """Its folder `app` is the project. `original` is a copy of that from before the run."""

    def __init__(self, folder):
        self.folder, self.home, self.app, self.original = (folder / it for it in ("", "dev", "dev/app", "original"))
        self.app.mkdir(parents=True)
        (folder / "gitconfig").write_text(_SETTINGS)
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.home),
            "GIT_CONFIG_GLOBAL": str(folder / "gitconfig"),
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_EDITOR": "true",
            "HOPBOX_CHANGES": str(folder / "changes"),
            "ELSEWHERE": str(folder / "elsewhere"),
        }

    def shell(self, script, cwd=None, **options):
        return run("bash", "-ec", script, cwd=cwd or self.app, env=self.env, **options)

    def guest(self, *words, stdin=b""):
        command = (sys.executable, "-ISXutf8", "-c", f"{_GUEST}; sys.exit(box_guest.commands.main())")
        return run(*_AS_A_USER, *command, *words, env=self.env, stdin=stdin)

    def ask(self, action, stdin=b"", **request):
        return self.guest("folder", action, json.dumps(request), stdin=stdin)

    def begin(self, cwd="app"):
        shutil.copytree(self.app, self.original, symlinks=True)
        self.cwd = json.loads(self.ask("begin", cwd=cwd).ok())["cwd"]

    def save(self, subject=""):
        return Saved(self, self.ask("end", cwd=self.cwd, branch="hopd/job", conversation=[], subject=subject))


def files_in(folder):
    """Each file's content and whether it is executable, or a link's target."""
    found = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = set(folders) - set(_CACHES)
        for path in (Path(parent, name) for name in (*folders, *files) if name != ".git"):
            if path.is_symlink():
                found[str(path.relative_to(folder))] = os.readlink(path)
            elif path.is_file():
                found[str(path.relative_to(folder))] = path.read_bytes(), path.stat().st_mode & 0o100
    return found


class Saved:
    def __init__(self, home, done):
        self._home, self.kept_because = home, done.err
        if done.status:
            self.kept_because = json.loads(done.err)["failure"]["message"]
            return
        self._line, _, rest = done.stdout.partition(b"\n")
        self.description = json.loads(self._line)
        self.parts = [rest[start:end] for start, end in pairwise(accumulate(self.description["sizes"], initial=0))]
        self.kept_because, self.patch = "; ".join(it["text"] for it in self.description["leftovers"]), self.parts[0]
        self.files = {it["path"]: it["change"] for it in self.description["files"]}
        self.branches = {it["folder"]: it for it in self.description["branches"]}

    def _copy_of_the_original(self, name):
        shutil.rmtree(copy := self._home.folder / name, ignore_errors=True)
        return shutil.copytree(self._home.original, copy, symlinks=True)

    def patched(self):
        """The files that the owner has after `diff --all | git apply`."""
        copy = self._copy_of_the_original("patched")
        if patch := self.parts[0] + self.parts[1]:
            self._home.shell("git apply --whitespace=nowarn", copy, stdin=patch).ok()
        return files_in(copy)

    def fetched(self):
        """The owner's repository, with the branch fetched and checked out."""
        copy, branch = self._copy_of_the_original("fetched"), self.branches[""]
        pack = self.parts[5 + 2 * list(self.branches).index("")]
        self._home.shell("git init -q; git index-pack --stdin --fix-thin", copy, stdin=pack).ok()
        refs = "".join(f"git update-ref refs/saved/{n} {oid}; " for n, oid in enumerate(branch["refs"].values()))
        self._home.shell(f"{refs}git checkout -qf --detach {branch['tip']}; git fsck --connectivity-only", copy).ok()
        return copy

    def rebuilt(self):
        """Does what `continue` does, in place of the project. Returns its files."""
        home = self._home
        shutil.rmtree(home.app)
        shutil.rmtree(home.env["HOPBOX_CHANGES"])
        shutil.copytree(home.original, home.app, symlinks=True)
        home.ask("restore", self._line + b"\n" + b"".join(self.parts[2:]), cwd=home.cwd, label="again").ok()
        return files_in(home.app)
