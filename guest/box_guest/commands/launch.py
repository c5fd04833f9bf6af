"""usage: box-guest launch FOLDER PROGRAM...

Run by the daemon, as the first process of a run. It prepares what only the box can know, as FOLDER/plan.json says,
and then becomes the program.
"""

import _signal  # type: ignore[import-not-found]  # `signal` would import enum.
import json
import os
import time
from shlex import quote

from box_guest.agents import SHELL, module_of
from box_guest.commands import set_up
from box_guest.commands.calls import show
from box_guest.commands.login_env import login_environment
from box_guest.programs import program_path
from box_guest.protocol import (
    NOTICE_EVENT,
    SCRATCH_FOLDER,
    SERVICES,
    SIDECARS,
    SIDECARS_READY,
    SIDECARS_START_WITHIN,
    TOOLS_MOUNT,
)
from box_guest.protocol.failure import CommandError

_KILL_FIRST = "echo 1000 2>/dev/null > /proc/self/oom_score_adj"
"""A shell line that makes the kernel kill the agent's commands before the agent, when memory runs out."""


def run(words: list[str]) -> int:
    folder, *argv = words
    try:
        with open(f"{folder}/plan.json") as file:
            plan = json.load(file)
        scratch = _make_scratch(folder)
        env, notices = login_environment(dict(os.environ), plan["callers_variables"], scratch)
        if os.path.exists(SIDECARS) and not _await_sidecars():
            notices.append("the Compose services are not ready; box-guest service log compose says why")
        if plan["is_a_set_up"]:
            with open(f"{folder}/task") as file:
                set_up.begin(file.read(), env, scratch)
        env = set_up.with_exports(env, plan["callers_variables"])
        own_env = plan["own_env"]
        is_an_agent = plan["agent"] != SHELL
        program = argv[0]
        if is_an_agent:
            program = _program_of(plan["agent"], env, is_the_images=plan["is_the_images"])
            _write_command_scripts(scratch, own_env, env)
            options, left_out = module_of(plan["agent"], "in_box").prepare(folder, scratch, plan["trust_repo"])
            argv += options
            if left_out and not plan["resumes"]:
                notices.append(f"left out of the repository's set-up: {', '.join(left_out)}; --trust-repo runs them")
        for notice in notices:
            line = json.dumps({"type": NOTICE_EVENT, "message": notice}) if is_an_agent else f"hopd: {notice}"
            show(1, line + "\n")
        for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores these, and the program would inherit that.
            _signal.signal(number, _signal.SIG_DFL)
        os.execvpe(program, argv, env | own_env)
    except OSError as error:
        raise CommandError(f"could not start {argv[0]}: {error}", "", 127) from None


def _program_of(name: str, env: dict[str, str], *, is_the_images: bool) -> str:
    """Returns the agent's program. An image may bring a copy of it, but only hopd's is known to take the options."""
    from box_guest.agents import packs
    from box_guest.agents.manifests import AGENTS

    agent = AGENTS[name]
    if os.path.exists(pinned := f"{TOOLS_MOUNT}/bin/{agent.command}"):
        return pinned
    return agent.command if is_the_images else packs.install(agent, env)


def _await_sidecars() -> bool:
    """Waits until the services of the image's Compose project are ready, and returns whether they are."""
    deadline = time.monotonic() + SIDECARS_START_WITHIN
    while not os.path.exists(SIDECARS_READY) and time.monotonic() < deadline:
        if not os.path.exists(f"{SERVICES}/compose.json"):  # The box's user has removed them.
            return True
        time.sleep(0.2)
    return os.path.exists(SIDECARS_READY)


def _make_scratch(folder: str) -> str:
    """Creates a folder for this run that the box's user can write to, and removes the folders of runs that are over."""
    runs, run_id = os.path.split(folder)
    os.makedirs(SCRATCH_FOLDER, mode=0o700, exist_ok=True)
    for name in os.listdir(SCRATCH_FOLDER):
        if not os.path.exists(f"{runs}/{name}"):
            _remove(f"{SCRATCH_FOLDER}/{name}")
    scratch = f"{SCRATCH_FOLDER}/{run_id}"
    os.mkdir(scratch)
    return scratch


def _remove(path: str) -> None:
    """Removes a folder with `rm`, since importing `shutil` takes a third of a second under emulation."""
    pid = os.posix_spawn(program_path("rm"), ["rm", "-rf", "--", path], {})
    os.waitpid(pid, 0)


def _write_command_scripts(scratch: str, own_env: dict[str, str], env: dict[str, str]) -> None:
    """Writes two scripts that undo the variables which are for the agent alone, such as the gateway's URL.

    `command-env` is for the agent's shells to source. `run-command` has the same lines, and then runs its argument.
    """
    lines = [f"export {name}={quote(env[name])}" if name in env else f"unset {name}" for name in (*own_env, "BASH_ENV")]
    shell = env["SHELL"] if env["SHELL"].endswith("/zsh") else "/bin/bash"
    restore = "\n".join([*lines, _KILL_FIRST, ""])
    scripts = {"command-env": restore, "run-command": f'#!/bin/sh\n{restore}exec {quote(shell)} -c "$1"\n'}
    for name, script in scripts.items():
        with open(f"{scratch}/{name}", "w", errors="surrogateescape") as file:
            os.fchmod(file.fileno(), 0o700)
            file.write(script)
