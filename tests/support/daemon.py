"""A real daemon, and people who reach it with the real ssh."""

import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio

from hopd.drivers.container.driver import container_name
from hopd.drivers.qemu.ram import RAM_PATH
from hopd.host import users
from hopd.host.ssh_config import ssh_config
from hopd.settings import Settings
from tests.support.forked import ForkedHopd, run_forked
from tests.support.waiting import PATIENCE, eventually

IMAGE_DIR = Path(os.environ.get("HOPD_IMAGE_DIR") or Settings().image_dir)
HOPD = (str(Path(sys.executable).with_name("hopd")),)


def patched(change):
    """A hopd command that first runs this Python."""
    return (sys.executable, "-c", f"{change}; from hopd.host.main import main; main()")


def after_mounts(script):
    """A hopd command that first runs this shell, in a mount namespace of its own."""
    return ("unshare", "--mount", "sh", "-ec", f'{script}\nexec "$@"', "sh", *HOPD)


@dataclass
class Result:
    status: int
    stdout: bytes
    stderr: bytes

    @property
    def out(self):
        return self.stdout.decode()

    @property
    def err(self):
        return self.stderr.decode()

    def ok(self):
        assert self.status == 0, f"exited {self.status}: {self.stderr[-2000:]!r} after {self.stdout[-2000:]!r}"
        return self.out

    def refused(self, status, *phrases):
        """One line, with a hint."""
        assert self.status == status, self
        assert self.err.count("\n") == 1 and " — " in self.err, self.err
        for phrase in phrases:
            assert phrase in self.err


def run(*argv, stdin=b"", **options):
    data = stdin.encode() if isinstance(stdin, str) else stdin
    done = subprocess.run(argv, input=data, capture_output=True, timeout=PATIENCE, **options)
    return Result(done.returncode, done.stdout, done.stderr)


@contextmanager
def running(*argv, **options):
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(argv, **streams | options) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(process):
    stdout, stderr = process.communicate(timeout=PATIENCE)
    return Result(process.returncode, stdout, stderr)


class User:
    """What tests do as a user, given a way to `ssh`."""

    eventually = staticmethod(eventually)

    def cli(self, *command, **extra):
        return self.ssh("cli", *command, **extra)

    def json(self, *command):
        return json.loads(self.cli(*command, "--json").ok())

    def set_secret(self, name, value, *options):
        return self.cli("secret set", *options, name, stdin=value).ok()

    def box(self, name):
        return next((box for box in self.json("ps") if box["name"] == name), None)

    def await_box(self, name, **wanted):
        def probe():
            box = self.box(name)
            return box if box and wanted.items() <= box.items() else None

        return self.eventually(probe, f"{name} with {wanted}")

    def await_ask(self, question):
        return self.eventually(lambda: [ask for ask in self.json("asks") if question in ask["question"]], question)[0]

    def events(self, box, *options):
        return [json.loads(event["data"]) for event in self.json("log", box, *options)["events"]]


class Person(User):
    def __init__(self, daemon, name):
        self.name = name
        self.key = daemon.folder / f"{name}.key"
        self.config = daemon.folder / f"{name}.config"
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.key).ok()
        block = daemon.ssh_config(self.key).replace("~/.ssh/known_hosts ", "")
        extra = ("BatchMode yes", "StrictHostKeyChecking yes", "IdentityAgent none", "LogLevel ERROR")
        self.config.write_text(block + "\n".join(extra) + "\n")

    def argv(self, login, *command, options=()):
        return ("ssh", "-F", str(self.config), *options, f"{login}@hopd", *map(str, command))

    def ssh(self, login, *command, options=(), **extra):
        return run(*self.argv(login, *command, options=options), **extra)

    def start(self, login, *command, options=(), **extra):
        return running(*self.argv(login, *command, options=options), **extra)


class Daemon:
    may_fork = False
    """Whether a plain `hopd` is started as forked.py describes. The bench and the soak measure a fresh process."""

    def __init__(self, folder, model_url, *flags, command=HOPD, image_dir=IMAGE_DIR, templates=None, **spawn):
        self.folder = folder
        self.state = folder / "state"
        self.log_file = folder / "daemon.log"
        self.flags = flags
        self.process = None
        self.command = command
        self.templates = templates
        self._spawn = spawn
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "HOPD_STATE_DIR": str(self.state),
            "HOPD_IMAGE_DIR": str(image_dir),
            "HOPD_SSH_LISTEN": "127.0.0.1:0",
            "HOPD_HTTP_LISTEN": "127.0.0.1:0",
            "HOPD_MODEL_URL": model_url,
            "HOPD_OPENAI_URL": model_url,
            "HOPD_EGRESS": "none",
            "HOPD_WARM": "0",
            "HOPD_CONFIG": os.devnull,
            # The daemon must never pay with this.
            "ANTHROPIC_API_KEY": "the-operators-own-key",
        }
        self.log_file.touch()

    @property
    def log(self):
        return self.log_file.read_text()

    @property
    def _forks(self):
        return self.may_fork and self.command is HOPD and not self._spawn

    def hopd(self, *words, **extra):
        if self._forks and not extra:
            return Result(*run_forked([*HOPD, *words], self.env))
        return run(*self.command, *words, env=self.env, cwd="/", **self._spawn, **extra)

    def start(self, subcommand="serve"):
        if self.templates and self._can_use_templates():
            self.templates.give_to(self.state)
        with self._until_ready():
            self.process = self._launch([*self.command, subcommand, *self.flags])
        return self

    def _launch(self, argv):
        if self._forks:
            return ForkedHopd(argv, self.env, self.log_file, self.log_file)
        with open(self.log_file, "ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return subprocess.Popen(argv, env=self.env, cwd="/", **streams, **self._spawn)

    def _can_use_templates(self):
        """A daemon that runs other code or other images boots its own."""
        is_usual = self.command[-1:] == HOPD and self.env["HOPD_IMAGE_DIR"] == str(IMAGE_DIR)
        return is_usual and "container" not in self.flags and not (self.state / "hopd.db").exists()

    def restart_in_place(self):
        with self._until_ready():
            self.process.send_signal(signal.SIGUSR2)

    @contextmanager
    def _until_ready(self):
        seen = len(self.log)
        yield

        def ready():
            assert self.process.poll() is None, self.log[seen:]
            return re.search(r"ready.*\bhttp\W+([\d.:]+).*\bssh\W+([\d.:]+)", self.log[seen:])

        self.env["HOPD_HTTP_LISTEN"], self.env["HOPD_SSH_LISTEN"] = eventually(ready, "the daemon start").groups()
        self.http_port = int(self.env["HOPD_HTTP_LISTEN"].rpartition(":")[2])
        self.url = f"http://localhost:{self.http_port}"
        self.port = int(self.env["HOPD_SSH_LISTEN"].rpartition(":")[2])

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(PATIENCE)

    def ssh_config(self, identity):
        """What `hopd ssh-config` prints, without the time that it takes to start."""
        settings = Settings(state_dir=self.state, ssh_listen=self.env["HOPD_SSH_LISTEN"])
        with redirect_stdout(io.StringIO()) as printed:
            ssh_config(identity=identity, settings=settings)
        return printed.getvalue()

    def operator(self):
        """Whoever has run `hopd quickstart`."""
        person = self.stranger("operator")
        shutil.copy(self.folder / ".ssh/id_ed25519", person.key)
        Path(f"{person.key}.pub").unlink()
        return person

    def stranger(self, name):
        return Person(self, name)

    def same_person(self, person):
        """A user of the daemon whose backup this one was restored from."""
        moved = self.stranger("moved")
        shutil.copy(person.key, moved.key)
        shutil.copy(f"{person.key}.pub", f"{moved.key}.pub")
        return moved

    def person(self, name, *options):
        person = self.stranger(name)
        settings, admin = Settings(state_dir=self.state), options == ("--admin",)
        # What `hopd user add` runs, without the second that it takes to start.
        with ThreadPoolExecutor() as pool:
            pool.submit(
                anyio.run, partial(users.add, name, key=f"{person.key}.pub", admin=admin, settings=settings)
            ).result()
        return person

    def machine_processes(self, box_id=""):
        """The processes that were started with a path in this daemon's state folder, and all below them."""
        parents, found = {}, []
        for entry in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                parents[int(entry.name)] = int((entry / "stat").read_text().rpartition(")")[2].split()[1])
                arguments = (entry / "cmdline").read_bytes().decode(errors="replace")
                if f"{self.state}/" in arguments and box_id in arguments:
                    found.append(int(entry.name))
        for record in self.state.glob(f"boxes/{box_id or '*'}/pid"):
            with suppress(OSError, ValueError):
                pid = int(record.read_text())
                if container_name(record.parent) in Path(f"/proc/{pid}/cgroup").read_text():
                    found.append(pid)
        for pid in found:
            found += [child for child, parent in parents.items() if parent == pid and child not in found]
        return found

    def qemu_of(self, box_id):
        return json.loads((self.state / "boxes" / box_id / "sandbox.json").read_bytes())["child-pid"]

    def ram_of(self, box_id):
        return Path(f"/proc/{self.qemu_of(box_id)}/root{RAM_PATH}")

    def await_log(self, phrase, times=1):
        eventually(lambda: self.log.count(phrase) >= times, f"{phrase!r} in the log")

    def disk_used(self):
        return int(run("du", "-sk", self.state).out.split()[0]) << 10

    def stored_bytes(self):
        """All that the daemon has written, but for the boxes' own disks and memory."""
        files = [path for path in self.state.rglob("*") if path.is_file()]
        kept = [
            path
            for path in files
            if path.relative_to(self.state).parts[0] not in ("boxes", "drivers", "drives", "snapshots", "templates")
        ]
        return b"".join(path.read_bytes() for path in [*kept, self.log_file])


@contextmanager
def daemon_at_work(model_url, *flags, under=None, **options):
    """Yields a daemon that has not been started. Afterwards, checks that it failed nowhere and left nothing."""
    folder = Path(tempfile.mkdtemp(prefix="hopd-test-", dir=under))
    daemon = Daemon(folder, model_url, *flags, **options)
    try:
        yield daemon
        if daemon.process and daemon.process.poll() is None:
            assert daemon.stop() == 0
        assert "Traceback" not in daemon.log, daemon.log.partition("Traceback")[2][:20_000]
        eventually(lambda: not daemon.machine_processes(), "every machine end", patience=20)
    finally:
        print(daemon.log[-6000:])
        if daemon.process:
            daemon.stop(signal.SIGKILL)
        for pid in daemon.machine_processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        run("rm", "-rf", "--one-file-system", folder)
