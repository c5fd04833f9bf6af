"""Work comes back as a branch, with the real git on both sides."""

import signal

import pytest

from tests.support.laptop import Laptop
from tests.support.model_api import bash, say
from tests.support.receipts import delegated, settled

PROJECT = "git init -q; mkdir pkg; echo 0 > pkg/retries; echo build/ > .gitignore; git add .; git commit -qm Start"
LONG_HISTORY = "head -c 600k /dev/urandom > large; git add .; git commit -qm Large"
WORK = "echo 1 > pkg/retries; git commit -qam 'Retry once' --author 'Ada <ada@box.test>'; echo note > NOTES"


@pytest.fixture
def me(newcomer):
    newcomer.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    yield newcomer
    if boxes := newcomer.json("ps"):
        newcomer.cli("rm", *(box["name"] for box in boxes)).ok()


@pytest.fixture
def laptop(tmp_path, me):
    (it := Laptop(tmp_path, me)).shell(PROJECT).ok()
    return it


def push(laptop, more="true"):
    return laptop.shell(f"{more}; git push -q ssh://source+claude@hopd/~/app main")


@pytest.mark.parametrize("history", ["true", LONG_HISTORY], ids=["short", "long"])
def test_an_archived_box_is_fetched_and_pulled_without_a_machine(me, laptop, daemon, history):
    push(laptop, history).ok()
    box = delegated(me, "--name job --fork source --check mkdir build && touch build/o out -- -", stdin=WORK)
    base = laptop.shell("git rev-parse HEAD; git commit -qm Meanwhile --allow-empty").ok().strip()
    for ref in ("", "HEAD", "hopd/job"):
        fetched = laptop.shell(f"git fetch -q job@hopd:app {ref}; git rev-parse FETCH_HEAD")
        assert (fetched.ok().strip(), fetched.err) == (box["run"]["head_commit"], "")
    log = laptop.shell("git log --format='%an: %s' main..FETCH_HEAD").ok().splitlines()
    assert ": Add " in log[0] and log[1:] == ["Ada: Retry once"]
    assert (
        laptop.shell("git pull -q --no-rebase --no-edit ssh://job@hopd/~/app; cat pkg/retries; ls").ok().split()[0]
        == "1"
    )
    assert (laptop.folder / "NOTES").exists() and not (laptop.folder / "out").exists()
    assert (box["run"]["base_commit"], box["run"]["branch"]) == (base, "hopd/job") and base[:10] in me.cli(
        "show job"
    ).ok()
    assert me.box("job")["state"] == "archived" and not daemon.machine_processes(box["id"])

    clone = laptop.shell("git clone -q job@hopd:app ../clone; cat ../clone/NOTES")
    assert clone.out == "note\n" if history == "true" else f"builds on {base}" in clone.err
    assert "it has one for app" in laptop.shell("git fetch job@hopd:other").err
    assert "is archived" in laptop.shell("git push job@hopd:app main").err


def test_a_fetch_makes_no_box_and_no_other_user_can_fetch(me, laptop, daemon, tmp_path):
    for command in ("fetch nosuch@hopd:app", "clone nosuch@hopd:app x", "archive --remote nosuch@hopd:app HEAD"):
        assert "no box" in laptop.shell(f"git {command}").err and me.json("ps") == []
    box = delegated(me, "git init -q app; touch app/secret")
    stranger = Laptop(tmp_path / "other", daemon.person("stranger"))
    assert "no box" in stranger.shell(f"git clone {box['id']}@hopd:app").err
    laptop.shell(f"git clone -q {box['id']}@hopd:app ../made; test -e ../made/secret").ok()


def test_a_kept_box_is_fetched_in_the_same_way(me, laptop):
    push(laptop).ok()
    box = delegated(me, "--name job --keep --fork source -", stdin=WORK)
    assert (
        laptop.shell("git fetch -q job@hopd:app hopd/job; git rev-parse FETCH_HEAD").ok().strip()
        == box["run"]["head_commit"]
    )


def test_ordinary_runs_are_archived(me, laptop):
    push(laptop).ok()
    tasks = (
        "git switch -qc fix; echo 1 > a; git add a; git commit -qm a; git rebase -q --force-rebase main",
        "python3 -m venv --without-pip env; npm init -y; mkdir build; touch build/o; sudo touch /usr/bin/x",
        "(sleep 600 &); echo 1 > pkg/retries",
    )
    names = me.cli("delegate --fork source --each", stdin="\n".join(tasks)).ok().split()
    assert [(box["state"], box["message"]) for box in settled(me, *names)] == [("archived", "")] * 3


def test_a_run_below_the_root_gives_a_patch_for_the_root(me, laptop):
    push(laptop).ok()
    delegated(me, "--name job --fork source --cwd app/pkg echo 5 > retries")
    assert laptop.shell("$GIT_SSH_COMMAND cli@hopd diff job | git apply; cat pkg/retries").ok() == "5\n"


def test_a_file_that_is_written_after_the_save_keeps_the_box(me):
    writer = "(until test -e /tmp/checking; do sleep 0.1; done; touch late) >/dev/null 2>&1 &"
    check = "touch /tmp/checking; until test -e late; do sleep 0.1; done"
    box = delegated(me, "--check-in-place --check", check, "-- -", stdin=writer)
    assert box["state"] == "suspended" and "late changed after the save" in box["message"]


@pytest.mark.parametrize(("visit", "is_kept"), [("echo precious > ~/mine", True), ("cat app/pkg/retries", False)])
def test_a_visit_during_the_run_keeps_the_box_if_it_wrote_outside(me, laptop, visit, is_kept):
    push(laptop).ok()
    me.cli("delegate --name job --fork source box-guest ask Visit").ok()
    ask = me.await_ask("Visit")
    me.ssh("job", visit).ok()
    me.cli("answer", ask["id"], "done").ok()
    (box,) = settled(me, "job")
    assert (box["state"] != "archived", "/home/dev/mine" in box["message"]) == (is_kept, is_kept), box["message"]


@pytest.mark.parametrize("ending", ["suspend", "SIGTERM"])
def test_a_containers_run_that_is_cut_short_is_continued(own_daemon, api, ending):
    daemon = own_daemon("--driver", "container").start()
    (me := daemon.person("alice")).set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    script = api.script(bash("touch first; box-guest ask Wait"), *[bash("touch second")] * 2, *[say("whole")] * 2)
    me.cli("delegate --agent --name job", script).ok()
    me.await_ask("Wait")
    if ending == "SIGTERM":
        daemon.stop(signal.SIGTERM)
        daemon.start()
    else:
        me.cli("suspend job").ok()
    assert "the task can be continued" in settled(me, "job")[0]["message"]
    me.cli("continue job").ok()
    (box,) = settled(me, "job")
    assert (box["state"], [it["path"] for it in box["run"]["files"]]) == ("archived", ["first", "second"])


def test_the_agent_is_given_its_failed_check_and_later_followed_up(me, laptop, api, daemon):
    push(laptop, LONG_HISTORY).ok()
    script = api.script(
        *(bash("echo 1 > pkg/retries; git commit -qam First; mkdir build; echo cache > build/kept"), say("Tried")),
        *(bash("ls; echo 2 > pkg/retries"), say("the-agents-own-words")),
        *(bash("cat build/kept ~/tool > seen; git add .; git commit -qm Third"), say("Followed up")),
    )
    check = "touch artefact; grep 2 pkg/retries || { echo wanted two; false; }"
    first = delegated(
        me, "--agent --name job --fork source --setup 'echo t > ~/tool' --retries 1 --check", check, "--", script
    )
    assert (first["status"], first["state"]) == ("done", "archived")
    assert "wanted two" in script.requests[2].text and "artefact" not in script.requests[3].tool_results[-1]
    laptop.shell("git pull -q --ff-only job@hopd:app").ok()

    me.cli("continue job and one more thing").ok()
    (box,) = settled(me, "job")
    assert (box["state"], box["result"]) == ("archived", "Followed up") and "the-agents-own-words" in script.requests[
        -1
    ].text
    assert laptop.shell("git pull -q --ff-only job@hopd:app; git log --format=%s -3; cat seen; ls").ok().split("\n")[
        :5
    ] == [
        *("Third", str(script), "First", "cache", "t"),
    ]
    assert not (laptop.folder / "artefact").exists()
    assert b"Third" not in (daemon.state / "runs" / box["id"] / "saves/3-description.sealed").read_bytes()


def test_codex_is_followed_up_too(me, api):
    me.set_secret("OPENAI_API_KEY", "sk-openai-made-up")
    script = api.script(bash("touch first"), say("the-agents-own-words"), bash("cp first second"), say("Followed up"))
    delegated(me, "--agent --image codex --name job", script)
    me.cli("continue job more").ok()
    assert [it["path"] for it in settled(me, "job")[0]["run"]["files"]] == ["first", "second"]


def test_a_push_brings_its_large_files_and_says_how_to_send_a_submodule(me, laptop):
    submodule = (
        "git init -q ../lib; (cd ../lib; echo lib > f; git add .; git commit -qm lib); git submodule add -q ../lib"
    )
    pushed = push(laptop, f"{submodule}; git lfs track '*.bin'; echo large > a.bin; git add .; git commit -qm More")
    pushed.ok()
    advice = pushed.err.partition("send it with: ")[2].splitlines()[0]
    laptop.shell(advice.replace("BOX@HOST", "source@hopd")).ok()
    assert me.ssh("source", "cd app; cat a.bin lib/f; git status --short").ok() == "large\nlib\n"

    box = delegated(me, "--name job --fork source echo newer > a.bin")
    assert box["state"] == "suspended" and "LFS" in box["message"]
    assert laptop.shell("git remote add job job@hopd:app; git pull -q job hopd/job; cat a.bin").ok() == "newer\n"


def test_a_fetch_of_large_files_makes_no_box(me, laptop):
    laptop.shell("git lfs track '*.bin'; echo large > a.bin; git add .; git commit -qm Large; rm -r .git/lfs").ok()
    # The proxy keeps git-lfs on this machine, should it fall back to HTTPS.
    fetch = "git -c http.proxy=http://127.0.0.1:1 -c lfs.transfer.maxretries=1 lfs fetch typo"
    fetched = laptop.shell(f"git remote add typo typo@hopd:app; {fetch}")
    assert me.json("ps") == [] and fetched.status != 0 and "no box" in fetched.err


def test_a_sha256_repository_is_pushed_worked_on_checked_fetched_and_published(me, tmp_path):
    laptop = Laptop(tmp_path, me, GIT_DEFAULT_HASH="sha256")
    large_file = "git lfs track '*.bin'; echo large > a.bin; git add .; git commit -qm More"
    push(laptop, f"{PROJECT}; {LONG_HISTORY}; {large_file}").ok()
    push(laptop, "git commit -qm Later --allow-empty").ok()
    base = laptop.shell("git rev-parse HEAD").ok().strip()
    origin = "git clone -q --bare . /wrk/app.git; git lfs push --all file:///wrk/app.git >/dev/null"
    assert me.ssh("source", f"cd app; {origin}; cat a.bin; git rev-parse HEAD").ok().split() == ["large", base]

    options = "--name job --repo file:///wrk/app.git --push --check 'echo $HOPBOX_BASE; cat $HOPBOX_CHANGED'"
    box = delegated(me, options, "-- -", stdin=WORK)
    assert (box["status"], box["state"]) == ("done", "archived") and len(base) == 64
    assert box["run"]["check"]["output"].split() == [base, "NOTES", "pkg/retries"]
    fetched = laptop.shell("git fetch -q job@hopd:app hopd/job; git fsck --no-dangling; git rev-parse FETCH_HEAD").ok()
    assert fetched == me.ssh("source", "git -C /wrk/app.git rev-parse hopd/job").ok()
    assert fetched.strip() == box["run"]["head_commit"]
    me.cli("retry job").ok()
    assert settled(me, "job")[0]["status"] == "done"
    laptop.shell("git fetch -q job@hopd:app 'refs/attempts/*:refs/attempts/*'; git fsck --no-dangling").ok()

    kept = delegated(me, "--name kept --fork source echo newer > a.bin")
    assert kept["status"] == "done"
    assert laptop.shell("git remote add kept kept@hopd:app; git pull -q kept hopd/kept; cat a.bin").ok() == "newer\n"


def test_a_repository_takes_its_hash_function_from_the_first_push_that_sends_something(me, laptop):
    other = "git init -q --object-format=sha256 ../other; cd ../other; git commit -qm Start --allow-empty"
    laptop.shell(f"{other}; git push -q --dry-run source@hopd:app main").ok()
    laptop.shell("git push -q source@hopd:app main").ok()
    assert "hash algorithm" in laptop.shell("cd ../other; git push source@hopd:app main:other").err
    assert me.ssh("source", "cd app; git fsck; cat pkg/retries").ok() == "0\n"
    # The box's git is a newer client than the laptop's may be.
    again = "git push -q --receive-pack=/usr/local/bin/git-receive-pack ~/copy main; git -C ~/copy rev-parse HEAD"
    assert len(me.ssh("source", f"set -e; cd app; {other}; mkdir ~/copy; {again}").ok().strip()) == 64


def test_a_second_repository_is_named(me):
    me.ssh("source", "git init -q app; git init -q other").ok()
    assert "app, other" in (told := me.cli("delegate --name job --fork source true")).err and "--cwd" in told.err
    settled(me, "job")
    assert "--cwd" in me.cli("show job").ok()
