"""When a project's tasks share a fetch and a set-up, and when they must not."""

import tomllib

import pytest

from tests.support.receipts import delegated, settled

SET_UP = "sleep 5; cat lock > installed"
REPO = 'repo = "https://forge.example/app"\n'
PROJECT = f'{REPO}setup = "{SET_UP}"\n'


@pytest.fixture
def host(daemon, me):
    me.cli("project set app", stdin=PROJECT).ok()
    return daemon.host


def commit(host, **files):
    host.remote.append(host.remote[-1] | files)


def fetches(host):
    return sum("/bin/fetch" in task or "/bin/clone" in task for task in host.tasks_run)


def together(me, count, *words):
    return settled(me, *me.cli(f"delegate --project app --copies {count}", *words).ok().split())


def result(me, *words):
    return delegated(me, "--project app", *words)["result"]


@pytest.mark.parametrize("keeps_memory", [True, False])
def test_twenty_tasks_share_one_clone_and_one_set_up(own_daemon, keeps_memory):
    daemon = own_daemon(keeps_memory=keeps_memory).start()
    me = daemon.person("alice")
    me.cli("project set app", stdin=PROJECT).ok()
    assert {box["result"] for box in together(me, 20, "cat installed")} == {"1"}
    commit(daemon.host, source="new")
    assert {box["result"] for box in together(me, 20, "cat source")} == {"new"}
    assert (fetches(daemon.host), daemon.host.tasks_run.count(SET_UP)) == (2, 1)


def test_a_changed_lock_file_runs_the_set_up_once_for_the_tasks_after_it(me, host):
    assert result(me, "cat installed") == "1"
    commit(host, lock="2\n")
    assert {box["result"] for box in together(me, 3, "cat installed")} == {"2"}
    assert result(me, "cat installed") == "2" and host.tasks_run.count(SET_UP) == 2


def test_a_changed_set_up_is_run_on_a_new_machine(me, host):
    result(me, "true")
    me.cli("project set app", stdin=f'{REPO}setup = ["touch other", "echo 3 > third"]').ok()
    assert delegated(me, "--project app cat third installed")["status"] == "failed"
    assert result(me, "cat third") == "3"


def test_a_task_at_another_ref_does_not_move_the_projects_machine(me, host):
    commit(host, lock="2\n")
    assert [result(me, *words, "cat installed") for words in ([], ["--ref 0"], [])] == ["2", "1", "2"]
    assert host.tasks_run.count(SET_UP) == 2


def test_a_set_up_that_fails_is_one_failure_and_a_retry_runs_the_mended_one(me, daemon, host, notices):
    broken = "echo no compiler; exit 7"
    me.cli("project set app", stdin=f'{REPO}setup = "{broken}"').ok()
    boxes = together(me, 3, "--name job cat installed")
    assert {box["status"] for box in boxes} == {"failed"} and all("no compiler" in box["message"] for box in boxes)
    assert host.tasks_run.count(broken) == 1 and len(notices()) == 1
    assert (
        me.cli("digest").ok().count("could not be prepared") == 1 and "no compiler" in me.cli("project show app").ok()
    )
    me.cli("project set app", stdin=PROJECT).ok()
    me.cli("retry --label project=app").ok()
    assert {box["result"] for box in settled(me, "job-1", "job-2", "job-3")} == {"1"}
    assert host.tasks_run.count(SET_UP) == 1 and me.json("project show app")["notice"] == ""


def test_a_task_never_starts_at_an_old_commit_because_the_remote_is_down(me, host):
    result(me, "true")
    commits, host.remote = host.remote, []
    assert "the fetch" in delegated(me, "--project app true")["message"]
    host.remote = commits
    assert result(me, "cat installed") == "1" and host.tasks_run.count(SET_UP) == 1


@pytest.mark.parametrize("command", ["stop job-1", "rm job-1", "rm --purge job-1"])
def test_the_others_go_on_without_the_task_that_was_preparing(me, daemon, host, command):
    me.cli("delegate --project app --copies 3 --name job cat installed").ok()
    daemon.eventually(lambda: SET_UP in host.tasks_run, "the set-up")
    assert "job-1 prepares" in me.cli("ps").ok()
    me.cli(command).ok()
    assert [box["result"] for box in settled(me, "job-2", "job-3")] == ["1", "1"]


def test_a_waiting_task_can_be_stopped_and_holds_up_no_other_work(me, daemon, host):
    me.cli("project set app", stdin=f'{REPO}setup = "spin"').ok()
    me.cli("delegate --project app --copies 2 --name job true").ok()
    assert delegated(me, "echo plain")["result"] == "plain"
    me.cli("stop job-2").ok()
    assert settled(me, "job-2")[0]["status"] == "cancelled"


def test_a_crash_in_the_set_up_does_not_run_it_twice(me, daemon, host):
    names = me.cli("delegate --project app --copies 3 cat installed").ok().split()
    daemon.eventually(lambda: SET_UP in host.tasks_run, "the set-up")
    daemon.kill()
    daemon.start()
    assert {box["result"] for box in settled(me, *names)} == {"1"} and host.tasks_run.count(SET_UP) == 1


@pytest.mark.parametrize(("work", "set_ups", "installed"), [("touch source", 1, "1"), ("echo 2 > lock", 2, "2")])
def test_the_clean_check_runs_the_set_up_only_if_the_work_changes_its_inputs(me, host, work, set_ups, installed):
    box = delegated(me, "--project app --check 'cat installed' --", work)
    assert box["run"]["check"]["output"].strip() == installed and host.tasks_run.count(SET_UP) == set_ups


def test_a_set_up_that_stores_a_secret_is_not_shared(me, daemon, host):
    me.cli("secret set --in-box TOKEN", stdin="made-up-0123456789abcdef").ok()
    me.cli("project set app", stdin=f'{REPO}setup = "echo $TOKEN > npmrc"').ok()
    assert {box["status"] for box in together(me, 2, "test -e npmrc")} == {"done"}
    project = me.json("project show app")
    assert project["prepared"] is None and "the secret TOKEN in npmrc" in project["notice"]
    assert not any(b"0123456789abcdef" in path.read_bytes() for path in daemon.state.glob("snapshots/*/*"))


def test_a_follow_up_has_the_work_and_outlives_the_project(me, host):
    me.cli("project set app", stdin=f"{PROJECT}agent = true").ok()
    delegated(me, "--project app --name job echo first > work")
    commit(host, lock="2\n")
    delegated(me, "--project app true")
    me.cli("project rm app").ok()
    me.cli("continue job cat work installed > seen").ok()
    assert settled(me, "job")[0]["status"] == "done" and "+first\n+1\n" in me.cli("diff job").ok()


def test_the_tasks_own_options_win(me, host):
    file = f'{PROJECT}agent = true\nmodel = "opus"\npush = true\ncheck = "false"\nenv = {{ A = 1, B = 1 }}'
    me.cli("project set app", stdin=file).ok()
    box = delegated(me, "--project APP --agent=false --push=false --env B=2 --check true -- echo $A $B")
    assert (box["status"], box["result"], box["labels"], host.pushes) == ("done", "1 2", {"project": "app"}, [])


def test_task_files_and_schedules_name_a_project(me, host):
    file = '[defaults]\nproject = "app"\n[[task]]\nkey = "one"\ntask = "cat installed"'
    me.cli("apply", stdin=file).ok()
    me.cli("schedule set nightly --every 24h", stdin=file).ok()
    (scheduled,) = me.json("schedule run nightly")
    assert [box["result"] for box in settled(me, "one", scheduled["name"])] == ["1", "1"]


def test_new_makes_a_plain_box_of_the_prepared_machine(me, host):
    me.cli("project refresh app").ok()
    commit(host, source="new\n")
    me.cli("new desk --project app").ok()
    assert me.ssh("desk", "cat source installed").ok() == "new\n1\n" and host.tasks_run.count(SET_UP) == 1
    assert [box["name"] for box in me.json("ps")] == ["desk"] and me.json("trash ls") == []


def test_refresh_shows_the_output_and_a_failed_one_keeps_the_machine(me, host):
    me.cli("project set app", stdin=f'{REPO}setup = "echo installing"').ok()
    assert "installing" in me.start("cli", "project refresh app", width=80).result().err
    before = me.json("project show app")["prepared"]
    host.remote = []
    assert me.cli("project refresh app").status == 1 and me.json("project show app")["prepared"] == before


def test_what_show_prints_is_accepted_by_set(me, host):
    file = f'{REPO}setup = ["a && b", "c"]\ncheck = """\nmake \\\\\n  "test"\n"""\nenv = {{ PYTHON = 3.10 }}\n'
    me.cli("project set app -w shop", stdin=file).ok()
    shown = me.cli("project show app").ok()
    assert tomllib.loads(shown) == tomllib.loads(file) | {"workspace": "shop", "env": {"PYTHON": "3.10"}}
    me.cli("project set twin", stdin=shown).ok()
    assert me.json("project show twin")["options"] == me.json("project show app")["options"]


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("", "is empty"),
        ('setpu = "x"', "did you mean setup"),
        ("repo = 5", "repo"),
        ('repo = "app"', "not a repository's URL"),
        ("devcontainer = true", "give repo"),
        ('project = "other"', "another project"),
        ("setup = []", "setup"),
    ],
)
def test_a_bad_file_is_refused_and_the_old_one_stays(me, host, file, words):
    me.cli("project set app", stdin=file).refused(2, words)
    assert me.json("project show app")["options"] == tomllib.loads(PROJECT)


def test_a_project_is_its_owners_and_its_workspaces(me, newcomer, host):
    me.cli("project set shop -w shop", stdin=PROJECT).ok()
    newcomer.cli("delegate --project app true").refused(3, "no project")
    me.cli("delegate --project ap true").refused(3, "did you mean app")
    assert [project["name"] for project in me.as_token("-w shop").json("project ls")] == ["shop"]
    assert me.as_token("--label via=ci").json("project ls") == []
    assert delegated(me.as_token("--label project=app"), "--project app cat installed")["result"] == "1"
    assert delegated(me, "--project shop true")["workspace"] == "shop"


def test_a_prepared_machine_that_is_not_used_for_a_week_is_dropped(me, daemon, host):
    me.cli("project refresh app").ok()
    daemon.stop()
    daemon.sleep(8 * 86400)
    daemon.start().sleep(1)
    assert me.json("project show app")["prepared"] is None and not list(daemon.state.glob("snapshots/*"))


def test_a_retry_takes_what_the_task_left_to_its_project_as_that_is_now(me, host):
    me.cli("project set app", stdin=f'{PROJECT}check = "true"\nenv = {{ A = 1, B = 1 }}').ok()
    delegated(me, "--name left --project app --env B=own -- echo $A $B")
    delegated(me, "--name own --project app --size small --check true -- true")
    me.cli("egress set own none").ok()
    changed = f'{PROJECT}check = "false"\nenv = {{ A = 2, B = 2 }}\nsize = "large"\negress = "open"'
    me.cli("project set app", stdin=changed).ok()
    me.cli("retry left own").ok()
    left, own = settled(me, "left", "own")
    assert (left["status"], left["result"], left["size"], left["egress"]) == ("failed", "2 own", "large", "open")
    assert (own["status"], own["size"], own["egress"]) == ("done", "small", "none")


def test_a_retry_never_moves_a_tasks_work_to_another_repository(me, host):
    me.cli("project set app", stdin=PROJECT).ok()
    delegated(me, "--name job --project app touch work")
    me.cli("project set app", stdin='repo = "https://elsewhere.example/app"').ok()
    me.cli("retry job").refused(4, "another repository")


def test_a_follow_up_has_what_an_earlier_attempt_added_to_a_lock_file(me, host):
    me.cli("project set app", stdin=PROJECT).ok()
    delegated(me, "--name job --project app --agent echo 2 > lock")
    me.cli("continue job recite installed").ok()
    assert settled(me, "job")[0]["result"].strip() == "2"


def test_a_refresh_leaves_no_box_once_one_has_worked_or_its_caller_is_gone(me, daemon, host):
    me.cli("project set app", stdin='setup = "false"').ok()
    assert me.cli("project refresh app").status and len(me.json("ps")) == 1
    me.cli("project set app", stdin='setup = "sleep 10"').ok()
    me.cli("project refresh app").ok()
    me.start("cli", "project refresh app")
    daemon.sleep(5)
    daemon.kill()
    daemon.start().sleep(60)
    assert me.json("ps") == []
