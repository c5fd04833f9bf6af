"""A project's tasks start from a prepared machine, and what a set-up leaves reaches the task."""

import shlex
import subprocess

import pytest

from tests.support.drivers import BOTH_DRIVERS, always_on_both_drivers
from tests.support.receipts import delegated, settled
from tests.support.tasks import commit, followed_up, job

REPO = 'repo = "file:///wrk/app.git"\n'
COUNTED = f'{REPO}setup = ["echo once >> /wrk/set-ups", "cp requirements.txt ~/installed", "echo made > generated"]\n'
SECRET = "made-up-0123456789abcdef"


@pytest.fixture(scope="module")
def driver(request):
    return getattr(request, "param", BOTH_DRIVERS[0])


@pytest.fixture
def me(with_a_stand_in, project):
    remote = "git init -q --bare -b main /wrk/app.git; git remote add origin file:///wrk/app.git"
    with_a_stand_in.ssh("source", f"cd app; {remote}").ok()
    upstream(with_a_stand_in, "echo one > requirements.txt")
    return with_a_stand_in


def upstream(me, change):
    return me.ssh("source", f"cd app; {change}; git add -A; git commit -qm Change; git push -q origin main").ok()


def set_ups(me):
    return me.ssh("source", "cat /wrk/set-ups").ok().count("once")


def result(me, command, options="--project app"):
    box = delegated(me, options, "-- -", stdin=command)
    assert box["status"] == "done", box["message"]
    return box["result"].split()


@always_on_both_drivers
def test_the_set_up_runs_once_and_again_only_when_a_manifest_changes(me):
    me.cli("project set app", stdin=COUNTED).ok()
    names = me.cli("delegate --project app --copies 3 cat ~/installed").ok().split()
    assert [box["result"] for box in settled(me, *names)] == ["one"] * 3 and set_ups(me) == 1
    upstream(me, "echo new > main.py")
    assert result(me, "echo $(cat main.py; git status -sb)") == ["new", "##", "main...origin/main", "??", "generated"]
    assert set_ups(me) == 1
    upstream(me, "echo two > requirements.txt")
    assert result(me, "cat ~/installed") == result(me, "cat ~/installed") == ["two"] and set_ups(me) == 2
    shown = me.json("project show app")
    assert shown["prepared"]["commit"] == me.ssh("source", "git -C app rev-parse HEAD").ok().strip() and shown["bytes"]


def test_a_task_is_checked_pushed_and_followed_up(me):
    me.cli("project set app", stdin=f'{COUNTED}agent = true\npush = true\ncheck = ["cat generated ~/installed"]').ok()
    box = job(me, commit("work"), "--project app")
    assert box["run"]["check"]["output"].split() == ["made", "one"] and set_ups(me) == 1
    upstream(me, "echo later > main.py")
    box = followed_up(me, "echo two > requirements.txt")
    assert box["run"]["check"]["output"].split() == ["made", "two"] and set_ups(me) == 2
    pushed = me.ssh("source", "git -C /wrk/app.git diff --name-only main...hopd/job").ok()
    assert pushed.split() == ["requirements.txt", "work"]


@always_on_both_drivers
def test_the_check_never_tests_what_the_set_up_built_from_older_source(me):
    upstream(me, "mkdir src; echo old > src/a; echo one > notes")
    build = "echo once >> /wrk/set-ups; cat src/* > ~/built"
    me.cli("project set app", stdin=f'{REPO}setup = "{build}"\ncheck = "cat ~/built"').ok()

    def checked(change):
        return delegated(me, "--project app -- -", stdin=change)["run"]["check"]["output"].split()

    assert checked("echo two > notes") == ["old"] and set_ups(me) == 1
    assert checked("echo new > src/a") == ["new"]
    assert checked("echo added > src/b") == ["old", "added"]
    upstream(me, "echo later > src/a")
    assert checked("echo two > notes") == ["later"]


def test_a_script_that_the_set_up_names_is_one_of_its_inputs(me):
    upstream(me, "mkdir scripts; echo 'echo 1 > ~/version' > scripts/install.sh")
    me.cli("project set app", stdin=f'{REPO}setup = "sh scripts/install.sh"').ok()
    assert result(me, "cat ~/version") == ["1"]
    upstream(me, "echo 'echo 2 > ~/version' > scripts/install.sh")
    assert result(me, "cat ~/version") == ["2"]


def test_a_rewritten_main_and_a_file_that_the_set_up_changed_do_not_stop_a_task(me):
    me.cli("project set app", stdin=f'{REPO}setup = "echo local >> retries"').ok()
    result(me, "true")
    me.ssh("source", "cd app; echo 5 > retries; git commit -qa --amend -m Rewrite; git push -qf origin main").ok()
    assert result(me, "echo $(cat retries)") == ["5", "local"]


def test_a_list_stops_at_its_first_failure(me):
    me.cli("project set app", stdin=f'{REPO}setup = ["echo broken; false && true", "touch /wrk/went-on"]').ok()
    refresh = me.cli("project refresh app")
    assert refresh.status == 1 and "broken" in refresh.err and "went-on" not in me.ssh("source", "ls /wrk").ok()


@always_on_both_drivers
def test_a_rotated_secret_reaches_new_tasks_and_the_prepared_machine_has_none(me, daemon):
    me.cli("secret set --in-box TOKEN", stdin=SECRET).ok()
    me.cli("project set app", stdin=f"{REPO}setup = 'echo ${{#TOKEN}} > ~/length'").ok()
    me.cli("project refresh app").ok()
    assert me.json("project show app")["prepared"]
    assert not holds(daemon.state / "snapshots", SECRET)
    me.cli("secret set --in-box TOKEN", stdin=SECRET + "-rotated").ok()
    assert result(me, "echo $(cat ~/length) ${#TOKEN}") == ["24", "32"]


def holds(folder, text):
    return subprocess.run(["grep", "-rqaF", text, folder]).returncode == 0


@pytest.mark.parametrize("setup", ["echo $TOKEN > ~/.npmrc", "export COPY=$TOKEN"])
def test_a_set_up_that_stores_a_secret_is_run_by_each_task(me, setup):
    me.cli("secret set --in-box TOKEN", stdin=SECRET).ok()
    me.cli("project set app", stdin=f"{REPO}setup = '{setup}'").ok()
    result(me, "true")
    shown = me.json("project show app")
    assert shown["prepared"] is None and "the secret TOKEN" in shown["notice"]


@pytest.mark.parametrize("ending", ["", "; exit 0", "; trap true EXIT", "; set -a; cd /"])
def test_what_a_set_up_exports_reaches_the_agent_and_the_check(me, ending):
    setup = f"python3 -m venv --without-pip ~/venv; . ~/venv/bin/activate; export MODE=test{ending}"
    report = "echo $MODE $(command -v python)"
    options = f"--fork source --setup {shlex.quote(setup)} --check {shlex.quote(f'cat seen; {report}')}"
    box = job(me, f"{report} > seen", options)
    assert box["run"]["check"]["output"].split() == ["test", "/home/dev/venv/bin/python"] * 2


@always_on_both_drivers
@pytest.mark.parametrize("in_a_project", [False, True])
def test_a_server_that_the_set_up_starts_goes_on_serving_the_present_code(me, in_a_project):
    setup = "python3 -m http.server -b 127.0.0.1 8123 & until curl -s localhost:8123 >/dev/null; do sleep 0.1; done"
    fetch = "curl -sf localhost:8123/retries; curl -sf localhost:8123/retries"
    me.cli("project set app", stdin=f"{REPO}setup = '{setup}'").ok()
    start = "--project app" if in_a_project else f"--fork source --setup {shlex.quote(setup)}"
    for _ in range(1 + in_a_project):
        box = delegated(me, start, "--check", shlex.quote(fetch), "-- -", stdin=f"set -e; {fetch}; echo 1 > retries")
        assert box["status"] == "done" and box["run"]["check"]["output"].split() == ["1", "1"]


def test_a_fork_starts_at_a_ref_of_its_origin(me):
    me.cli("snapshot save source old").ok()
    me.ssh("source", f"cd app; git switch -qc side; {commit('newer')}; git push -q origin side").ok()
    assert result(me, "echo $(cat newer; git branch --show-current)", "--snapshot old --ref side") == ["newer", "side"]
    assert "no branch, tag or commit nosuch" in delegated(me, "--snapshot old --ref nosuch true")["message"]


def test_new_gives_a_box_at_the_newest_commit(me):
    me.cli("project set app", stdin=COUNTED).ok()
    me.cli("project refresh app").ok()
    upstream(me, "echo new > main.py")
    me.cli("new desk --project app").ok()
    assert me.ssh("desk", "cat app/main.py installed").ok().split() == ["new", "one"] and set_ups(me) == 1
