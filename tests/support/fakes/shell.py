"""Just enough of a shell for the quick tests: simple commands joined by `;`, `&&`, `&` or newlines, with `>` and `>>`.

Files have flat names. `spin` uses a core until it is killed, `hog` is killed for want of memory, and `model [NAME]`
makes one request to the gateway.
"""

import asyncio
import json
import re
import shlex

from tests.support.fakes import guest_commands

_OPERATORS = ";&>\n"
_TICK = 0.25


class _Exit(Exception):
    pass


def _commands(script):
    """Each with the operator that ends it."""
    lexer = shlex.shlex(script.replace("\n", " \n "), posix=True, punctuation_chars=_OPERATORS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    words = []
    for token in [*lexer, ";"]:
        if token in (";", "&&", "&", "\n"):
            yield words, token
            words = []
        else:
            words.append(token.replace(" \n ", "\n"))


class Shell:
    def __init__(self, guest, env, out, err, read=None):
        self.guest, self.env, self.out, self.err, self.read = guest, env, out, err, read
        self.children = []
        guest.shells.append(self)

    async def run(self, script):
        status, skip = 0, False
        try:
            for words, operator in _commands(script):
                if operator == "&":
                    self.children.append(self.guest.spawn(self._redirected(words)))
                elif words and not skip:
                    status = await self._redirected(words)
                skip = operator == "&&" and status != 0
        except _Exit as exit:
            return exit.args[0]
        return status

    async def _redirected(self, words):
        words = [re.sub(r"\$(\w+)", lambda name: self.env.get(name[1], ""), word) for word in words]
        if words[-2:-1] not in ([">"], [">>"]):
            return await self.execute(words)
        printed = []
        status = await Shell(self.guest, self.env, printed.append, self.err).execute(words[:-2])
        before = self.guest.read(words[-1]) or "" if words[-2] == ">>" else ""
        self.guest.write(words[-1], before + "".join(printed))
        return status

    async def execute(self, argv):
        await self.guest.awake.wait()
        status = await getattr(self, f"do_{argv[0].rpartition('/')[2].replace('-', '_')}", self.unknown)(*argv[1:]) or 0
        await self.guest.awake.wait()
        return status

    async def unknown(self, *_):
        self.err("command not found\n")
        return 127

    async def do_true(self, *_):
        pass

    do_sync = do_true

    async def do_later(self, seconds, *command):
        await self.do_sleep(seconds)
        return await self.execute(command)

    async def do_false(self):
        return 1

    async def do_exit(self, status):
        raise _Exit(int(status))

    async def do_echo(self, *words):
        self.out(" ".join(words) + "\n")

    async def do_hostname(self):
        self.out(f"{self.guest.hostname}\n")

    async def do_cat(self, *paths):
        contents = [self.guest.read(path) for path in paths]
        self.out("".join(filter(None, contents)))
        return int(None in contents)

    async def do_ls(self, folder):
        self.out("".join(f"{path[len(folder) + 1 :]}\n" for path in self.guest.memory if path.startswith(folder)))

    async def do_touch(self, path):
        self.guest.write(path, self.guest.read(path) or "")

    async def do_rm(self, path):
        self.guest.write(path, None)

    async def do_test(self, _, path):
        return int(self.guest.read(path) is None)

    async def do_apart(self, *paths):
        """Fails if all of the files are there."""
        return int(all(self.guest.read(path) is not None for path in paths))

    async def do_sudo(self, command):
        assert command == "poweroff"
        self.guest.end_machine("the box was powered off")
        await asyncio.Event().wait()

    async def do_sleep(self, seconds, load=0):
        """Time stands still while the box is suspended."""
        left = float(seconds)
        while left > 0:
            await asyncio.sleep(step := min(left, _TICK))
            await self.guest.awake.wait()
            left, self.guest.cpu = left - step, self.guest.cpu + step * load

    async def do_spin(self):
        await self.do_sleep("inf", load=1)

    async def do_clone(self, _url, folder, ref, _variable, base):
        return await self.do_fetch(folder, ref, base)

    async def do_fetch(self, _folder, ref, _base):
        """A ref is the index of a commit of the host's remote, or one of the forge's branches."""
        host = self.guest.host
        commits = list(host.remote)
        await self.do_sleep(1)
        if tip := host.origin.branches.get(ref.removeprefix("refs/heads/")):
            commits, ref = [commits[-1] | host.commits.get(tip, {})], ""
        index = int(ref) if ref else len(commits) - 1
        if not 0 <= index < len(commits):
            self.err("no such commit\n")
            return 1
        for path, content in (commits[index] | {".commit": f"{index:040x}"}).items():
            self.guest.write(path, content)
        return 0

    async def do_hog(self):
        self.guest.oom_kills += 1
        return 137

    async def do_sh(self, _flag, _script, _name, path):
        """The daemon's way to write a run's result to a file."""
        content = b""
        while data := await self.read():
            content += data
        self.guest.write(path, content.decode())

    async def do_model(self, name="claude-sonnet-5-6"):
        run = self.env.get("ANTHROPIC_BASE_URL", "").partition(":7411")[2]
        return await self.post(f"{run}/v1/messages", json.dumps({"model": name}))

    async def post(self, path, body):
        request = f"POST {path} HTTP/1.1\r\nHost: box\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        while True:  # An agent tries again when its connection breaks.
            try:
                with await (await self.guest.uplink.wait()).open({"op": "gateway"}) as stream:
                    await stream.write(request.encode())
                    reply = b""
                    while not reply.endswith((b"}", b"0\r\n\r\n")):
                        reply += await stream.read()
                return int(b" 200 " not in reply.partition(b"\n")[0])
            except ConnectionError:
                continue

    async def do_box_guest(self, name, *words):
        return await guest_commands.run(self, name, list(words))
