"""The tutorial's commands, as they are written there, must print what it shows.

After a change to that output, run this with REWRITE_THE_TUTORIAL=1, and read the page's diff.
"""

import os
import re
import shutil
from pathlib import Path

from tests.support.daemon import daemon_at_work, run
from tests.support.internet import own_network
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/tutorial.md"
COMMAND_AND_OUTPUT = re.compile(r"^\$ (.*)\n((?:(?!\$ |```).*\n)*)", re.MULTILINE)
WHAT_VARIES = re.compile(r"\bq?[0-9a-f]{7,}\b|\b\d+[sm]\b|\$[\d.]+")


def without_what_varies(output):
    """The lines are sorted, since ssh may deliver stdout and stderr in either order."""
    return sorted(line.split() for line in WHAT_VARIES.sub("…", output).splitlines())


def test_the_tutorials_commands_print_what_it_shows(tmp_path):
    assert "hopd quickstart --demo" in (ROOT / "Makefile").read_text().partition("\ndemo:")[2]
    with own_network(), daemon_at_work("http://127.0.0.1:1", "--demo", "--driver", "container") as daemon:
        del daemon.env["HOPD_SSH_LISTEN"], daemon.env["HOPD_HTTP_LISTEN"]
        daemon.may_fork = False
        person = daemon.start("quickstart").operator()
        daemon.await_log("as a DEMONSTRATION")
        # ssh reads the account's own ~/.ssh whatever $HOME is, so a wrapper points it at this reader's.
        person.config.write_text(person.config.read_text().replace("Host hopd", "Host *"))
        wrapper = daemon.folder / "ssh"
        wrapper.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {person.config} "$@"\n')
        wrapper.chmod(0o755)
        (tmp_path / ".gitconfig").write_text("[user]\nname = Reader\nemail = reader@example.org\n")
        env = {"PATH": f"{daemon.folder}:{os.environ['PATH']}", "HOME": str(tmp_path)}
        question_id = ""

        def with_its_real_output(shown):
            nonlocal question_id
            command = shown[1]
            if command.endswith(" asks"):
                question_id = person.await_ask("digits")["id"]
            if " answer " in command:
                # A reader takes a while to answer, and Claude Code then tells the model that its command was slow.
                eventually(lambda: re.search(r" ([2-5]\ds|\d+m) ago", person.cli("asks").ok()), "twenty seconds pass")
            command = re.sub(r"(?<= answer )\S+", question_id, command)
            folder = tmp_path / "slug" if (tmp_path / "slug").exists() else ROOT
            printed = run("bash", "-c", f"exec 2>&1; {command}", cwd=folder, env=env).ok()
            return f"$ {command}\n{printed.rstrip()}".rstrip() + "\n"

        page = PAGE.read_text()
        real = COMMAND_AND_OUTPUT.sub(with_its_real_output, page)
    if os.environ.get("REWRITE_THE_TUTORIAL"):
        PAGE.write_text(real)
    assert without_what_varies(real) == without_what_varies(page)
    assert "its check passed" in real and real.count("\nOK\n") == 1
