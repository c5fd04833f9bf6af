"""What a task's ending is worth: give-ups, closing questions, lapsed questions, and where its check finds room."""

import pytest

from tests.support.receipts import delegated, settled

ASKS = "--agent --name job say Should I drop 3.8 too?"


def sections(me):
    digest = me.json("digest")
    return {
        name: [it["name"] for it in digest[name]]
        for name in ("needs_you", "failed", "ready", "unchanged")
        if digest[name]
    }


@pytest.mark.parametrize(
    ("words", "section"),
    [
        ("--agent touch work", "ready"),
        ("--agent touch ~report", "ready"),
        ("--agent say I could not fix this", "unchanged"),
        ("--agent --check true -- say There was nothing to do", "unchanged"),
        ("--agent touch work; say The tests failed before", "ready"),
        ("--agent --retries 2 --check false -- say Which file?", "needs_you"),
        ("--agent --check false -- say I could not fix this", "failed"),
        ("--agent touch work; say Shall I go on?", "ready"),
        ("--agent touch work; box-guest status failed too hard", "failed"),
        ("--agent touch work; box-guest status failed; box-guest status done", "ready"),
        ("--agent touch work; touch conflict", "failed"),
        ("--agent touch work; touch worktree", "failed"),
        ("--agent touch work; touch stash", "ready"),
        ("--agent --check test -e ignored -- touch ignored", "failed"),
        ("--agent --check-in-place --check test -e ignored -- touch ignored", "ready"),
        ("true", "ready"),
    ],
)
def test_each_ending_has_its_section(me, words, section):
    delegated(me, "--name job", words)
    assert sections(me) == {section: ["job"]}


@pytest.mark.parametrize("keep", ["", "--keep"])
def test_the_answer_to_a_closing_question_is_a_follow_up(me, daemon, notices, keep):
    assert delegated(me, keep, ASKS)["status"] == "needs-you" and sections(me) == {"needs_you": ["job"]}
    assert [notice.splitlines()[0] for notice in notices()] == ["job needs you"]
    daemon.kill()
    daemon.start()
    ask = me.await_ask("3.8")
    me.cli("answer", ask["id"], "touch dropped").ok()
    me.cli("answer", ask["id"], "touch again").refused(4, "already answered")
    assert [it["prompt"] for it in settled(me, "job")[0]["attempts"]][1:] == ["touch dropped"]
    assert sections(me) == {"ready": ["job"]}


@pytest.mark.parametrize("command", ["continue job touch work", "rm job"])
def test_a_closing_question_ends_with_its_attempt(me, command):
    delegated(me, ASKS)
    me.cli(command).ok()
    assert me.json("asks") == []


@pytest.mark.parametrize(
    ("words", "assumed"),
    [
        ("box-guest ask Which --timeout 5 --default sqlite", "sqlite"),
        ("--answer-within 5 box-guest ask Which --default sqlite", "sqlite"),
        ("--answer-within 5 box-guest ask Which", "its own judgement"),
        ("--answer-within 5 box-guest ask Which --approve; true", "no"),
    ],
)
def test_what_was_assumed_is_said(me, words, assumed):
    delegated(me, "--name job", words)
    assert (
        f"assumed: {assumed})" in me.cli("show job").ok() and f"assumed {assumed} for: Which" in me.cli("digest").ok()
    )


@pytest.mark.parametrize(("work", "status"), [(20, "done"), (50, "timed-out")])
def test_waiting_for_the_owner_does_not_count_against_the_timeout(me, daemon, work, status):
    me.cli(f"delegate --name job --timeout 60 sleep 20; box-guest ask Which; sleep {work}").ok()
    ask = me.await_ask("Which")
    daemon.kill()
    daemon.loop.skipped += 3600
    daemon.start()
    daemon.sleep(100)
    me.cli("answer", ask["id"], "this").ok()
    assert settled(me, "job")[0]["status"] == status


def test_a_question_that_the_agent_does_not_wait_for_stops_no_clock(me):
    task = "box-guest ask Which & sleep 1; model; sleep 100"
    assert delegated(me, "--agent --timeout 60", task)["status"] == "timed-out"


def test_counts_of_files_are_true_past_a_thousand(me, daemon):
    box = delegated(me, "--name job -", stdin="\n".join(f"touch {number}" for number in range(1005)))
    assert (box["run"]["file_count"], len(box["run"]["files"])) == (1005, 1000)
    assert "1,005 files" in me.cli("digest").ok() and "and 975 more" in me.cli("show job").ok()


@pytest.mark.daemon(memory_gb=3)
def test_a_check_takes_the_room_of_its_task_before_any_queued_one_does(me, daemon):
    options = "--setup=true --push --then 'echo then' --check echo check"
    names = me.cli("delegate --copies 3", options, "-- touch repository").ok().split()
    assert {box["status"] for box in settled(me, *names)} == {"done"}
    steps = [it for it in daemon.host.tasks_run if it.startswith(("touch", "echo"))]
    assert steps == ["touch repository", "echo check", "echo then"] * 3


def test_a_clean_machine_counts_against_no_quota_of_boxes_and_is_seen_nowhere(me, daemon):
    daemon.person("admin", "--admin").cli("user quota alice --boxes 1 --memory 2G").ok()
    me.cli("delegate --name job --parallel 1 --check box-guest ask Checking -- touch work").ok()
    ask = me.await_ask("Checking")
    assert ask["box"] == "job" and [box["name"] for box in me.json("ps")] == ["job"]
    me.cli("answer", ask["id"], "yes").ok()
    assert settled(me, "job")[0]["status"] == "done"


@pytest.mark.parametrize("ending", ["stop job", "rm job", "rm --purge job"])
@pytest.mark.parametrize("pause", [0.1, 0.4, 0.8, 5])
def test_a_clean_machine_goes_with_its_errand(me, daemon, ending, pause):
    me.cli("delegate --name job --setup=true --check sleep 600 -- touch work").ok()
    me.await_box("job", exit_code=0)
    daemon.sleep(pause)
    me.cli(ending).ok()
    me.cli("rm --purge job")
    me.cli("trash empty").ok()
    daemon.sleep(5)
    assert not [*daemon.state.glob("boxes/*"), *daemon.state.glob("snapshots/*")]


@pytest.mark.parametrize("keeps_memory", [True, False], ids=["vm", "container"])
def test_a_check_outlives_a_restart(own_daemon, keeps_memory):
    daemon = own_daemon(keeps_memory=keeps_memory).start()
    me = daemon.person("alice")
    me.cli("delegate --name job --check sleep 60; test -e work -- touch work").ok()
    me.eventually(lambda: "sleep 60; test -e work" in daemon.host.tasks_run, "the check begin")
    daemon.stop()
    daemon.start()
    assert settled(me, "job")[0]["status"] == "done" and not list(daemon.state.glob("boxes/*"))


def test_a_machine_that_fails_spends_no_retry(me, daemon):
    box = delegated(me, "--agent --retries 2 --check sudo poweroff -- touch work")
    assert box["message"].startswith("the machine for the check failed") and len(box["attempts"]) == 1


def test_a_kept_box_whose_start_is_gone_is_checked_on_its_source_as_that_is_now(me, daemon):
    me.ssh("source:claude", "touch tool").ok()
    delegated(me, "--agent --keep --name job --fork source --check test -e tool -- touch work")
    daemon.loop.skipped += 8 * 86400
    daemon.sleep(3700)
    assert "source as it is now" in me.cli("continue job touch more").err
    assert settled(me, "job")[0]["status"] == "done"


@pytest.mark.parametrize(
    "command",
    [
        "delegate --each --check make test --batch-cost 20",
        "delegate --check make test --push -- fix",
        "continue job --check make test --model opus -- fix",
        "retry job --check make test --batch-cost 20",
    ],
)
def test_an_option_never_becomes_part_of_a_check(me, command):
    me.cli(command, stdin="fix").refused(2, "before --check")


@pytest.mark.parametrize("command", ["delegate --each", "delegate -", "apply"])
def test_bytes_that_are_not_utf_8_are_refused_by_their_line(me, command):
    me.cli(command, stdin=b"true\ncaf\xe9\n").refused(2, "line 2")


def test_a_number_in_a_task_file_reaches_the_box_as_it_was_written(me):
    task = '[[task]]\nkey = "job"\ntask = "echo $PY $A"\nenv = {PY = 3.10}\nlabel = {v = 1.50}'
    me.cli("apply", stdin=f"[defaults]\nenv = {{A = 1e3}}\n{task}").ok()
    (box,) = settled(me, "job")
    assert (box["result"], box["labels"]) == ("3.10 1e3", {"v": "1.50"})


@pytest.mark.parametrize("name", ["ANTHROPIC_AUTH_TOKEN", "CODEX_API_KEY", "AWS_BEARER_TOKEN_BEDROCK"])
def test_no_variable_for_a_model_credential_enters_a_box(me, name):
    me.set_secret(name, "made-up-0123456789")
    assert me.ssh("box", f"echo ${name}").ok() == "\n"
    me.cli(f"new other --env {name}=x").refused(2, "secret set")


def test_the_subject_is_what_the_owner_last_asked_for(me, daemon):
    delegated(me, "--agent --name job --retries 1 --check false -- fix the flaky test. It is in upload.js")
    me.cli("continue job", "rename " + "that " * 20).ok()
    settled(me, "job")
    assert daemon.host.subjects[:2] == ["Fix the flaky test"] * 2
    assert daemon.host.subjects[2] == "Rename" + " that" * 13 + "…"


def test_only_the_owners_own_credential_overrides_what_holds_a_push_back(alice, daemon):
    alice.set_secret("TOKEN", "made-up-0123456789")
    box = delegated(alice, "--name job --label team=a --setup=true --push echo $TOKEN > repository")
    assert "the secret TOKEN" in box["message"]
    alice.as_token("--label team=a").cli("push job --no-verify").refused(4, "holds back")
    alice.cli("push job --no-verify").ok()
    assert settled(alice, "job")[0]["status"] == "done" and len(daemon.host.pushes) == 1
