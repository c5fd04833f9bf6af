"""Does to an image what a tool does to a new dev container: adds the project, and runs the commands as the user."""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from box_guest.images import users
from box_guest.images.buildah import DEFAULT_PATH, SEARCH_PATH, Buildah, Settings, WorkingCopy, without_trust
from box_guest.images.devcontainer import Devcontainer
from box_guest.images.devcontainer_keys import CREATE_COMMANDS, PROBE_FLAGS, START_COMMANDS, mount_options
from box_guest.images.sidecars import RUNNER, add_sidecars, command_of, sidecars_running
from box_guest.protocol import SERVICES, SIDECARS_READY, TRUST_ENV
from box_guest.protocol.failure import CommandError

_SHELL_OWN_VARIABLES = ("_", "HOSTNAME", "LOGNAME", "MAIL", "OLDPWD", "PS1", "PWD", "SHELL", "SHLVL", "TERM", "USER")
_PROBE_MARK = "hopd-environment:"
_PROBE_SECONDS = 60
_AWAIT_SIDECARS = f"until [ -e {SIDECARS_READY} ]; do sleep 1; done"
_STAY = "while sleep 86400; do :; done"
"""Keeps a service from exiting, at which it would be started again, and what it has left running would be ended."""
_AS_ROOT = 'sudo -E env HOME="$HOME" PATH="$PATH"'


def initialize(devcontainer: Devcontainer, scratch: str) -> None:
    """Runs initializeCommand in the project's folder. It is meant for the host, which here is the builder."""
    command = devcontainer.fields.get("initializeCommand")
    script = _script(command, lambda text: devcontainer.expanded(text, local=os.getcwd()))
    env = {"PATH": SEARCH_PATH, "HOME": tempfile.mkdtemp(dir=scratch), **TRUST_ENV}
    if subprocess.run(["sh", "-c", script], env=env, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode:
        raise CommandError(f"{devcontainer.path}: initializeCommand failed", "the lines above say why", 1)


class Lifecycle:
    def __init__(
        self, buildah: Buildah, devcontainer: Devcontainer, image: Settings, copy: WorkingCopy, scratch: str
    ) -> None:
        self._buildah = buildah
        self._image = image
        self._devcontainer = devcontainer
        self._copy = copy
        self._scratch = scratch
        self._entries = devcontainer.entries(image.labels)
        container_user = self._last("containerUser") or image.user or "0"
        self._container_account = self._find_account("containerUser", container_user)
        self._account = self._find_account("remoteUser", self._last("remoteUser") or container_user)
        self._owner = f"{self._account.uid}:{self._account.gid}"
        self._container_env = {"PATH": DEFAULT_PATH, **image.env}
        for _, variables in self._each("containerEnv"):
            self._container_env = self._with(self._container_env, variables)

    def create(self) -> dict[str, str]:
        """Prepares the copy from the project in the current folder. Returns the variables that boxes are to have."""
        self._copy.add(os.getcwd(), self._devcontainer.clone, self._owner)
        folders = [self._devcontainer.clone, *self._add_missing_folders()]
        env = self._user_env()
        has_commands = False
        with self._sidecars():
            for key in CREATE_COMMANDS:
                for origin, command in self._each(key):
                    self._run(f"{key} of {origin}", _script(command, self._expanded), env)
                    has_commands = True
        if has_commands:
            env = self._user_env()  # A command may have installed a tool, and added it to the user's profile.
        self._add_start_service()
        users.succeed(self._copy.root, self._account)
        users.open_to_the_user(self._copy.root, folders)
        return {name: value for name, value in env.items() if name != "HOME"}

    @contextmanager
    def _sidecars(self) -> Iterator[None]:
        """Adds the rest of the Compose project, if any. Its services run during the block, and at each boot."""
        compose = self._devcontainer.compose
        if compose is None:
            yield
            return
        root = self._copy.root
        add_sidecars(self._buildah, compose, root, self._devcontainer.clone)
        with sidecars_running(self._buildah, root):
            yield
        users.add_hosts(root, compose.host_names)
        self._add_service("compose", ["sudo", *RUNNER])
        has_own_command = "command" in compose.main.fields or "entrypoint" in compose.main.fields
        if has_own_command and not self._devcontainer.fields.get("overrideCommand"):
            command = _step(shlex.join(command_of(compose.main, self._image)), self._container_account)
            self._add_service("compose-command", ["/bin/sh", "-c", f"{_AWAIT_SIDECARS}\n{command} && {_STAY}"])

    def _each(self, key: str) -> Iterator[tuple[str, Any]]:
        """Yields the origin and the value of each entry that has the key: the image's first, and the file's last."""
        return ((entry.origin, entry.fields[key]) for entry in self._entries if entry.fields.get(key))

    def _last(self, key: str) -> str:
        values = [self._devcontainer.expanded(value) for _, value in self._each(key)]
        return values[-1] if values else ""

    def _expanded(self, value: object) -> str:
        return self._devcontainer.expanded(value, self._container_env)

    def _find_account(self, key: str, user: str) -> users.Account:
        account = users.find_account(self._copy.root, user)
        if account is None:
            raise CommandError(
                f"{key} is {user[:60]!r}, but the image has no such user", "add the user, or name another"
            )
        return account

    def _with(self, env: dict[str, str], variables: dict[str, Any]) -> dict[str, str]:
        """Returns `env` with the variables of a containerEnv or a remoteEnv. A null removes a variable."""
        changed = dict(env)
        for name, value in variables.items():
            if value is None:
                changed.pop(name, None)
            else:
                # A plain ${PATH} means the container's too, as it does in a Dockerfile.
                text = self._expanded(value)
                changed[name] = re.sub(r"\$\{(\w+)\}", lambda match: self._container_env.get(match[1], match[0]), text)
        return changed

    def _add_missing_folders(self) -> list[str]:
        """Makes the home, the workspace and each volume's folder if the image lacks them, and returns those made."""
        targets = [mount_options(mount)["target"] for _, mounts in self._each("mounts") for mount in mounts]
        folders = [self._account.home, self._devcontainer.workspace, *map(self._expanded, targets)]
        missing = [folder for folder in folders if not os.path.lexists(f"{self._copy.root}/{folder}")]
        for folder in missing:
            self._copy.add(tempfile.mkdtemp(dir=self._scratch), folder, self._owner)
        return missing

    def _user_env(self) -> dict[str, str]:
        """Returns the container's variables, then those of the user's shell, and then remoteEnv."""
        env = {"HOME": self._account.home, **self._container_env}
        flags = PROBE_FLAGS[self._last("userEnvProbe") or "loginInteractiveShell"]
        if flags and os.path.lexists(f"{self._copy.root}/bin/sh"):
            probed = self._probe(flags, env)
            env |= probed | {"PATH": _merged_path(probed.get("PATH", ""), env.get("PATH", ""))}
        for _, variables in self._each("remoteEnv"):
            env = self._with(env, variables)
        return env

    def _probe(self, flags: str, env: dict[str, str]) -> dict[str, str]:
        """Returns the variables that the user's shell has when it is started with these flags."""
        shell = self._account.shell
        if not shell or shell.endswith(("nologin", "false")):
            shell = "/bin/sh"
        report = f"printf {_PROBE_MARK}; cat /proc/self/environ; printf {_PROBE_MARK}"
        script = f'"$@" 2>/dev/null & shell=$!; (sleep {_PROBE_SECONDS} && kill -9 $shell) 2>/dev/null & wait $shell'
        failure = CommandError(
            f"userEnvProbe: the start-up files of {shell} exit or hang",
            'correct them, or set "userEnvProbe" to "loginShell" or "none"',
            1,
        )
        argv = ["/bin/sh", "-c", script, "sh", shell, flags, report]
        output = self._copy.execute(argv, self._account.name, env, "/", failure.message, failure.hint, shown=False)
        parts = output.split(_PROBE_MARK)
        if len(parts) != 3:
            raise failure
        variables = dict(entry.split("=", 1) for entry in parts[1].split("\0") if "=" in entry[1:])
        return {name: value for name, value in without_trust(variables).items() if name not in _SHELL_OWN_VARIABLES}

    def _run(self, what: str, script: str, env: dict[str, str]) -> None:
        print(f"running {what}", file=sys.stderr)
        hint = "the lines above say why"
        if not os.path.exists(".git"):
            hint += "; if it needs the project's .git, build with --repo"
        if not self._account.name.isdecimal():
            env = {"USER": self._account.name, **env}
        argv = ["/bin/sh", "-c", script]
        self._copy.execute(argv, self._account.name, env, self._devcontainer.workspace, f"{what} failed", hint)

    def _add_start_service(self) -> None:
        """Adds a service that runs the features' entrypoints and then the start commands, once at each boot."""
        steps = [_step(self._expanded(line), self._container_account) for _, line in self._each("entrypoint")]
        for key in START_COMMANDS:
            steps += [_step(_script(command, self._expanded), self._account) for _, command in self._each(key)]
        if not steps:
            return
        lines = [f"{' && '.join(steps)} || echo 'a start command of the dev container failed'"]
        if self._account.uid == 0:
            # The box's user stands in for root, and so must own what root's commands have made.
            folders = f'"$HOME" {shlex.quote(self._devcontainer.clone)}'
            lines.append(f'{_AS_ROOT} find {folders} -xdev -user 0 -exec chown -h "$(id -u):$(id -g)" {{}} +')
        if self._devcontainer.compose:
            lines.insert(0, _AWAIT_SIDECARS)
        self._add_service("devcontainer", ["/bin/sh", "-c", "\n".join([*lines, _STAY])])

    def _add_service(self, name: str, argv: list[str]) -> None:
        folder = tempfile.mkdtemp(dir=self._scratch)
        Path(folder, f"{name}.json").write_text(json.dumps({"argv": argv, "cwd": self._devcontainer.workspace}))
        self._copy.add(folder, SERVICES, "0:0")


def _step(script: str, account: users.Account) -> str:
    """Returns a shell command with which the box's user runs a script in the place of this account."""
    command = shlex.join(["/bin/sh", "-c", script])
    return f"{_AS_ROOT} {command}" if account.uid == 0 else command


def _script(command: object, expand: Callable[[object], str]) -> str:
    """Returns a shell script for a command: a shell line, a list of words, or an object of those that run together."""
    if isinstance(command, dict):
        scripts = [shlex.quote(_script(part, expand)) for part in command.values()]
        starts = "".join(f'/bin/sh -c {script} & started="$started $!"\n' for script in scripts)
        return f"started= failed=0\n{starts}for pid in $started; do wait $pid || failed=$?; done; exit $failed"
    if isinstance(command, list):
        return shlex.join(map(expand, command))
    return expand(command) if command else ""


def _merged_path(from_shell: str, from_image: str) -> str:
    """Returns the shell's PATH, with each folder of the image's put back before those that followed it there.

    Most images' /etc/profile sets a PATH of its own, and so drops what ENV has added.
    """
    folders = [folder for folder in from_shell.split(":") if folder]
    place = len(folders)
    for folder in reversed(from_image.split(":")):
        if folder in folders:
            place = min(place, folders.index(folder))
        elif folder:
            folders.insert(place, folder)
    return ":".join(dict.fromkeys(folders))
