"""The daemon in memory, and people who use it. They are driven as those of `tests.support.daemon` are."""

import asyncio
import copy
import json
import sqlite3
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cache
from types import SimpleNamespace
from uuid import uuid4

import anyio
import asyncssh
import httpx2
import structlog

from box_guest.protocol.streams import LinkLostError
from box_guest.protocol.wire import Kind
from hopd.catalog.builds import Catalog
from hopd.catalog.recipes import load_recipes
from hopd.core.errors import HopdError
from hopd.doors.cli.dispatch import run_control_command
from hopd.doors.guest.door import GuestDoor
from hopd.doors.rendering import error_text, news_text
from hopd.drivers import Readiness
from hopd.egress.gateway import Gateway
from hopd.fleet.accounts.principal import OPERATOR
from hopd.fleet.accounts.ssh_keys import read_public_keys
from hopd.fleet.base.names import parse_login
from hopd.fleet.wiring import FleetConfig, open_fleet
from hopd.settings import Address, Settings
from hopd.store.layout import Layout
from tests.support.daemon import Result, User
from tests.support.fakes.driver import FakeDriver, FakeHost
from tests.support.fakes.guest_commands import call
from tests.support.fakes.shell import Shell
from tests.support.fakes.virtual_time import VirtualLoop, run_everything_inline
from tests.support.forges.memory import MemoryForges

HOST_MEMORY = 64 << 30
PATIENCE = 300
CUT_OFF = 255
"""The status of a client whose daemon has gone, as with ssh."""
_recipes = cache(load_recipes)


class Client:
    """A command under way, and the terminal that it runs on."""

    width = height = None

    def __init__(self, daemon, stdin):
        self._daemon, self._stdin = daemon, stdin.encode() if isinstance(stdin, str) else stdin
        self.stdout, self.stderr, self.status, self.ended = b"", b"", CUT_OFF, asyncio.Event()
        self.scope = None

    async def print(self, text):
        await self.write(text.encode())

    async def write(self, data):
        if not self._daemon.is_dead:
            self.stdout += data

    def complain(self, text):
        self.stderr += text.encode()

    async def read_input(self, what, limit):
        return self._stdin

    async def read(self):
        data, self._stdin = self._stdin, b""
        return data

    async def interrupted(self):
        await anyio.sleep_forever()

    def result(self):
        """Waits for its end."""
        self._daemon.run(self.ended.wait())
        return Result(self.status, self.stdout, self.stderr)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.hang_up()

    def hang_up(self):
        self._daemon.eventually(lambda: self.scope or self.ended.is_set(), "the client connect")
        if not self.ended.is_set():
            self._daemon.loop.call_soon(self.scope.cancel)
        self.result()


class FakePerson(User):
    def __init__(self, daemon, name, key):
        self.name, self._daemon, self._fingerprint, self.public_key = name, daemon, key.fingerprint, key.text
        self.eventually = daemon.eventually

    @property
    def principal(self):
        return self._daemon.run(self._log_in())

    async def _log_in(self):
        return await self._daemon.fleet.auth.with_key(self._fingerprint)

    def acting_as(self, log_in):
        (other := copy.copy(self))._log_in = log_in
        return other

    def as_parent(self, name):
        """The box's own way to the control commands."""
        box_id = self.box(name)["id"]
        return self.acting_as(lambda: self._daemon.fleet.auth.as_parent(box_id))

    def as_token(self, options):
        """The control commands with a token's scope, which is what MCP has."""
        value = self.json(f"token new t{uuid4().hex}", options)["token"]
        return self.acting_as(lambda: self._daemon.fleet.auth.with_token(value))

    def start(self, login, *command, stdin=b"", width=None):
        daemon, client, line = self._daemon, Client(self._daemon, stdin), " ".join(map(str, command))
        client.width = width

        async def serve():
            try:
                with anyio.CancelScope() as client.scope:
                    if who := await self._log_in():
                        status = await (run_control_command if login == "cli" else _in_box(login))(
                            daemon.fleet, who, line, client
                        )
                        client.status = CUT_OFF if daemon.is_dead else status
            finally:
                client.ended.set()

        async def connect():
            if daemon.is_dead:
                return client.ended.set()
            daemon.clients.append(client)
            return daemon.fleet.background.start(serve)

        daemon.run(connect())
        return client

    def ssh(self, login, *command, stdin=b""):
        return self.start(login, *command, stdin=stdin).result()

    def box(self, name):
        """As `ps --json` has it, without the cost of parsing a command."""
        views = self._daemon.run(self._daemon.fleet.reports.overview(self.principal, {}))
        return next((view.model_dump(mode="json") for view in views if view.name == name), None)

    def run_in(self, name, /, **request):
        """Makes a call from the box, as any of its processes could."""
        return self._daemon.run(call(Shell(self.guest(name), {}, print, print), **request))

    def post(self, name, request, path="/v1/messages"):
        """Sends a request from the box to the gateway. Returns 0 if it was answered."""
        return self._daemon.run(Shell(self.guest(name), {}, print, print).post(path, json.dumps(request)))

    def guest(self, name):
        return self._daemon.host.running[self._daemon.layout.box(self.box(name)["id"])].guest


def _in_box(login):
    """What the SSH door does for a command."""

    async def run(fleet, who, command, client):
        def progress(news):
            client.complain(news_text(news))

        try:
            box = await fleet.boxes.find_or_create(who, parse_login(login), progress)
            async with fleet.boxes.connect(who, box, progress) as connection:
                with suppress(LinkLostError):
                    with await connection.link.open(
                        {"op": "command", "command": command, "env": connection.env}
                    ) as stream:
                        while (piece := await stream.read_any())[1]:
                            if piece[0] is Kind.ERRORS:
                                client.complain(piece[1].decode())
                            else:
                                await client.write(piece[1])
                        return (await stream.result()).get("exit", CUT_OFF)
                raise await connection.explain_loss()
        except HopdError as error:
            client.complain(error_text(error))
            return 125

    return run


class FakeWebhooks:
    def __init__(self):
        self.posts, self.failure = [], None

    async def check(self, target):
        pass

    async def post(self, target, headers, body):
        if self.failure:
            raise self.failure
        self.posts.append(body.decode())


class FakeDaemon:
    def __init__(self, folder, monkeypatch, keeps_memory=True, memory_gb=None, **settings):
        """`memory_gb` is how much its boxes may have in all."""
        self.loop, self.host, self.webhooks = VirtualLoop(), FakeHost(self._effect), FakeWebhooks()
        self.forges = MemoryForges(self.loop.time_of_day, self._effect)
        self.host.origin = self.forges.world.repository("me/app")
        self.layout, self.state = Layout(folder / "state"), folder / "state"
        settings = {"warm": 0, "egress": "none", "driver": "fake", "idle_suspend": "0"} | settings
        overcommit = (memory_gb << 30) / HOST_MEMORY if memory_gb else 4
        self._settings = Settings(state_dir=self.state, image_dir=folder / "images", overcommit=overcommit, **settings)
        self._driver, self._task = FakeDriver(None, self.host, keeps_memory), None
        self.is_dead, self.clients, self.model_requests, self.failures = True, [], [], []
        self.effects, self.kill_at, self.on_effect = 0, None, lambda _: None
        """`kill_at` counts `effects`: the moments before and after each query, file job or call of the driver."""
        self.hangs_in = None
        """The name of a call of the driver that never returns."""
        self.model_reply = lambda _: None
        self.free_disk, self.spare_memory, self.database_is_full = 100 << 30, 8 << 30, False
        self.loop.set_exception_handler(lambda _, context: self.failures.append(context))
        run_everything_inline(monkeypatch, self._effect)
        monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=self.free_disk))
        monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=HOST_MEMORY))
        for module in ("machines.capacity", "guards.memory_guard"):
            monkeypatch.setattr(f"hopd.fleet.{module}.spare_memory", lambda: self.spare_memory)
        self.layout.create()
        for recipe in _recipes().values():
            (build := folder / "images" / recipe.name / recipe.digest).mkdir(parents=True)
            (build / "root.ext4").touch()
            (build.parent / "current").symlink_to(build.name)
        for pack in Catalog(folder / "images", {}).packs().values():
            pack.parent.mkdir(exist_ok=True)
            pack.touch()

    def log(self, _logger, _level, event):
        """As a processor of structlog. Anything with a traceback is a bug."""
        if error := event.get("exc_info"):
            self.failures.append(structlog.processors.format_exc_info(None, "", dict(event)).get("exception", error))
        raise structlog.DropEvent

    @asynccontextmanager
    async def _effect(self, name):
        await self._may_die()
        if self.database_is_full and name.startswith(("INSERT", "UPDATE", "REPLACE", "DELETE")):
            error = sqlite3.OperationalError("database or disk is full")
            error.sqlite_errorcode = sqlite3.SQLITE_FULL
            raise error
        self.on_effect(name)
        if name == self.hangs_in:
            await anyio.sleep_forever()
        yield
        await self._may_die()

    async def _may_die(self):
        self.effects += 1
        if self.effects == self.kill_at:
            self._die()
        await asyncio.sleep(0)
        if self.is_dead:  # Whatever the dead daemon's tasks try while they unwind has no effect.
            raise asyncio.CancelledError

    def _die(self):
        self.is_dead = True
        self.host.cut_links()
        self._scope.cancel()

    def _model(self, request):
        self.model_requests.append(request)
        usage = {"input_tokens": 100, "output_tokens": 20}
        return self.model_reply(request) or httpx2.Response(200, json={"usage": usage})

    async def _serve(self, ready):
        upstream = httpx2.MockTransport(self._model)
        config = FleetConfig(
            settings=self._settings,
            catalog=Catalog(self._settings.image_dir, _recipes()),
            driver=self._driver,
            readiness=Readiness(isolation="none"),
            drivers=[],
            authorities="",
            public_url="http://hopd.test",
            ssh=Address("localhost", 22),
            webhook_sender=self.webhooks,
            connect_to_forge=self.forges,
            to_endpoints=upstream,
            clock=self.loop.time_of_day,
        )
        try:
            with anyio.CancelScope() as self._scope:
                async with upstream:
                    async with open_fleet(config) as runtime:
                        self.forge_clients = runtime._parts.forges.clients
                        self.fleet, makers = runtime.fleet, dict.fromkeys(("anthropic", "openai"), upstream)
                        gateway = Gateway(makers, upstream, self._settings.model_dump(), {}, self.state)
                        await runtime.start(GuestDoor(self.fleet, gateway, None).serve)
                        ready.set()
                        await self._stopping.wait()
                        await runtime.shut_down()
        except asyncio.CancelledError:
            assert self.is_dead
        finally:
            self._die()
            for event in (ready, *(client.ended for client in self.clients)):
                event.set()
            self.clients.clear()

    def run(self, work):
        """Runs the loop until the coroutine has finished."""
        return self.loop.run_until_complete(asyncio.wait_for(work, PATIENCE + 1))

    def start(self):
        self._join()
        self.is_dead, self._stopping, ready = False, asyncio.Event(), asyncio.Event()
        self._task = self.loop.create_task(self._serve(ready))
        self.run(ready.wait())
        if self._task.done():
            self._join()
        return self

    def _join(self):
        if task := self._task:
            self._task = None
            self.run(task)

    def stop(self):
        """As SIGTERM."""
        self._stopping.set()
        self._join()

    def kill(self):
        """As SIGKILL."""
        self.loop.call_soon(self._die)
        self._join()

    def sleep(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    def eventually(self, probe, what):
        deadline, pause = self.loop.time() + PATIENCE, 0.05
        while not (answer := probe()):
            assert self.loop.time() < deadline, f"never saw {what}"
            self.sleep(pause)
            pause = min(1.5 * pause, 5)
        return answer

    def person(self, name, *options):
        keys = read_public_keys(asyncssh.generate_private_key("ssh-ed25519").export_public_key())
        self.run(self.fleet.users.add(OPERATOR, name, keys, admin=options == ("--admin",)))
        return FakePerson(self, name, keys[0])

    def stored_bytes(self):
        """All that the daemon has written, but for the boxes' own disks."""
        return b"".join(
            path.read_bytes() for it in ("hopd.db*", "runs/**/*") for path in self.state.glob(it) if path.is_file()
        )

    def close(self):
        self.kill_at = None
        if self._task:
            self.kill()
        self.run(self.host.close())
        self.run(self.loop.shutdown_asyncgens())
        self.sleep(0)
        assert not asyncio.all_tasks(self.loop)
        self.loop.close()


@contextmanager
def fake_daemon(folder, monkeypatch, **options):
    """Afterwards, checks that no task failed."""
    daemon, logging = FakeDaemon(folder, monkeypatch, **options), structlog.get_config()
    structlog.configure(processors=[daemon.log], cache_logger_on_first_use=False)
    try:
        yield daemon
    finally:
        daemon.close()
        structlog.configure(**logging)
        print(*daemon.failures[:3], sep="\n")
    assert not daemon.failures
