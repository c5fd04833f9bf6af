"""`box-guest folder` in a fake box, whose files are one flat folder.

A file called `stash` stands for work that no branch can hold, `unreadable` fails the save, and one whose name starts
with `outside` is outside the working folder. One that starts with `~` is an output.
With a file called `repository`, the work also gets a branch.
"""

import hashlib
import json
from unittest.mock import patch

from box_guest.commands.failure import CommandError

HOME = "/home/dev"


async def run(shell, _, words):
    try:
        return await getattr(_Folder(shell), words[0])(**json.loads(words[1])) or 0
    except CommandError as error:
        with patch("sys.stderr") as stderr:
            stderr.write = shell.err
            return error.report_to_the_daemon()


class _Folder:
    def __init__(self, shell):
        self.shell, self.guest = shell, shell.guest

    @property
    def files(self):
        return {path: it for path, it in self.guest.files().items() if not path.startswith((".", "outside", "~"))}

    def changes_since(self, note):
        before, now = json.loads(self.guest.read(note)), self.files
        return {path: now.get(path) for path in sorted({*before, *now}) if before.get(path) != now.get(path)}

    def reply(self, description, *parts):
        self.shell.out(json.dumps(description) + "\n" + "".join(parts))

    async def describe(self, cwd, clone=None):
        if cwd not in (None, HOME, *self.files):
            raise CommandError(f"{cwd}: No such file or directory", "", 1)
        self.reply({"cwd": cwd or HOME})

    async def begin(self, cwd, clone=None):
        await self.describe(cwd)
        self.guest.write(".before", json.dumps(self.files))

    async def end(self, cwd, branch, conversation):
        stragglers = any(not child.done() for shell in self.guest.shells for child in shell.children)
        await self.shell.do_sleep(0.5)
        if "unreadable" in self.files:
            raise CommandError("unreadable: Permission denied", "", 1)
        changed, before = self.changes_since(".before"), json.loads(self.guest.read(".before"))
        self.guest.write(".saved", json.dumps(self.files))
        diff = "".join(
            f"diff --git a/{path} b/{path}\n" + "".join(f"+{line}\n" for line in (content or "").splitlines())
            for path, content in changed.items()
        )
        tip = hashlib.sha1(diff.encode()).hexdigest()
        branches = [{"folder": "", "base": "0" * 40, "tip": tip, "refs": {}, "needs": [], "origin": "forge"}] * (
            "repository" in self.files
        )
        outputs = {path: it for path, it in self.guest.files().items() if path.startswith("~")}
        parts = [diff, "", json.dumps(changed), self.guest.read(".conversation") or "", "".join(outputs.values())]
        parts += ["", ""] * len(branches)
        elsewhere = {"text": "it has work on another branch, in a stash or in another worktree", "kind": "other"}
        description = {
            "root": f"{HOME}/app",
            "files": [{"path": path, "change": "modified" if path in before else "added"} for path in changed],
            "branches": branches,
            "main": "" if branches else None,
            "leftovers": [elsewhere] * ("stash" in changed),
            "outputs": [
                {"path": path[1:], "size": len(it), "mode": 0o100644, "time": 0} for path, it in outputs.items()
            ],
            "stragglers": stragglers,
            "sizes": [len(part.encode()) for part in parts],
        }
        self.reply(description, *parts)

    async def review(self, cwd, inside, by_the_check, outside):
        changed = self.changes_since(".saved") if inside else {}
        self.guest.write(".built", json.dumps(list(changed) if by_the_check else []))
        elsewhere = (path for path in self.guest.files() if outside and path.startswith("outside"))
        self.reply({"inside": next(iter(changed), None), "outside": next(elsewhere, None)})

    async def reopen(self, cwd, adopt):
        for path in json.loads(self.guest.read(".built") or "[]"):
            self.guest.write(path, json.loads(self.guest.read(".saved")).get(path))
        self.reply({})

    async def restore(self, cwd, label):
        data = b""
        while more := await self.shell.read():
            data += more
        line, _, parts = data.partition(b"\n")
        size, talk_size = json.loads(line)["sizes"][2:4]
        if self.guest.read(".label") != label:
            self.guest.write(".before", json.dumps(self.files))
            self.guest.write(".label", label)
        for path, content in {
            **json.loads(parts[:size]),
            ".conversation": parts[size : size + talk_size].decode(),
        }.items():
            self.guest.write(path, content)
        self.reply({})

    async def push(self, cwd, branch, tip, pushed, check_out):
        if "rejected" in self.files:
            return 1
        return self.guest.host.pushes.append((branch, tip, pushed))
