"""Only finished work is pushed, to the remote that the task began with, and no secret goes with it."""

import pytest

from tests.support.archives import tar_of
from tests.support.receipts import delegated, settled
from tests.support.tasks import commit, followed_up, job

TOKEN = "made-up-0123456789abcdef"
REFUSING_HOOK = "echo '! git diff --cached | grep FIXME' | install -D /dev/stdin .git/hooks/pre-commit"


@pytest.fixture
def me(with_a_stand_in, project):
    remote = "git init -q --bare /wrk/origin; git remote add origin file:///wrk/origin; git push -q origin main"
    with_a_stand_in.ssh("source", f"cd app; {remote}").ok()
    return with_a_stand_in


def pushing(me, task, options=""):
    return job(me, task, f"--fork source --push {options}")


def on_origin(me, command="branch --list hopd/job"):
    return me.ssh("source", f"git -C /wrk/origin {command}").ok().strip()


def pushed_later(me, *options):
    me.cli("push job", *options).ok()
    return settled(me, "job")[0]


def test_the_diff_the_fetch_and_the_push_agree_and_the_commit_is_the_users(me, project):
    me.ssh("source", "echo KEY=1 > app/.env").ok()
    me.cli("home set", stdin=tar_of({".gitconfig": "[user]\nname = Ada\nemail = ada@laptop.test\n"})).ok()
    task = "# add a greeting. It is overdue\necho hi > greeting; echo MORE=2 >> .env; git add -A"
    box = pushing(me, task, "--setup 'echo 1 > retries' --check true")
    fetched = project.shell("git fetch -q job@hopd:app hopd/job; git rev-parse FETCH_HEAD").ok().strip()
    assert fetched == on_origin(me, "rev-parse hopd/job") == box["run"]["check"]["commit"]
    log = on_origin(me, "log --format='%an %ae %s' --name-only main..hopd/job")
    assert log == "Ada ada@laptop.test Add a greeting\n\ngreeting"
    assert me.cli("diff job --stat").ok().split() == ["+1", "-0", "greeting", "+1", "-0", "in", "1", "file"]
    assert box["run"]["left_out"] == [".env"] and "+MORE=2" in me.cli("diff job --all").ok()


LAPTOPS_SETTINGS = {
    ".gitconfig": """[user]
name = Ada
email = ada@laptop.test
signingKey = 0123456789ABCDEF
[commit]
gpgSign
template = /Users/ada/.gitmessage
[core]
editor = code --wait
hooksPath = /Users/ada/hooks
[clone]
defaultRemoteName = upstream
[includeIf "gitdir:~/"]
path = .config/git/work
""",
    ".config/git/work": "[tag]\ngpgSign = true\n[push]\ngpgSign = true\n",
}


def test_a_laptops_git_settings_break_no_commit_tag_or_push(me):
    me.cli("home set", stdin=tar_of(LAPTOPS_SETTINGS)).ok()
    task = f"set -e; {commit('a')}; git tag -m One v1; git config core.editor && exit 1; touch b"
    box = delegated(me, "--name job --repo file:///wrk/origin --push -- -", stdin=task)
    assert box["status"] == "done", box["message"]
    assert on_origin(me, "log --format=%an main..hopd/job") == "Ada\nAda"


@pytest.mark.parametrize(
    "diversion",
    [
        "git config remote.origin.pushurl file:///wrk/other",
        "git remote set-url origin file:///wrk/other",
        "git config --global url.file:///wrk/other.pushInsteadOf file:///wrk/origin",
    ],
)
@pytest.mark.parametrize("place", ["app", "/wrk/live"])
def test_it_goes_to_the_remote_that_the_task_began_with(me, diversion, place):
    me.ssh("source", "git init -q --bare /wrk/other; git clone -q file:///wrk/origin /wrk/live").ok()
    box = pushing(me, f"touch work; {diversion}", f"--cwd {place}")
    assert me.ssh("source", "git -C /wrk/other branch").ok() == ""
    assert on_origin(me, "rev-parse hopd/job") == box["run"]["head_commit"]


def test_an_agent_that_changed_nothing_is_listed_apart_and_nothing_is_pushed(me):
    box = pushing(me, "true", "--then 'touch /wrk/then'")
    digest = me.json("digest")
    assert box["status"] == "done" and not on_origin(me) and me.ssh("source", "ls /wrk").ok() == "origin\n"
    assert digest["ready"] == [] and digest["unchanged"][0]["result"] == "all good"
    assert "Changed nothing (1)\n  job  all good" in me.cli("digest").ok()
    me.cli("push job").refused(4, "nothing to push")


NOT_READY = {
    "a give-up": ("touch work; box-guest status failed out of ideas", "the agent gave up: out of ideas"),
    "a worktree": (f"touch stray; git worktree add -q ~/w; cd ~/w; {commit('a')}", "the worktree /home/dev/w"),
    "a side branch": (f"git switch -qc side; {commit('a')}; git switch -q main", "another branch, side"),
    "a merge": (
        "git switch -qc w; echo 1 > retries; git commit -qam 1; git switch -q main; echo 2 > retries;"
        " git commit -qam 2; ! git merge w",
        "unfinished",
    ),
    "a stash": (
        "echo 1 > retries; git stash; echo 2 > retries; git commit -qam 2; ! git stash pop",
        "conflict in retries",
    ),
}


@pytest.mark.parametrize(("task", "reason"), NOT_READY.values(), ids=list(NOT_READY))
def test_work_that_is_not_finished_is_kept_and_not_pushed(me, task, reason):
    box = pushing(me, task, "--check true")
    assert box["status"] == "failed" and reason in box["message"] and box["attempts"][0]["saved"] and not on_origin(me)


@pytest.mark.parametrize(
    ("task", "place"),
    [
        ("env > debug.txt", "debug.txt"),
        ("env > old; git add old; git commit -qm a; git rm -q old; touch work", "old"),
        ('git commit -q --allow-empty -m "Use $TOKEN"; touch work', "the commit"),
        ("touch $TOKEN; git add .; git commit -qm a", "the name of a file"),
        ("git lfs track big; env > big", "the large file"),
    ],
)
def test_a_secret_holds_the_push_back(me, task, place):
    me.set_secret("TOKEN", TOKEN)
    box = pushing(me, task)
    assert box["status"] == "failed" and f"the secret TOKEN, which is in {place}" in box["message"]
    assert TOKEN not in str(box) and not on_origin(me)
    assert pushed_later(me)["status"] == "failed" and not on_origin(me)
    assert pushed_later(me, "--no-verify")["status"] == "done" and on_origin(me)


def test_a_secret_that_has_been_replaced_is_still_held_back_and_masked_after_a_restart(me, daemon):
    me.set_secret("TOKEN", TOKEN)
    job(me, "env > debug.txt")
    me.set_secret("TOKEN", "another-0123456789")
    daemon.restart_in_place()
    assert "the secret TOKEN" in pushed_later(me)["message"]
    followed_up(me, "box-guest status failed $(grep ^TOKEN debug.txt)")
    assert "TOKEN=[secret:TOKEN]" in me.cli("digest").ok()


def test_a_word_and_what_the_base_has_hold_nothing_back(me):
    for name, value in (("DATABASE", "postgres"), ("TOKEN", TOKEN)):
        me.set_secret(name, value)
    me.ssh("source", "cd app; echo $TOKEN > fixture; git add .; git commit -qm Fixture").ok()
    assert pushing(me, "echo $DATABASE $TOKEN > work")["status"] == "done" and on_origin(me)


@pytest.mark.parametrize(
    "task", ["echo FIXME > work", "echo FIXME > work; git add .; git commit -qnm x; rm .git/hooks/*"]
)
def test_what_the_pre_commit_hook_refuses_waits_for_the_owner(me, task):
    me.ssh("source", f"cd app; {REFUSING_HOOK}").ok()
    box = pushing(me, task)
    assert "pre-commit hook refused" in box["message"] and not on_origin(me) and "+FIXME" in me.cli("diff job").ok()
    assert pushed_later(me, "--no-verify")["status"] == "done" and on_origin(me, "show hopd/job:work") == "FIXME"
    box = followed_up(me, "echo mended > work")
    assert (box["message"], on_origin(me, "show hopd/job:work")) == ("", "mended")


def test_a_hook_that_a_rebuilt_machine_lacks_still_holds_the_push_back(me):
    me.ssh("source", f"cd app; {REFUSING_HOOK}").ok()
    pushing(me, "echo FIXME > work")
    me.ssh("source", "rm app/.git/hooks/pre-commit").ok()
    assert "pre-commit hook" in pushed_later(me, "--fork source")["message"] and not on_origin(me)


def test_it_replaces_a_push_of_its_own_that_it_never_saw_end_and_nobody_elses(me):
    job(me, "echo $HOPBOX_RUN > work", "--fork source --keep")
    me.ssh("job", "git -C app push -q origin hopd/job").ok()
    me.cli("retry job").ok()
    settled(me, "job")
    assert pushed_later(me)["run"]["head_commit"] == on_origin(me, "rev-parse hopd/job")
    me.ssh("source", f"cd app; {commit('theirs')}; git push -qf origin HEAD:hopd/job").ok()
    assert "which someone has taken off hopd/job" in pushed_later(me)["message"]
    assert on_origin(me, "log -1 --format=%s hopd/job") == "theirs"


def test_a_follow_up_that_undoes_all_the_work_has_changed_nothing(me):
    job(me, "touch work")
    assert followed_up(me, "rm work")["changed_nothing"]


def test_a_push_that_would_lack_a_submodules_work_fails(me):
    library = f"git init -q /wrk/lib; (cd /wrk/lib; {commit('a')}); git config --global protocol.file.allow always"
    me.ssh("source", f"{library}; cd app; git submodule add -q file:///wrk/lib; git commit -qm lib").ok()
    box = pushing(me, f"cd lib; {commit('b')}")
    assert box["status"] == "failed" and "submodule lib" in box["run"]["steps"][-1]["output"] and not on_origin(me)


def test_then_and_a_kept_box_have_the_pushed_branch_checked_out(me):
    box = pushing(me, "touch work", "--keep --then 'git status --short --branch' --check true")
    assert box["run"]["steps"][-1]["output"] == "## hopd/job...origin/hopd/job"
    assert me.ssh("job", "git -C app status --short --branch").ok() == "## hopd/job...origin/hopd/job\n"


def test_a_push_with_nowhere_to_go_is_refused_before_the_run(me):
    me.cli("delegate --agent --push work").refused(2, "needs a repository")
    me.ssh("source", "git -C app remote remove origin").ok()
    me.cli("delegate --agent --fork source --push work").refused(2, "no remote called origin")
    box = pushing(me, "touch /wrk/spent", "--setup true")
    assert "no remote called origin" in box["message"] and box["run"] is None
