"""The README's commands, as they are written there, against a daemon on its default ports in a namespace."""

import os
import re
import shutil
from pathlib import Path

from tests.support.daemon import daemon_at_work, finished, run, running
from tests.support.internet import own_network
from tests.support.model_api import ModelApi, bash, say

README = (Path(__file__).parents[2] / "README.md").read_text()


def test_the_readmes_commands(tmp_path):
    first, *commands = re.findall(r"^    (\S.*)", README, re.MULTILINE)
    assert first == "make run" and "hopd quickstart" in (Path(__file__).parents[2] / "Makefile").read_text()
    with own_network(), ModelApi() as api, daemon_at_work(api.url, "--driver", "container") as daemon:
        del daemon.env["HOPD_SSH_LISTEN"], daemon.env["HOPD_HTTP_LISTEN"]
        daemon.may_fork = False
        person = daemon.start("quickstart").operator()
        # ssh reads the account's own ~/.ssh whatever $HOME is, so a wrapper points it at this reader's.
        person.config.write_text(person.config.read_text().replace("Host hopd", "Host *"))
        (wrapper := daemon.folder / "ssh").write_text(
            f'#!/bin/sh\nexec {shutil.which("ssh")} -F {person.config} "$@"\n'
        )
        wrapper.chmod(0o755)
        env = {"PATH": f"{daemon.folder}:{os.environ['PATH']}", "HOME": str(tmp_path), "TOKEN": "sk-ant-oat01-made-up"}
        (tmp_path / "Makefile").write_text("test:\n\ttest -e fixed\n")
        start = "git init -q && git add . && git -c user.name=Reader -c user.email=reader@example.org commit -qm Start"
        run("sh", "-c", start, cwd=tmp_path, env=env).ok()
        api.script(bash("box-guest ask --approve 'Go on?'"), say("Added retries")).tag = "add retry logic"
        turns = (bash("echo yes > fixed; git add fixed; git commit -qm Fix"), say("Fixed"), bash("touch tested"))
        api.script(*turns, say("Tested")).tag = "fix the flaky test"
        api.script(say("Nothing to do"), bash("touch fixed"), say("Done after all")).tag = "document the retries"
        (tmp_path / "tasks.txt").write_text("fix the flaky test\ndocument the retries\n")

        printed, remaining = "", iter(commands)
        for command in remaining:
            if "box-guest agent" in command:
                break
            run("bash", "-c", command, cwd=tmp_path, env=env).ok()
        with running("bash", "-c", command, cwd=tmp_path, env=env) as agent:
            ask = person.await_ask("Go on?")
            for command in remaining:
                line = command.replace(" ID ", f" {ask['id']} ")
                printed += run("bash", "-o", "pipefail", "-c", line, cwd=tmp_path, env=env).ok()
            assert "Added retries\n✓ done" in finished(agent).ok()
        assert (tmp_path / "fixed").read_text() == "yes\n" and (tmp_path / "tested").exists()
        assert [box["name"] for box in person.json("ps")] == [
            "fixer"
        ] and "git fetch ssh://job-2@localhost:2222/~/app hopd/job-2" in printed
        assert "needs-you" in printed and printed.count("passed") == 5 and "http://localhost:8422/login/" in printed
        assert [line for line in printed.splitlines() if len(line) > 80] == []
