"""Other people's commits on a task's branch, --after and merge, with real git."""

import pytest

from hopd.client import Hopd
from tests.support import stand_in
from tests.support.receipts import delegated, settled
from tests.support.sdk import address
from tests.support.tasks import commit, followed_up, job

# It runs the first paragraph of its task as a command, and settles a conflict by keeping both sides.
AGENT = f"""task=$({stand_in.READ_THE_TASK})
case $task in
    'Resolve the conflicts'*hard*) git merge --abort ;;
    'Resolve the conflicts'*) sed -i '/^[<=>]\\{{7\\}}/d' retries; git commit -qam Resolved ;;
    *) bash -ec "$(echo "$task" | sed '/^$/q')" ;;
esac >&2 && {stand_in.SUCCESS}"""
PUSHING = "--repo file:///wrk/origin --push"


@pytest.fixture
def me(with_a_stand_in, project):
    stand_in.install_everywhere(with_a_stand_in, AGENT)
    remote = "git init -q --bare /wrk/origin; git remote add origin file:///wrk/origin; git push -q origin main"
    with_a_stand_in.ssh("source", f"cd app; {remote}").ok()
    return with_a_stand_in


def on_origin(me, branch="hopd/job"):
    return me.ssh("source", f"git -C /wrk/origin log --topo-order --format=%s main..{branch}").ok().splitlines()


def review(me, command):
    me.ssh(
        "source", f"cd app; git fetch -q; git checkout -q origin/hopd/job; {command}; git push -qf origin HEAD:hopd/job"
    ).ok()


def test_a_follow_up_builds_on_a_reviewers_commit_and_never_drops_it(me):
    job(me, commit("first"), PUSHING)
    review(me, commit("theirs"))
    assert followed_up(me, f"test -e theirs; {commit('second')}")["run"]["pushed"]
    assert on_origin(me) == ["second", "theirs", "first"]
    assert "which someone else pushed" in followed_up(me, f"git reset -q --hard HEAD~2; {commit('other')}")["message"]
    assert on_origin(me) == ["second", "theirs", "first"]


def test_a_kept_box_merges_a_reviewers_commit_into_work_that_was_not_pushed(me):
    job(me, commit("first"), f"{PUSHING} --keep --check 'test ! -e broken'")
    assert followed_up(me, commit("broken"))["status"] == "failed"
    review(me, commit("theirs"))
    assert followed_up(me, "test -e theirs; git rm -q broken; git commit -qm mended")["run"]["pushed"]
    assert {"first", "broken", "theirs", "mended"} < set(on_origin(me))


def test_an_amend_a_deleted_branch_and_a_name_used_again_lose_nothing(me):
    job(me, f"{commit('first')}; git push -q origin HEAD:hopd/job; git commit -q --amend -m amended", PUSHING)
    assert on_origin(me) == ["amended"]
    me.ssh("source", "git -C /wrk/origin branch -qD hopd/job").ok()
    assert followed_up(me, commit("second"))["run"]["pushed"]
    me.cli("rm job").ok()
    assert job(me, commit("tonight"), PUSHING)["run"]["pushed_branch"] == "hopd/job-2"
    assert (on_origin(me), on_origin(me, "hopd/job-2")) == (["second", "amended"], ["tonight"])


def test_a_refused_push_gives_the_remotes_reason(me):
    me.ssh("source", "git -C /wrk/origin config receive.hideRefs refs/heads/hopd").ok()
    assert "deny updating a hidden ref" in job(me, commit("first"), PUSHING)["message"]


def test_later_tasks_and_follow_ups_have_what_an_earlier_one_added_to_a_lock_file(me):
    set_up = "--setup 'cat requirements.txt > ~/.installed || true'"
    job(me, "echo needed > requirements.txt", f"--fork source {set_up}")
    assert followed_up(me, "cp ~/.installed seen")["status"] == "done" and "+needed\n" in me.cli("diff job").ok()
    second = delegated(me, "--after job --check 'test -s seen'", "-", stdin="cat ~/.installed seen | tee both")
    assert (second["status"], second["result"]) == ("done", "needed\nneeded")
    assert [file["path"] for file in second["run"]["files"]] == ["both"]


def test_merge_resolves_a_conflict_and_leaves_out_what_fails_together(me, daemon, project):
    tasks = {
        "one": "echo 1 >> retries; echo 1 > hard; touch left",
        "two": "echo 2 >> retries",
        "three": "touch right",
        "four": "echo 4 > hard",
        "five": "touch five",
    }
    for name, task in tasks.items():
        check = "'test -e five'" if name == "five" else "'! test -e left -a -e right'"
        me.cli("delegate --agent --repo file:///wrk/origin --name", name, "--check", check, "-", stdin=task).ok()
    settled(me, *tasks)
    with Hopd(**address(daemon, me)) as hopd:
        hopd.merge(list(tasks), "night", push=True).wait()
    box = me.json("show night")
    assert {branch["name"]: branch["reason"] for branch in box["merged"] if branch["state"] != "merged"} == {
        "three": "fails the check with those before it",
        "four": "conflicts in hard, and the agent did not resolve that",
    }
    assert (box["status"], box["state"], box["run"]["pushed"]) == ("done", "archived", True), box["message"]
    fetched = project.shell("git fetch -q night@hopd:origin hopd/night; git rev-parse FETCH_HEAD").ok().strip()
    assert fetched == box["run"]["check"]["commit"] and "test -e five" in box["run"]["check"]["command"]
    assert project.shell("git show FETCH_HEAD:retries; git ls-tree --name-only FETCH_HEAD").ok().split() == [
        *("0", "1", "2"),
        *("five", "hard", "left", "retries"),
    ]


@pytest.mark.parametrize("rewrite", ["git reset -q --hard HEAD~", f"git reset -q --hard HEAD~; {commit('theirs')}"])
def test_what_a_reviewer_takes_off_the_branch_stays_off(me, rewrite):
    job(me, f"{commit('good')}; {commit('password')}", f"{PUSHING} --check 'test ! -e broken'")
    assert followed_up(me, f"{commit('unpushed')}; {commit('broken')}")["status"] == "failed"
    review(me, rewrite)
    me.cli("push job")
    assert "which someone has taken off hopd/job" in settled(me, "job")[0]["message"]
    assert followed_up(me, "test ! -e password; git reset -q --hard HEAD~")["run"]["pushed"]
    assert [subject for subject in on_origin(me) if subject != "theirs"] == ["unpushed", "good"]
    assert ("theirs" in on_origin(me)) == ("theirs" in rewrite)


def test_a_follow_up_to_a_retry_takes_in_the_reviewers_commit_again(me):
    job(me, commit("first"), PUSHING)
    review(me, commit("theirs"))
    followed_up(me, commit("second"))
    me.cli("retry job").ok()
    assert "which someone else pushed" in settled(me, "job")[0]["message"]
    assert followed_up(me, "test -e theirs")["run"]["pushed"]
    assert "theirs" in on_origin(me) and "second" not in on_origin(me)


def test_merge_and_after_take_a_branch_as_its_reviewer_left_it(me):
    job(me, f"{commit('good')}; {commit('bad')}", PUSHING)
    review(me, "git rm -q bad; git commit -qm mended")
    me.ssh("source", f"cd app; git checkout -q main; {commit('release')}; git push -q origin HEAD:refs/heads/rel").ok()
    delegated(me, "--name other --repo file:///wrk/origin --ref rel touch other")
    assert delegated(me, "--after job ls")["result"].split() == ["good", "retries"]
    me.cli("merge job other --name both").ok()
    settled(me, "both")
    box = me.json("show both")
    assert [file["path"] for file in box["run"]["files"]] == ["good"] and "starts from rel" in box["merged"][1][
        "reason"
    ]


def test_a_stacked_tasks_diff_is_its_own_after_the_first_is_squashed(me):
    job(me, commit("low"), PUSHING)
    delegated(me, "--name high --agent --after job touch high")
    squash = f"git merge -q --squash origin/hopd/job; git commit -qm Squashed; {commit('unrelated')}"
    me.ssh("source", f"cd app; git fetch -q; {squash}; git push -q origin main").ok()
    me.cli("continue high -", stdin="git fetch -q; git merge -q --no-edit origin/main").ok()
    settled(me, "high")
    assert [file["path"] for file in me.json("show high")["run"]["files"]] == ["high"]
