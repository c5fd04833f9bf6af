"""The README's commands, as they are written there, against a daemon on its default ports in a namespace.

A real Gitea stands in for github.com.
"""

import os
import re
import shutil
from contextlib import ExitStack
from pathlib import Path

from tests.support.daemon import daemon_at_work, finished, run, running
from tests.support.gitea import HOST, gitea, gitea_program
from tests.support.internet import PUBLIC, own_network, with_hosts
from tests.support.model_api import ModelApi, bash, say

README = (Path(__file__).parents[2] / "README.md").read_text()
README = README.replace("forge set github.com", f"forge set {HOST} --kind gitea").replace("github.com", HOST)


def test_the_readmes_commands(tmp_path, tmp_path_factory):
    program, forges_folder = gitea_program(), tmp_path_factory.mktemp("forge")
    (forges_folder / "hosts").write_text(f"{PUBLIC} {HOST}\n127.0.0.1 localhost\n")
    first, *commands = re.findall(r"^    (\S.*)", README, re.MULTILINE)
    assert first == "make run" and "hopd quickstart" in (Path(__file__).parents[2] / "Makefile").read_text()
    with own_network(), ModelApi() as api, gitea(program, forges_folder) as forge, ExitStack() as stack:
        flags = (
            "--driver",
            "container",
            "--egress",
            HOST,
            "--egress-allow-private",
            HOST,
            "--box-ca-file",
            forge.certificate,
        )
        daemon = stack.enter_context(daemon_at_work(api.url, *flags, command=with_hosts(forges_folder / "hosts")))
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
        env |= {"FORGE_TOKEN": forge.tokens[0], "GIT_SSL_CAINFO": str(forge.certificate)}
        forge.api("POST", "user/repos", name="app", private=True)
        (tmp_path / "Makefile").write_text("install:\n\ttrue\ntest:\n\ttest -e fixed\n")
        start = (
            "git init -qb main; git add .; git -c user.name=Reader -c user.email=reader@example.org commit -qm Start"
        )
        push = f"git push -q https://me:$FORGE_TOKEN@{PUBLIC}/me/app.git main"
        run("sh", "-ec", f"{start}; {push}", cwd=tmp_path, env=env).ok()
        (tmp_path / "app.toml").write_text(re.search(r"```toml\n(.*?)```", README, re.DOTALL)[1])
        api.script(bash("echo yes > fixed"), say("Mended")).tag = "fix the flaky retry test"
        api.script(bash("box-guest ask --approve 'Go on?'"), say("Added retries")).tag = "add retry logic"
        turns = (bash("echo yes > fixed; git add fixed; git commit -qm Fix"), say("Fixed"), bash("touch tested"))
        api.script(*turns, say("Tested")).tag = "fix the flaky test"
        api.script(say("Nothing to do"), bash("echo yes > fixed"), say("Done after all")).tag = "document the retries"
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
        assert "git fetch ssh://job-2@localhost:2222/~/app hopd/job-2" in printed
        assert "needs-you" in printed and "http://localhost:8422/login/" in printed
        titles = sorted(pull["title"] for pull in forge.api("GET", "repos/me/app/pulls"))
        assert titles == ["Combine the branches of job-1, job-2", "Fix the flaky retry test"]
        assert [line for line in printed.splitlines() if len(line) > 80] == []
