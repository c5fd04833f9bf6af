"""The steps around a delegated run: set-up, retries, the push and --then; and `continue` on an archived box."""

import pytest

from tests.support.receipts import delegated, settled

TELLS_THE_FIX = "--check touch built; echo touch fixed; test -e fixed --"
"""The fake agent does what it is told, so this check passes once it has read the check's output."""


def changed(box):
    return [it["path"] for it in box["run"]["files"]]


def test_what_the_set_up_makes_is_there_and_is_not_work(me):
    box = delegated(me, "--env MODE=fast --setup 'echo $MODE > tool' cat tool > made")
    assert changed(box) == ["made"] and "+fast" in me.cli("diff", box["name"]).ok()


def test_a_failed_set_up_starts_no_task(me, daemon):
    box = delegated(me, "--setup 'echo no such package; exit 7' touch made")
    assert (box["status"], box["state"]) == ("failed", "archived") and "touch made" not in daemon.host.tasks_run
    assert box["message"] == "the set-up `echo no such package; exit 7` exited with status 7: no such package"


def test_a_task_starts_from_a_snapshot_which_stays(me):
    me.ssh("source", "echo golden > file").ok()
    me.cli("snapshot save source gold").ok()
    assert delegated(me, "--snapshot gold cat file")["result"] == "golden" and len(me.json("snapshot ls")) == 1


def test_a_failed_check_goes_back_to_the_agent_and_what_it_built_is_not_work(me):
    box = delegated(me, "--agent --retries 2", TELLS_THE_FIX, "touch first")
    assert (box["status"], box["state"], changed(box)) == ("done", "archived", ["first", "fixed"])


@pytest.mark.parametrize(("words", "is_told"), [("", True), ("go on", True), ("--check true -- go on", False)])
def test_a_follow_up_is_told_why_the_check_failed_unless_it_has_another(me, daemon, words, is_told):
    assert delegated(me, "--agent --name job", TELLS_THE_FIX, "touch first")["status"] == "failed"
    me.cli("continue job", words).ok()
    (box,) = settled(me, "job")
    assert box["status"] == "done" and ("fixed" in changed(box)) == is_told
    assert "The end of its output" not in me.json("show job")["attempts"][-1]["prompt"]
    me.cli("continue job touch more").ok()
    assert settled(me, "job") and "touch more" in daemon.host.tasks_run


def test_retries_run_out(me, daemon):
    box = delegated(me, "--agent --retries 2 --setup=true --push --check exit 3 -- touch repository")
    assert box["message"] == "the check `exit 3` exited with status 3, after 2 retries" and box["state"] == "archived"
    assert daemon.host.tasks_run.count("exit 3") == 4 and daemon.host.pushes == []


@pytest.mark.parametrize(
    ("words", "pushes", "has_run_then", "message"),
    [
        ("--check true -- touch repository", 1, True, ""),
        ("--check false -- touch repository", 0, False, "the check `false` exited with status 1"),
        ("touch repository; exit 1", 0, False, "the command exited with status 1"),
        ("touch repository; touch rejected", 0, False, "the push exited with status 1"),
        ("touch plain", 0, False, "the push did not run: the work is not in a single git repository"),
    ],
)
def test_each_step_follows_only_a_good_one(me, daemon, words, pushes, has_run_then, message):
    box = delegated(me, "--name job --setup=true --push --then 'echo $HOPBOX_BRANCH'", words)
    assert (box["message"], len(daemon.host.pushes), box["run"]["pushed"]) == (message, pushes, bool(pushes))
    assert ("echo $HOPBOX_BRANCH" in daemon.host.tasks_run) == has_run_then
    assert not pushes or daemon.host.pushes == [("hopd/job", box["run"]["head_commit"], None)]


def test_a_failed_then_fails_the_task_and_the_work_is_saved(me):
    box = delegated(me, "--then 'exit 4' touch made")
    assert (box["message"], changed(box)) == ("the --then command `exit 4` exited with status 4", ["made"])


def test_continue_rebuilds_an_archived_box_with_its_work_and_conversation(me, daemon):
    me.ssh("source:claude", "echo base > file").ok()
    first = delegated(me, "--agent --name job --fork source --setup 'touch tool' --check touch built -- touch first")
    me.cli("continue job cat file tool first > second").ok()
    (box,) = settled(me, "job")
    assert (box["id"], box["status"], box["state"]) == (first["id"], "done", "archived")
    assert changed(box) == ["first", "second"] and "+base" in me.cli("diff job").ok()
    assert daemon.host.tasks_run.count("touch tool") == 4  # For each machine of the task, and for each check.


def test_if_its_start_and_its_source_are_gone_another_is_named(me, daemon):
    for name in ("source", "spare"):
        me.ssh(f"{name}:claude", f"echo {name} > file").ok()
    delegated(me, "--agent --name job --fork source touch first")
    me.cli("rm source").ok()
    daemon.loop.skipped += 8 * 86400
    daemon.stop()
    daemon.start().eventually(lambda: not list(daemon.state.glob("snapshots/*")), "the start go")
    me.cli("continue job more").refused(3, "is gone", "--fork BOX")
    me.cli("continue job --fork spare recite file").ok()
    assert settled(me, "job")[0]["result"].strip() == "spare"


def test_a_rebuild_that_fails_keeps_the_earlier_work(me, daemon):
    delegated(me, "--agent --name job echo precious > first")
    daemon.host.fails_to_boot = True
    me.cli("continue job touch second").ok()
    assert settled(me, "job")[0]["state"] == "archived" and "+precious" in me.cli("diff job").ok()
    daemon.host.fails_to_boot = False
    me.cli("continue job touch second").ok()
    assert changed(settled(me, "job")[0]) == ["first", "second"]


def test_a_visitors_file_outside_the_folder_keeps_the_box(me):
    me.cli("delegate --name job sleep 5").ok()
    me.eventually(lambda: me.box("job")["log"], "its run")
    me.ssh("job", "echo precious > outside").ok()
    assert "outside changed outside the working folder" in settled(me, "job")[0]["message"]
    assert me.ssh("job", "cat outside").ok() == "precious\n"


@pytest.mark.parametrize(("late", "state"), [("later 5 touch late", "suspended"), ("sleep 600", "archived")])
def test_a_process_that_writes_after_the_save_keeps_the_box(me, late, state):
    box = delegated(me, f"--check sleep 9 -- {late} &")
    assert box["state"] == state and ("late changed after the save" in box["message"]) == (state == "suspended")


@pytest.mark.daemon(keeps_memory=False)
@pytest.mark.parametrize("ending", ["suspend", "restart", "SIGTERM"])
def test_a_containers_run_that_is_cut_short_can_be_continued(me, daemon, ending):
    me.cli("delegate --agent --name job touch first; sleep 600").ok()
    me.eventually(lambda: me.box("job")["log"] and me.guest("job").read("first") is not None, "it begin")
    daemon.sleep(1)
    if ending == "SIGTERM":
        daemon.stop()
        daemon.start()
    else:
        me.cli(ending, "job").ok()
    (box,) = settled(me, "job")
    assert box["state"] != "archived" and box["message"].endswith("the box was kept, because the task can be continued")
    me.cli("continue job touch second").ok()
    (box,) = settled(me, "job")
    assert (box["state"], changed(box)) == ("archived", ["first", "second"])


def test_no_crash_repeats_a_step_or_loses_work(own_daemon):
    """One daemon is killed again and again, each time a little further into its work."""
    daemon = own_daemon().start()
    (me := daemon.person("alice")).set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    options = f"--agent --name job --setup 'touch tool' --retries 1 --push --then 'echo then' {TELLS_THE_FIX}"
    for command in (f"delegate {options} touch repository", "continue job touch second"):
        me.cli(command).ok()
        for patience in range(60, 2000, 7):
            daemon.kill_at = daemon.effects + patience
            daemon.sleep(20)
            daemon.kill_at, has_died = None, daemon.is_dead
            if has_died:
                daemon.start()
            elif me.box("job")["status"] != "working":
                break
        (box,) = settled(me, "job")
        assert (box["status"], box["state"]) == ("done", "archived") and patience > 60
    assert changed(box) == ["fixed", "repository", "second"] and len(daemon.host.pushes) == 2
    assert [daemon.host.tasks_run.count(it) for it in ("echo then", "touch second")] == [2, 1]
    assert not [*daemon.state.glob("boxes/*"), *daemon.state.glob("snapshots/*")]


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("--retries 1 --check true -- true", "add --agent"),
        ("--agent --retries 1 go", "add --check"),
        ("--repo app true", "not a repository's URL"),
        ("--repo=--upload-pack=x true", "not a repository's URL"),
        ("--ref main true", "--repo"),
        ("--setup '' true", "--setup"),
        ("--fork a --snapshot b true", "one of them"),
        ("--stall soon true", "--stall"),
    ],
)
def test_a_bad_option_makes_no_box(me, words, phrase):
    me.cli("delegate", words).refused(2, phrase)
    assert me.json("ps") == []


def test_a_login_in_a_url_and_a_secret_in_a_step_are_never_stored_in_the_clear(me, daemon):
    me.set_secret("WORD", "hunter2hunter2")
    box = delegated(me, "--repo https://me:swordfish@forge.test/app --then 'echo hunter2hunter2' true")
    stored = daemon.stored_bytes()
    assert "swordfish" not in str(box) and b"swordfish" not in stored and b"hunter2hunter2" not in stored


@pytest.mark.parametrize("keep", ["", "--keep"])
def test_a_finished_task_is_pushed_later_without_running_again(me, daemon, keep):
    before = delegated(me, "--name job", keep, "--check true -- touch repository")
    me.cli("push job").ok()
    (box,) = settled(me, "job")
    assert (box["status"], box["state"], box["run"]["pushed"]) == ("done", before["state"], True), box["message"]
    assert [branch for branch, *_ in daemon.host.pushes] == ["hopd/job"]
    assert daemon.host.tasks_run.count("touch repository") == 1 and box["run"]["check"]["state"] == "passed"


def test_a_later_push_does_not_make_failed_work_look_good(me, daemon):
    delegated(me, "--name job --check false -- touch repository")
    me.cli("push job").ok()
    (box,) = settled(me, "job")
    assert (box["status"], box["run"]["pushed"], box["message"]) == (
        "failed",
        True,
        "the check `false` exited with status 1",
    )


def test_only_a_saved_branch_of_a_box_at_rest_is_pushed(me):
    delegated(me, "--name plain touch plain")
    me.cli("push plain").refused(3, "no saved branch")
    me.cli("delegate --name slow sleep 99").ok()
    me.await_box("slow", status="working")
    me.cli("push slow").refused(4, "slow is still at work")


def test_work_that_changed_since_its_check_is_checked_again_when_it_is_pushed(me, daemon):
    assert delegated(me, "--agent --keep --name job --check test -e fixed -- touch repository")["status"] == "failed"
    me.ssh("job", "touch fixed").ok()
    for _ in range(2):
        me.cli("push job").ok()
        assert settled(me, "job")[0]["status"] == "done" and daemon.host.tasks_run.count("test -e fixed") == 3


def test_a_follow_up_that_never_ran_is_what_continue_sends(me, daemon):
    delegated(me, "--agent --name job --setup 'sleep 60' touch first")
    me.cli("continue job touch second").ok()
    me.cli("stop job").ok()
    me.cli("continue job").ok()
    assert changed(settled(me, "job")[0]) == ["first", "second"]


def test_continue_passes_over_a_session_that_has_ended(me):
    delegated(me, "--agent --keep --name job touch first")
    session = me.cli("session start job touch second").ok().strip()
    settled(me, "job")
    me.cli("session stop", session).ok()
    me.cli("continue job touch third").ok()
    assert settled(me, "job")[0]["run"]["number"] == 3 and "second" in changed(me.json("show job"))
