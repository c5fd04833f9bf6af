"""Templates, the warm pool, forks and snapshots, on VMs."""

import signal
import threading

import pytest

from tests.support.daemon import finished
from tests.support.shared_memory import copies_share_memory
from tests.support.stand_in import COUNT_UNTIL_ENOUGH, SUCCESS, finish_counting, install, start_run
from tests.support.waiting import eventually
from tests.support.writers import Writer

BOX = "source.team:claude:small"
WHO = "hostname; cat /etc/machine-id; head -c 16 /dev/urandom | base64"
DRIVER = "vm"


@pytest.fixture(scope="module")
def me(alice):
    alice.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    alice.ssh(BOX, "true").ok()
    return alice


def test_forks_have_the_memory_and_disk_but_identities_of_their_own(me):
    me.ssh(BOX, "echo disk > file; echo memory > /dev/shm/file; nohup sleep 7030 >/dev/null 2>&1 &").ok()
    assert [box["workspace"] for box in me.json("fork source one two")] == ["team", "team"]
    me.ssh("one", "echo changed > file").ok()
    for box in ("source", "two"):
        assert me.ssh(box, "cat file /dev/shm/file; pgrep -cfx 'sleep 7030'").ok() == "disk\nmemory\n1\n"
    facts = [me.ssh(box, WHO).ok().split() for box in ("source", "one", "two")]
    assert [who[0] for who in facts] == ["source", "one", "two"] and len({fact for who in facts for fact in who}) == 9
    me.cli("fork source fresh two").refused(4, "already a box two")
    assert me.box("fresh") is None
    me.cli("rm --purge one two").ok()


@pytest.mark.extended
def test_a_source_that_is_printing_and_writing_hard_goes_on_undisturbed(me, daemon):
    writer = f"bash ~/writer forked 2>/tmp/forked.errors & {COUNT_UNTIL_ENOUGH}"
    checked = Writer(daemon, me, "source", "forked", start=False)
    install(me, f"box-guest ask Mine >/dev/null & {writer}\n{SUCCESS}", BOX)
    start_run(me, "source")
    ask = me.await_ask("Mine")
    with me.start("source", "exec seq 1 inf") as client:
        lines, enough = [], threading.Event()

        def read():
            for line in client.stdout:
                lines.append(int(line) - len(lines))
                if enough.is_set():
                    return

        (reader := threading.Thread(target=read)).start()
        for _ in range(3):
            checked.await_progress()
            (copy,) = me.json("fork source copy")
            assert (copy["status"], copy["log"]) == ("idle", False)
            eventually(
                lambda: me.ssh("copy", "pgrep -f '[c]laude|[b]ox-guest ask|[w]riter'").status == 1, "the run end there"
            )
            me.ssh("copy", "ls /wrk/forked; sync").ok()
            me.cli("rm --purge copy").ok()
        enough.set()
        reader.join()
        assert set(lines) == {1} and client.poll() is None
    assert me.json("asks") == [ask]
    checked.check()
    finish_counting(me, "source")


def test_attempts_are_delegated_to_forks_of_a_vm(me):
    me.ssh(BOX, "mkdir -p .local; echo warm > /dev/shm/cache").ok()
    names = (
        me.cli("delegate --fork source --copies 2 --cwd .local --check test -s seen -- cp /dev/shm/cache seen")
        .ok()
        .split()
    )
    assert [(box["state"], box["status"]) for box in me.json("wait", *names)] == [("archived", "done")] * 2
    assert "+warm" in me.cli("diff", names[1]).ok()
    me.cli("rm --purge", *names).ok()


def test_a_question_asked_by_hand_stays_with_the_source(me):
    me.ssh(BOX, "nohup sh -c 'box-guest ask Whose; echo $?' > asked 2>&1 &").ok()
    ask = me.await_ask("Whose")
    me.cli("fork source copy").ok()
    assert "stayed with the original" in me.ssh("copy", "until grep -qx 2 asked; do sleep 0.1; done; cat asked").ok()
    assert me.json("asks") == [ask]
    me.cli("answer", ask["id"], "yours").ok()
    me.cli("rm --purge copy").ok()


def test_children_outlive_their_ancestors_and_the_last_one_frees_the_space(me, daemon, newcomer):
    before = daemon.disk_used()
    me.cli("new parent --image claude --size small -w team --env KEPT=yes").ok()
    digest = me.ssh("parent", "head -c 60M /dev/urandom > big; echo memory > /dev/shm/file; md5sum big").ok()
    assert me.json("snapshot save parent golden")["box"] == "parent"
    me.cli("snapshot save parent golden").refused(4, "already a snapshot")
    me.cli("rm --purge parent").ok()
    me.cli("new child --snapshot golden -w elsewhere").refused(4, "workspace team")
    newcomer.cli("new child --snapshot golden").refused(3, "no snapshot")
    me.cli("new child --snapshot golden").ok()
    me.cli("snapshot rm golden").ok()
    me.cli("fork child grandchild").ok()
    me.cli("rm --purge child").ok()

    assert (
        me.json("snapshot ls") == [] and me.ssh("grandchild", "cat /dev/shm/file; echo $KEPT").ok() == "memory\nyes\n"
    )
    me.cli("restart grandchild").ok()
    assert me.ssh("grandchild", "md5sum big; ls /dev/shm").ok() == digest
    me.cli("rm --purge grandchild").ok()
    assert daemon.disk_used() - before < 30 << 20


def test_a_daemon_killed_in_mid_fork_or_mid_suspend_loses_no_box(me, daemon):
    install(me, f"{COUNT_UNTIL_ENOUGH}\n{SUCCESS}", BOX)
    start_run(me, "source")
    box = daemon.state / "boxes" / me.box("source")["id"]
    moments = {
        "fork source copy": ("snapshots/*/layer1.qcow2", "snapshots/*/memory", "snapshots/*/devices"),
        "suspend source": (f"boxes/{box.name}/*devices*",),
    }
    for command, signs in moments.items():
        for sign in signs:
            with me.start("cli", command) as client:
                while not any(daemon.state.glob(sign)) and client.poll() is None:
                    pass
                daemon.stop(signal.SIGKILL)
                finished(client)
            daemon.start()
            me.cli("rm --purge copy")
            so_far = me.json("log source")["next"]
            me.cli("resume source").ok()
            eventually(lambda before=so_far: me.json("log source")["next"] > before, "the run go on")
    finish_counting(me, "source")
    assert list((daemon.state / "boxes").iterdir()) == [box] and not list((daemon.state / "snapshots").iterdir())
    assert daemon.machine_processes() == daemon.machine_processes(box.name)


def test_a_pooled_box_is_nobodys_until_claimed_and_a_stale_template_is_rebuilt(own_daemon):
    daemon = own_daemon("--warm", "1", templates=None).start()
    alice, bob = daemon.person("alice"), daemon.person("bob")
    alice.set_secret("ALICES", "hers-alone-4711")
    first = alice.ssh("first::small", f"{WHO}; echo $ALICES; touch /wrk/hers").ok().split()
    daemon.await_log("a spare box is ready")
    (spare,) = {path.name for path in (daemon.state / "boxes").iterdir()} - {alice.box("first")["id"]}
    assert b"hers-alone-4711" in daemon.ram_of(alice.box("first")["id"]).read_bytes()
    assert b"hers-alone-4711" not in daemon.ram_of(spare).read_bytes()
    alice.cli("show", spare).refused(3)

    second = bob.ssh("second::small", f"{WHO}; echo $ALICES; ls /wrk; git config user.name").ok().split()
    assert bob.box("second")["id"] == spare and second[::3] == ["second", "bob"] and not set(first) & set(second)

    daemon.stop()
    (template,) = (daemon.state / "templates").iterdir()
    template.rename(template.with_name("base.small.of-another-release"))
    daemon.start()
    daemon.await_log("made a template", times=2)
    assert list((daemon.state / "templates").iterdir()) == [template]
    assert alice.ssh("first", "hostname").ok() == "first\n"


@pytest.mark.extended
def test_copies_share_a_large_memory_until_they_write_to_it(me, daemon):
    copies_share_memory(daemon, me, daemon.restart_in_place)
