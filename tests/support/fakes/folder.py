"""`box-guest folder` in a fake box, whose files are one flat folder.

A file called `stash` stands for work that no branch can hold, `unreadable` fails the save, and one whose name starts
with `outside` is outside the working folder. One that starts with `~` is an output, and no clean machine
gets one that starts with `ignored`. A file called `conflict` or `worktree` stands for those, `hook` for a pre-commit
hook that refuses, and `remoteless` for a repository with no origin.
With a file called `repository`, the work also gets a branch. The file `lock` is all that a set-up depends on, and one
called `server` stands for a process that it leaves running. An agent resolves any conflict but one in the file `hard`.
"""

import hashlib
import json
from unittest.mock import patch

from box_guest.protocol.failure import CommandError
from box_guest.protocol.step_records import Change, StepRecord, encode

HOME = "/home/dev"
ORIGIN = "https://github.com/me/app"
_LEFTOVERS = {
    "stash": {"text": "the run left work in a stash", "kind": "aside"},
    "worktree": {"text": "the run left work in the worktree /tmp/w", "kind": "worktree"},
    "conflict": {"text": "the run left a conflict in a unresolved", "kind": "unfinished"},
}


async def run(shell, _, words):
    try:
        return await getattr(_Folder(shell), words[0].replace("-", "_"))(**json.loads(words[1])) or 0
    except CommandError as error:
        with patch("sys.stderr") as stderr:
            stderr.write = shell.err
            return error.report_to_the_daemon()


def _diff_of(changed):
    return "".join(
        f"diff --git a/{path} b/{path}\n@@\n" + "".join(f"+{line}\n" for line in (content or "").splitlines())
        for path, content in sorted(changed.items())
    )


def commit_of(host, changed):
    tip = hashlib.sha1(_diff_of(changed).encode()).hexdigest()
    host.commits[tip] = changed
    return tip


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

    async def describe(self, cwd, clone=None, pushes=False):
        if cwd not in (None, HOME, *self.files):
            raise CommandError(f"{cwd}: No such file or directory", "", 1)
        cannot_push = "app has no remote called origin" if pushes and "remoteless" in self.files else ""
        self.reply({"cwd": cwd or HOME, "cannot_push": cannot_push, "push_url": ORIGIN})

    async def begin(self, cwd, clone=None, pushes=False):
        await self.describe(cwd, pushes=pushes)
        self.guest.write(".before", json.dumps(self.files))

    async def end(self, cwd, branch, subject, conversation):
        self.guest.host.subjects.append(subject)
        stragglers = any(not child.done() for shell in self.guest.shells for child in shell.children)
        await self.shell.do_sleep(0.5)
        if "unreadable" in self.files:
            raise CommandError("unreadable: Permission denied", "", 1)
        changed, before = self.changes_since(".before"), json.loads(self.guest.read(".before"))
        self.guest.write(".saved", json.dumps(self.files))
        diff = _diff_of(changed)
        tip = commit_of(self.guest.host, changed)
        branch = {"folder": "", "base": "0" * 40, "tip": tip, "refs": {}, "needs": [], "origin": ORIGIN}
        branches = [branch | {"had_a_hook": "hook" in before}] * ("repository" in self.files)
        outputs = {path: it for path, it in self.guest.files().items() if path.startswith("~")}
        parts = [diff, "", json.dumps(changed), self.guest.read(".conversation") or "", "".join(outputs.values())]
        parts += ["", ""] * len(branches)
        description = {
            "root": f"{HOME}/app",
            "files": [{"path": path, "change": "modified" if path in before else "added"} for path in changed],
            "branches": branches,
            "main": "" if branches else None,
            "leftovers": [leftover for name, leftover in _LEFTOVERS.items() if changed.get(name) is not None],
            "outputs": [
                {"path": path[1:], "size": len(it), "mode": 0o100644, "time": 0} for path, it in outputs.items()
            ],
            "stragglers": stragglers,
            "sizes": [len(part.encode()) for part in parts],
        }
        self.reply(description, *parts)

    async def inspect(self, cwd, inside, by_the_check, outside):
        changed = self.changes_since(".saved") if inside else {}
        self.guest.write(".built", json.dumps(list(changed) if by_the_check else []))
        elsewhere = (path for path in self.guest.files() if outside and path.startswith("outside"))
        self.reply({"inside": next(iter(changed), None), "outside": next(elsewhere, None)})

    async def reopen(self, cwd, adopt):
        for path in json.loads(self.guest.read(".built") or "[]"):
            self.guest.write(path, json.loads(self.guest.read(".saved")).get(path))
        self.reply({})

    async def read_all(self):
        data = b""
        while more := await self.shell.read():
            data += more
        return data

    async def read_save(self):
        """Its changed files, its conversation and its outputs."""
        line, _, parts = (await self.read_all()).partition(b"\n")
        description = json.loads(line)
        size, talk_size = description["sizes"][2:4]
        outputs, start = {}, size + talk_size
        for output in description["outputs"]:
            outputs[f"~{output['path']}"] = parts[start : (start := start + output["size"])].decode()
        return json.loads(parts[:size]), parts[size : size + talk_size].decode(), outputs

    def write(self, files):
        for path, content in files.items():
            self.guest.write(path, content)
        self.reply({})

    async def restore(self, cwd, label):
        changed, conversation, _ = await self.read_save()
        if self.guest.read(".label") != label:
            self.guest.write(".before", json.dumps(self.files))
            self.guest.write(".label", label)
        self.write(changed | {".conversation": conversation})

    async def check_out(self, cwd, branch, at_the_base, keeps_files):
        changed, _, _ = await self.read_save()
        self.write({path: it for path, it in changed.items() if not (at_the_base or path.startswith("ignored"))})

    async def outputs(self):
        self.write((await self.read_save())[2])

    async def unpack(self):
        self.guest.host.unpacked.append(await self.read_all())
        self.reply({})

    async def missing(self, sizes):
        self.reply({"paths": list(sizes)})

    async def steps(self, run):
        so_far = Change("all", "", False, b"", _diff_of(self.changes_since(".before")).encode())
        self.reply({}, encode([StepRecord("", changes=(so_far,))]).decode())

    async def identity(self, **_):
        self.reply({})

    return_to = pushed = identity

    async def set_up_state(self, clone):
        at_the_set_up = self.guest.read(".set-up")
        state = {"commit": self.guest.read(".commit"), "left_running": "server" if "server" in self.files else ""}
        self.reply(state | {"inputs_changed": at_the_set_up not in (None, self.files.get("lock", ""))})

    async def find_stored_secret(self, since):
        await self.scan()

    async def hook(self, **_):
        return 1

    async def scan(self, **_):
        forms = json.loads(await self.read_all())
        hits = ((name, path) for path, content in self.files.items() for form, name in forms.items() if form in content)
        self.reply(next(({"secret": name, "place": path} for name, path in hits), {}))

    def contains(self, tip, other):
        commits = self.guest.host.commits
        files = self.files | commits[tip]
        return other in commits and commits[other].items() <= files.items()

    async def survey(self, tip, branch, **_):
        tips = self.guest.host.origin.branches
        self.reply({"tips": tips, "is_ahead": self.contains(tip, tips.get(branch))})

    async def push(self, branch, tip, own_tips, **_):
        host = self.guest.host
        before = host.origin.branches.get(branch)
        if "rejected" in self.files or (before and before not in own_tips and not self.contains(tip, before)):
            return 1
        if before != tip:
            host.origin.push(branch, tip)
        return host.pushes.append((branch, tip, before))

    async def catch_up(self, branch, own_tips, **_):
        host = self.guest.host
        theirs = host.origin.branches.get(branch)
        if theirs is None or theirs in own_tips:
            return self.reply({})
        for path, content in host.commits.get(theirs, {}).items():
            self.guest.write(path, content)
        return self.reply({"commit": theirs, "is_merged": True})

    async def read_branch(self):
        return self.guest.host.commits[json.loads((await self.read_all()).partition(b"\n")[0])["tip"]]

    async def latest(self, branch, pushed, **_):
        tip = json.loads((await self.read_all()).partition(b"\n")[0])["tip"]
        theirs = self.guest.host.origin.branches.get(branch)
        self.reply({"commit": theirs if tip == pushed and theirs in self.guest.host.commits else tip})

    async def start_from(self, **_):
        self.write(await self.read_branch())

    async def set_up_state_at(self):
        self.reply({"inputs_changed": "lock" in await self.read_branch()})

    async def merge(self, onto, **_):
        host = self.guest.host
        onto = commit_of(host, {}) if onto in (None, "HEAD") else onto
        ours, theirs = host.commits[onto], await self.read_branch()
        conflicts = [path for path in theirs if ours.get(path, theirs[path]) != theirs[path]]
        self.reply(
            {"onto": onto, "conflicts": conflicts, "commit": None if conflicts else commit_of(host, ours | theirs)}
        )

    async def show_combination(self, commit, conflicting, **_):
        commits = self.guest.host.commits
        wanted = json.loads(self.guest.read(".before")) | commits[commit] | commits.get(conflicting, {})
        self.write(dict.fromkeys(self.files) | wanted)

    async def find_missing(self, commits, **_):
        self.reply({"inside": commits[0] if "hard" in self.guest.host.commits[commits[1]] else None})
