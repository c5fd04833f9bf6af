"""A check proves the saved commit, in a machine that the agent never touched."""

import shlex

import pytest

from tests.support.drivers import BOTH_DRIVERS, always_on_both_drivers
from tests.support.model_api import bash, say, use
from tests.support.receipts import delegated, settled
from tests.support.tasks import commit, followed_up, job


@pytest.fixture(scope="module")
def driver(request):
    return getattr(request, "param", BOTH_DRIVERS[0])


@pytest.fixture
def me(with_a_stand_in, project):
    return with_a_stand_in


def checked(me, task, check, *options):
    return job(me, task, " ".join(["--fork source", *options, "--check", shlex.quote(check)]))


@always_on_both_drivers
def test_the_check_gets_the_commit_and_what_the_set_up_made(me):
    setup = "--setup 'echo ready >> ~/installed; echo made > generated'"
    check = "test -s ~/installed; test -e generated; git rev-parse HEAD $HOPBOX_BASE; cat $HOPBOX_CHANGED; hostname"
    box = checked(me, f"{commit('first')}; mkdir tests; touch tests/a", check, setup)
    run, (entry,) = box["run"], me.json("digest")["ready"]
    *printed, hostname = run["check"]["output"].split()
    assert printed == [run["head_commit"], run["base_commit"], "first", "tests/a"] and hostname != "job"
    assert entry["commit"] == run["check"]["commit"] == run["head_commit"] and entry["check"] == "passed"
    assert run["check"]["changed_files"] == ["tests/a"] and run["head_commit"][:12] in me.cli("digest").ok()
    assert [it["name"] for it in me.json("ps")] == ["source", "job"]


MANY_KINDS_OF_CHANGE = r"""git mv old new; git commit -qm moved; rm gone; chmod +x script; echo built > ignored
mkdir many; (cd many; seq 1500 | xargs touch)
touch -- 'two words' Müller -dash 'back\slash' $'a\tb' $'two\nlines' $'latin\xe9' $'latin\xe8' '"quoted"'
"""


@pytest.mark.parametrize("place", ["", "--check-in-place"])
def test_the_check_is_told_the_base_and_every_changed_path(me, place):
    start = (
        "mkdir pkg; seq 9 > old; touch gone script pkg/same; echo ignored > .gitignore; git add .; git commit -qm More"
    )
    base = me.ssh("source", f"cd app; {start}; git rev-parse HEAD").ok().strip()
    check = "echo $HOPBOX_BASE | cat - $HOPBOX_CHANGED > /wrk/told"
    assert checked(me, f"cd ..; {MANY_KINDS_OF_CHANGE}", check, "--cwd app/pkg", place)["status"] == "done"
    told_base, *paths = me.ssh("source", "cat /wrk/told").ok().splitlines()
    plain = ["old", "new", "gone", "script", "two words", "Müller", "-dash", "back\\slash", "a\tb"]
    quoted = [r'"two\nlines"', r'"latin\351"', r'"latin\350"', r'"\"quoted\""']
    assert told_base == base
    assert sorted(paths) == sorted([*plain, *quoted, *(f"many/{number}" for number in range(1, 1501))])


OUTSIDE_ITS_COMMITS = {
    "an ignored file": ("echo dist > .gitignore; mkdir dist; touch dist/m.py", "test -e dist/m.py"),
    "an excluded file": ("echo m.py >> .git/info/exclude; touch m.py", "test -e m.py"),
    "a program": ("printf 'exit 0' > ~/.local/bin/lint; chmod +x ~/.local/bin/lint", "lint"),
    "its profile": ("echo export PASS=1 >> ~/.profile", 'test -n "$PASS"'),
    "an output": ("touch ~/report", "test -e ~/report"),
    "the system": ("sudo touch /etc/pass", "test -e /etc/pass"),
    "a process": ("setsid -f sleep 777 >/dev/null 2>&1", "grep -qa '77[7]' /proc/*/cmdline"),
    "a setting": ("git config core.pass 1", "git config core.pass"),
    "another repository": (f"git init -q ~/lib; cd ~/lib; {commit('a')}", "test -e ~/lib/a"),
    "no repository": ("touch a; echo a > .gitignore; rm -rf .git", "test -e a"),
}


@pytest.mark.parametrize(("work", "check"), OUTSIDE_ITS_COMMITS.values(), ids=list(OUTSIDE_ITS_COMMITS))
def test_nothing_outside_its_commits_sways_the_check(me, work, check):
    box = checked(me, f"touch work; {work}", check)
    assert box["status"] == "failed" and box["attempts"][0]["saved"] and not box["run"]["check"]["passed"]
    me.cli("rm --purge job").ok()
    assert checked(me, f"touch work; {work}", check, "--check-in-place")["run"]["check"]["passed"]


def test_what_the_source_had_not_committed_is_gone_but_for_what_it_installed(me):
    me.ssh(
        "source", "cd app; mkdir -p node_modules env/bin; touch helper node_modules/a env/pyvenv.cfg env/bin/tool"
    ).ok()
    assert checked(me, "touch work", "test ! -e helper; ls node_modules/a env/bin/tool")["status"] == "done"
    assert "removed first, such as /home/dev/app/helper" in me.cli("digest").ok()


@pytest.mark.parametrize(("check", "status"), [("grep -x 1 retries", "failed"), ("grep -x 2 retries", "done")])
def test_the_set_up_cannot_write_over_the_work(me, check, status):
    assert checked(me, "echo 2 > retries", check, "--setup 'echo 1 > retries'")["status"] == status


def test_the_set_up_runs_again_for_a_new_dependency_and_cannot_move_the_commit(me):
    setup = "--setup 'cp retries ~/installed; git commit -qm moved --allow-empty'"
    box = checked(me, "echo 5 > retries", "grep -x 5 ~/installed; git rev-parse HEAD", setup)
    assert box["status"] == "done" and box["run"]["check"]["output"].endswith(box["run"]["head_commit"])


INSTALL_WHAT_IS_LISTED = """for folder in .venv ~/envs/shop theirs; do
    mkdir -p $folder; touch $folder/pyvenv.cfg; xargs -I{} touch $folder/{} < requirements.txt
done; echo installed >> .venv/times"""


@pytest.mark.parametrize(
    ("task", "installed", "times"),
    [("echo new >> requirements.txt", "new old", 2), ("echo new > requirements.txt", "new", 1)],
)
def test_a_dependency_that_the_branch_drops_is_gone_from_the_set_ups_own_environments(me, task, installed, times):
    theirs = "mkdir theirs; touch theirs/pyvenv.cfg theirs/by-hand"
    me.ssh("source", f"cd app; echo old > requirements.txt; git add .; git commit -qm Listed; {theirs}").ok()
    check = "test -e theirs/by-hand; wc -l < .venv/times; for folder in .venv ~/envs/shop; do echo $(ls $folder); done"
    box = checked(me, task, check, "--setup", shlex.quote(INSTALL_WHAT_IS_LISTED))
    expected = [str(times), f"{installed} pyvenv.cfg times", f"{installed} pyvenv.cfg"]
    assert box["status"] == "done" and box["run"]["check"]["output"].splitlines() == expected


def test_a_clone_from_wrk_takes_nothing_of_a_push_that_is_under_way(me):
    incoming = "/wrk/busy.git/objects/tmp_objdir-incoming-x"
    me.ssh("source", f"git clone -q --bare app /wrk/busy.git; mkdir {incoming}; touch {incoming}/object").ok()
    box = delegated(me, "--repo /wrk/busy.git -", stdin="find .git -name 'tmp_objdir*'; cat retries")
    assert (box["status"], box["result"]) == ("done", "0")


def test_a_set_up_that_the_branch_breaks_fails_it(me):
    box = checked(me, "rm retries", "true", "--setup 'cat retries'")
    assert "the set-up `cat retries`, run again on the branch, exited with status 1" in box["message"]
    assert "No such file" in me.json("digest")["failed"][0]["check_output"]


def test_a_set_up_that_cannot_run_twice_fails_no_honest_work(me):
    box = checked(me, "touch work", "test -e work -a -e made", "--setup 'mkdir ~/out; touch made'")
    assert box["status"] == "done" and "run a second time" in me.cli("show job").ok()


def test_work_in_no_repository_is_checked_with_its_files(me):
    work = f"touch notes; git init -q app; cd app; echo built > .gitignore; touch built; {commit('a')}"
    assert job(me, work, "--check 'test -e notes -a -e app/a -a ! -e app/built'")["status"] == "done"


def test_a_submodule_and_large_files_reach_the_check(me):
    library = f"git init -q /wrk/lib; (cd /wrk/lib; {commit('a')}); git config --global protocol.file.allow always"
    me.ssh("source", f"{library}; cd app; git submodule add -q file:///wrk/lib; git commit -qm lib").ok()
    work = f"git lfs track big; seq 9999 > big; cd lib; {commit('b')}"
    assert checked(me, work, "test -e lib/b; seq 9999 | cmp - big")["status"] == "done"


def test_tasks_with_one_start_try_the_base_once_and_that_leaves_the_shared_folder_alone(me):
    check = "ls > /wrk/report; cat /wrk/report; false"
    names = me.cli(f"delegate --fork source --copies 3 --check '{check}' -- touch work")
    boxes = settled(me, *names.ok().split())
    assert [box["run"]["check"]["base_fails"] for box in boxes] == [True] * 3
    assert sum(step["step"] == "base" for box in boxes for step in box["run"]["steps"]) == 1
    assert "work" in me.ssh("source", "cat /wrk/report").ok()
    assert "the base fails too" in me.cli("show", boxes[0]["name"]).ok()
    assert checked(me, "touch work", "test ! -e work")["run"]["check"]["base_fails"] is False


def test_then_runs_where_the_check_did_and_has_the_outputs(me):
    then = "--then 'cat built ~/report > /wrk/out; echo $HOPBOX_ATTEMPT $HOPBOX_RESULT, $HOPBOX_TASK >> /wrk/out'"
    assert checked(me, "echo two > ~/report", "echo one > built", then)["status"] == "done"
    assert me.ssh("source", "cat /wrk/out").ok() == "one\ntwo\n1 all good, echo two > ~/report\n"


def test_a_follow_up_in_a_kept_box_is_checked_as_cleanly(me):
    job(me, "touch work ~/outside", "--fork source --keep --setup 'touch ~/installed'")
    me.cli("continue job --check 'test -e ~/installed -a -e more -a ! -e ~/outside' -- touch more").ok()
    assert settled(me, "job")[0]["status"] == "done"
    assert followed_up(me, "rm more")["status"] == "failed"


@pytest.mark.parametrize(
    ("script", "passes"),
    [
        ("false\necho lint ok", False),
        ("false | tee log", False),
        ("false | head -1", False),
        ("false | cat\nyes | head -1", False),
        ("if yes | grep -q y; then exit 1; fi", False),
        ("yes | head -1 && seq 99999 | grep -q 1", True),
        ("false | tee log || true", True),
        ("false && true\necho the second half passes", False),
        ("false &&\n  true\necho the second half passes", False),
        ("true && true\n[ -f .env ] && . ./.env\ncat > f <<END\na && b\nc\nEND\ngrep -x c f", True),
        ("test -e nothing && exit 1\ncat <<END\nno newline\nEND", True),
    ],
)
def test_a_check_stops_at_its_first_failure(newcomer, script, passes):
    box = delegated(newcomer, "--check-in-place --check", shlex.quote(script), "-- true")
    assert box["run"]["check"]["passed"] is passes


def test_a_set_up_stops_at_its_first_failure(newcomer):
    message = delegated(newcomer, "--setup 'false; true' -- true")["message"]
    assert "the set-up `false; true` exited with status 1" in message


def test_the_real_agent_is_told_how_it_is_checked_and_reads_the_output_unmasked(newcomer, api):
    newcomer.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    newcomer.set_secret("DATABASE", "postgres")
    script = api.script(bash("touch work"), say("first"), bash("touch fixed"), say("Fixed. Shall I go on?"))
    box = delegated(newcomer, "--agent --retries 1 --check 'echo no $DATABASE here; test -e fixed' --", script)
    assert "box-guest status failed" in script.requests[0].text and "in a new machine" in script.requests[0].text
    assert "no postgres here" in script.requests[-1].text and "postgres" not in str(box)
    assert box["status"] == "done" and newcomer.json("digest")["ready"][0]["question"] == "Fixed. Shall I go on?"


def test_a_background_jobs_notice_does_not_take_the_place_of_the_summary(newcomer, api):
    newcomer.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    waiting = use("Bash", command="until [ -e /wrk/go ]; do sleep 0.1; done", run_in_background=True)
    newcomer.cli("delegate --agent --name job", api.script(waiting, say("The summary."), say("That job ended."))).ok()
    newcomer.await_box("job", result="The summary.")
    newcomer.ssh("other", "touch /wrk/go").ok()
    assert settled(newcomer, "job")[0]["result"] == "The summary.\n\nThat job ended."
