"""What must work on every kind of host."""

import os
import re
import tempfile
from pathlib import Path

from tests.support.daemon import finished, run
from tests.support.model_api import bash, say
from tests.support.registry import HOST, musl_layer

# Writes in place, so the zeros lie over the image's own blocks.
ZERO_A_FILE = "sudo dd if=/dev/zero of=/usr/bin/zstd bs=512k count=1 conv=notrunc status=none"
COUNT_WHAT_IS_NOT_ZERO = "head -c 512k /usr/bin/zstd | tr -d '\\0' | wc -c"
LEAVE_MARKS = "echo disk > file; echo memory > /dev/shm/file; nohup sleep 7040 >/dev/null 2>&1 &"


def has_its_marks(person, box):
    return person.ssh(box, "cat file /dev/shm/file; pgrep -cfx 'sleep 7040'").out == "disk\nmemory\n1\n"


def main_job(person, api):
    """The README's: push, agent, ask, answer, delegate and diff. It leaves the box `fixer`."""
    person.set_secret("CLAUDE_CODE_OAUTH_TOKEN", "sk-ant-oat01-made-up")
    with tempfile.TemporaryDirectory() as folder:
        env = {"PATH": os.environ["PATH"], "HOME": folder, "GIT_SSH_COMMAND": f"ssh -F {person.config}"}
        Path(folder, "api.py").write_text("retries = 0\n")
        commit = "git init -q && git add . && git -c user.name=Reader -c user.email=reader@example.org commit -qm Start"
        run("sh", "-c", f"{commit} && git push ssh://fixer+claude-code@hopd/~/app HEAD", cwd=folder, env=env).ok()

        asking = api.script(bash("box-guest ask 'How many retries?' > answer"), say("Asked"))
        with person.start("fixer", "box-guest agent --cwd app", asking) as agent:
            person.cli("answer", person.await_ask("How many retries?")["id"], "3").ok()
            assert "Asked\n✓ done" in finished(agent).ok()

        fixing = api.script(bash('echo "retries = $(cat answer)" > api.py'), say("Fixed"))
        person.cli("delegate --agent --fork fixer --name try --check grep -q 3 api.py --", fixing).ok()
        assert [(box["state"], box["status"]) for box in person.json("wait try")] == [("archived", "done")]
        run("git", "apply", stdin=person.cli("diff try").ok(), cwd=folder, env=env).ok()
        assert Path(folder, "api.py").read_text() == "retries = 3\n"
    person.cli("rm try").ok()


def sleep_and_copies(person, box, reload):
    """For a VM: `/wrk`, a reload of the daemon, a suspend, a wake and a fork."""
    person.ssh(box, f"echo shared > /wrk/file; {ZERO_A_FILE}; sync; {LEAVE_MARKS}").ok()
    reload()
    assert person.json("suspend", box)["state"] == "suspended"
    assert has_its_marks(person, box) and person.ssh(box, "cat /wrk/file").ok() == "shared\n"
    person.cli("fork", box, "copy").ok()
    assert has_its_marks(person, "copy")
    # A fork has its source's page cache, which would hide a fault in its disk.
    uncached = f"echo 3 | sudo tee /proc/sys/vm/drop_caches >/dev/null; {COUNT_WHAT_IS_NOT_ZERO}"
    assert person.ssh("copy", uncached).ok() == "0\n"
    person.cli("rm copy").ok()


def backup_has_the_zeros(daemon, restored, person, box):
    """After `sleep_and_copies`. `restored` is a daemon that has not been started."""
    daemon.hopd("backup", "--disks", "--with-key", daemon.folder / "backup.tar").ok()
    restored.hopd("restore", daemon.folder / "backup.tar").ok()
    restored.start()
    there = person.ssh(
        box, COUNT_WHAT_IS_NOT_ZERO, options=("-p", str(restored.port), f"-oHostKeyAlias=[localhost]:{daemon.port}")
    )
    assert there.ok() == "0\n"


def out_of_memory(person, api):
    """Each of the 14 processes is smaller than the agent, and together they are more than the box has."""
    hog = "python3 -c 'import time; held = b\"x\" * (80 << 20); time.sleep(600)'"
    script = api.script(bash(f"for n in $(seq 14); do {hog} & done; wait -n; kill $(jobs -p); wait"), say("survived"))
    (name,) = person.cli("delegate --agent --size small", script).ok().split()
    (box,) = person.json("wait", name)
    assert (box["status"], box["result"]) == ("done", "survived")
    assert re.search("out of memory.* small box; try --size medium", person.cli("show", name).ok())


def any_image_is_a_box(world):
    """`world` is as `daemon_with_a_registry` gives it."""
    me, settings = world.me, {"Env": ["PATH=/opt/tool/bin:/bin", "GREETING=hello"], "WorkingDir": "/app"}
    me.cli("image pull alpine", world.registry.push("alpine", musl_layer(), **settings)).ok()
    look = (
        f"pwd; greet; id -un; sudo id -u; echo shared > /wrk/file; curl -so /dev/null -w %{{http_code}} https://{HOST}"
    )
    assert me.ssh("mine:alpine", look).ok().split() == ["/app", "hello", "dev", "0", "200"]
    assert me.ssh("mine", "bash -lc greet").ok() == "hello\n"
    assert "README" in run("sftp", "-F", me.config, "-b", "-", "mine@hopd", stdin="ls /app").ok()
    work = "git init -q; (greet; cat /wrk/file; box-guest ask Word) > seen; git add seen; git commit -qm Seen"
    me.cli(
        "delegate --agent --image alpine --name task --check test -s seen --",
        world.api.script(bash(work), say("Did it")),
    ).ok()
    me.cli("answer", me.await_ask("Word")["id"], "bird").ok()
    (box,) = me.json("wait task")
    assert (box["state"], box["result"], box["run"]["cwd"], box["run"]["branch"]) == (
        "archived",
        "Did it",
        "/app",
        "hopd/task",
    )
    assert "+hello\n+shared\n+bird\n" in me.cli("diff task").ok()
    me.cli("rm mine task").ok()


def owner_gets_in_whatever_is_removed(person):
    person.ssh("wrecked", "echo precious > work; sudo rm -rf /usr/bin /usr/sbin /usr/lib /usr/local /etc /lib64").ok()
    person.cli("restart wrecked").ok()
    assert person.ssh("wrecked", "cat work; echo x > /wrk/x; box-guest status done; sudo id -u").ok() == "precious\n0\n"
    assert "work" in run("sftp", "-F", person.config, "-b", "-", "wrecked@hopd", stdin="ls").ok()
    person.cli("rm wrecked").ok()
