"""Opening a pull request and following it, against the forge in memory."""

import pytest

from hopd.fleet.following.news import mentions
from hopd.forges.errors import ForgeDownError, RateLimitedError
from hopd.forges.protocol import Verdict
from tests.support.fakes.folder import ORIGIN
from tests.support.fakes.forge_work import (
    LONG_ENOUGH,
    ON_THE_FORGE,
    prompts_of,
    push_as_a_reviewer,
    replies_on,
    store_the_token,
)
from tests.support.forges.world import TOKEN
from tests.support.receipts import COST, delegated, settled

BREAK = "\N{ZERO WIDTH SPACE}"


@pytest.fixture
def stage(me, daemon):
    store_the_token(me)
    return daemon.host.origin


@pytest.fixture
def job(me, stage):
    return delegated(me, ON_THE_FORGE, "--name job --pr --pr-rounds 2 --check true -- touch work")


def ask_for_changes(stage, text, author="writer", number=1):
    stage.review(author, number, Verdict.CHANGES_REQUESTED, text)


def test_a_ready_task_opens_one_pull_request_that_says_what_was_checked(me, stage):
    stage.push("release")
    me.set_secret("KEY", "a-made-up-secret")
    options = "--name job --pr --pr-draft --pr-base release --pr-reviewer writer --pr-reviewer nosuch --check true"
    task = "mend the retry. It is flaky\ntouch work; model; say /close, @writer fixes #3 with a-made-up-secret"
    box = delegated(me, ON_THE_FORGE, options, "-- -", stdin=task)
    (pull,) = stage.pulls
    assert (pull.title, pull.branch, pull.base) == ("Mend the retry", "hopd/job", "release")
    assert pull.is_draft and pull.reviewers == ["writer"]
    assert f"passed on the commit {box['run']['head_commit']}, in a clean machine" in pull.body and "$0.00" in pull.body
    assert f"@{BREAK}writer fixes #{BREAK}3 with [secret:KEY]" in pull.body and "a-made-up-secret" not in pull.body
    shown = box["run"]["pull_request"]
    assert (shown["url"], shown["number"], shown["state"]) == (f"{ORIGIN}/pull/1", 1, "open")
    assert "nosuch could not be asked" in shown["notices"][0]
    assert "1 open" in me.cli("ps").ok() and f"pull request 1 is open: {ORIGIN}/pull/1" in me.cli("digest").ok()


@pytest.mark.parametrize("task", ["--check false -- touch work", "touch work; exit 1", "say nothing to do"])
def test_a_task_that_is_not_ready_opens_none(me, stage, task):
    delegated(me, ON_THE_FORGE, "--name job --pr", task)
    assert me.cli("push job --pr").status == 4 and stage.pulls == []


@pytest.mark.parametrize(
    ("words", "status", "phrase"),
    [
        ("--repo https://gitlab.com/me/app --pr", 4, "forge set gitlab.com"),
        (f"--repo {ORIGIN} --pr-draft", 2, "add --pr"),
        (f"--repo {ORIGIN} --pr --pr-reviewer @writer", 2, "without @"),
        (f"--repo {ORIGIN} --on-pr 9", 2, "names no pull request"),
        (f"--repo {ORIGIN} --on-pr 1", 4, "from a fork"),
        (f"--repo {ORIGIN} --on-pr 2", 4, "is closed"),
        (f"--repo {ORIGIN} --on-pr 2 --ref main", 2, "leave out --ref"),
        ("--on-pr 1", 2, "--project or --repo"),
    ],
)
def test_a_mistake_starts_nothing(me, stage, words, status, phrase):
    stage.open_from_fork("theirs")
    stage.push("old")
    stage.close(stage.add("writer", "Old", "", branch="old").number)
    me.cli("delegate", words, "true").refused(status, phrase)
    assert me.json("ps") == []


def test_a_box_cannot_have_the_daemon_use_the_forge(me, stage):
    me.cli("new lead --spawn 1").ok()
    me.as_parent("lead").cli(f"delegate --repo {ORIGIN} --pr true").refused(4, "cannot have pull requests")


def test_a_review_becomes_one_follow_up_and_one_reply(me, daemon, stage, job):
    stage.review("writer", 1, Verdict.CHANGES_REQUESTED, "touch second; say Done @writer", [("work", 3, "Rename it")])
    daemon.sleep(2 * LONG_ENOUGH)
    first, second = me.json("show job")["attempts"]
    assert "On work, line 3:\nRename it" in second["prompt"] and second["conversation"] == first["conversation"]
    assert stage.branches["hopd/job"] == second["head_commit"] != first["head_commit"]
    (reply,) = replies_on(stage)
    assert second["head_commit"] in reply and f"> Done @{BREAK}writer" in reply and len(stage.pulls) == 1


def test_only_writers_steer_and_the_tokens_own_account_is_one(me, daemon, stage, job):
    ask_for_changes(stage, "stranger-words", "stranger")
    stage.comment("reader", 1, "@me reader-words")
    stage.comment("writer", 1, "Looks fine to me")
    stage.review("writer", 1, Verdict.COMMENTED, "A remark")
    daemon.sleep(LONG_ENOUGH)
    assert len(prompts_of(me, "job")) == 1
    notices = "\n".join(me.json("show job")["pull_request"]["notices"])
    assert "stranger cannot write" in notices and "neither asks for changes nor mentions @me" in notices
    stage.comment("me", 1, "@ME owner-words <!-- hidden-words -->")
    daemon.sleep(2 * LONG_ENOUGH)
    _, prompt = prompts_of(me, "job")
    assert "owner-words" in prompt and not any(f"{who}-words" in prompt for who in ("stranger", "reader", "hidden"))


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        *((text, True) for text in ("@me", "hi @Me.", "(@me)", "> old\n@me, new")),
        *((text, False) for text in ("@meg", "@me-too", "a@me.org", "@me/team", "> @me", "`@me`", "```\n@me\n```")),
    ],
)
def test_what_counts_as_a_mention(text, counts):
    assert mentions(text, "me") == counts


def test_a_failed_job_costs_a_round_unless_it_fails_on_the_base(me, daemon, stage, job):
    commit = job["run"]["head_commit"]
    for failing in (commit, stage.branches["main"]):
        stage.report(failing, "lint", "failure", ["old fault"])
    daemon.sleep(LONG_ENOUGH)
    assert len(prompts_of(me, "job")) == 1 and "the job lint fails on main too" in me.cli("digest").ok()
    stage.report(commit, "slow", "pending")
    stage.report(commit, "unit", "failure", ["AssertionError: 1 != 2"])
    daemon.sleep(LONG_ENOUGH)
    assert len(prompts_of(me, "job")) == 1
    stage.report(commit, "slow", "failure", ["too slow"])
    daemon.sleep(2 * LONG_ENOUGH)
    _, prompt = prompts_of(me, "job")
    assert "AssertionError: 1 != 2" in prompt and "too slow" in prompt and "old fault" not in prompt


def test_a_conflict_with_the_base_is_one_follow_up(me, daemon, stage, job):
    stage.make_conflict("hopd/job")
    daemon.sleep(3 * LONG_ENOUGH)
    _, prompt = prompts_of(me, "job")
    assert "git merge origin/main" in prompt


def test_a_conflict_or_a_failed_job_that_a_follow_up_leaves_is_named_while_it_lasts(me, daemon, stage):
    job = delegated(me, ON_THE_FORGE, "--name job --pr --pr-rounds 3 --check true -- touch work")
    stage.make_conflict("hopd/job")
    stage.report(job["run"]["head_commit"], "unit", "failure", ["AssertionError"])
    daemon.sleep(4 * LONG_ENOUGH)
    assert me.json("show job")["run"]["head_commit"] == job["run"]["head_commit"]
    assert replies_on(stage)[-1].startswith("The agent has changed nothing.\n\nThe branch still conflicts")
    for shown in (me.cli("digest").ok(), me.cli("show job").ok()):
        assert "its pull request conflicts with main" in shown and "CI fails on its pull request, in unit" in shown

    stage.conflicting.clear()
    ask_for_changes(stage, "touch mended")
    daemon.sleep(3 * LONG_ENOUGH)
    assert me.box("job")["pull_request"]["notices"] == [] and "passed on the commit" in replies_on(stage)[-1]


@pytest.mark.parametrize(("answer", "attempts"), [("1", 4), ("2", 3)])
def test_the_owner_is_asked_after_the_rounds(me, daemon, stage, job, answer, attempts):
    for number in range(3):
        ask_for_changes(stage, f"touch round{number}")
        daemon.sleep(LONG_ENOUGH)
    (ask,) = me.json("asks")
    assert ask["options"] == ["allow 2 more", "stop following it"] and me.box("job")["status"] == "needs-you"
    daemon.kill()
    daemon.start()
    me.cli("answer", ask["id"], answer).ok()
    daemon.sleep(LONG_ENOUGH)
    assert len(prompts_of(me, "job")) == attempts and me.json("asks") == []
    assert me.box("job")["pull_request"]["is_followed"] == (answer == "1")


def test_the_owner_is_asked_when_the_budget_is_spent(me, daemon, stage):
    delegated(me, ON_THE_FORGE, f"--name job --pr --max-cost {COST:f} touch work; model")
    ask_for_changes(stage, "model")
    me.await_ask("used up its budget")
    assert len(daemon.model_requests) == 1


@pytest.mark.parametrize("ending", ["merge", "close"])
def test_following_ends_with_the_pull_request(me, daemon, stage, job, ending):
    getattr(stage, ending)(1)
    ask_for_changes(stage, "touch late")
    daemon.sleep(LONG_ENOUGH)
    calls = len(daemon.forges.calls)
    daemon.sleep(LONG_ENOUGH)
    assert me.box("job")["pull_request"]["state"] == f"{ending}d" and len(daemon.forges.calls) == calls
    me.cli("continue job touch more").ok()
    assert settled(me, "job")[0]["pull_request"]["number"] == 2 and len(prompts_of(me, "job")) == 2


def test_a_round_that_ends_after_the_merge_opens_no_other(me, daemon, stage, job):
    ask_for_changes(stage, "sleep 100; touch late")
    me.eventually(lambda: me.box("job")["status"] == "working", "the round begin")
    stage.merge(1)
    assert "pull request 1 has been merged" in settled(me, "job")[0]["message"]
    assert len(stage.pulls) == len(daemon.host.pushes) == 1


def test_a_stopped_or_removed_task_is_not_followed_up(me, daemon, stage, job):
    ask_for_changes(stage, "sleep 1000")
    me.eventually(lambda: me.box("job")["state"] == "running", "the round begin")
    me.cli("stop job").ok()
    ask_for_changes(stage, "touch second")
    daemon.sleep(LONG_ENOUGH)
    assert len(prompts_of(me, "job")) == 2 and "was stopped, so nothing was pushed" in replies_on(stage)[0]
    assert "news waits: the task was stopped" in me.cli("digest").ok()
    me.cli("continue job touch again").ok()
    daemon.sleep(LONG_ENOUGH)
    assert "touch second" in prompts_of(me, "job")[3] and "news waits" not in me.cli("show job").ok()
    me.cli("rm job").ok()
    ask_for_changes(stage, "touch third")
    daemon.sleep(LONG_ENOUGH)
    me.cli("trash restore job").ok()
    me.eventually(lambda: me.json("asks"), "the news be read")


def test_a_follow_up_starts_from_a_reviewers_commit_even_one_pushed_in_mid_run(me, daemon, stage, job):
    push_as_a_reviewer(daemon.host, "hopd/job", first="1\n")
    ask_for_changes(stage, "cat first > seen; sleep 100")
    me.eventually(lambda: daemon.host.tasks_run[-1].startswith("Address"), "the round begin")
    push_as_a_reviewer(daemon.host, "hopd/job", second="2\n")
    daemon.sleep(2 * LONG_ENOUGH)
    assert daemon.host.commits[stage.branches["hopd/job"]].keys() == {"work", "first", "seen", "second"}
    assert [attempt["status"] for attempt in me.json("show job")["attempts"]] == ["done", "failed", "done"]


def test_on_pr_works_on_someone_elses_branch_and_takes_old_reviews_as_history(me, daemon, stage):
    push_as_a_reviewer(daemon.host, "feature", theirs="1\n")
    stage.add("writer", "A feature", "", branch="feature")
    ask_for_changes(stage, "old-words")
    daemon.sleep(2)
    box = delegated(me, ON_THE_FORGE, "--name job --on-pr 1 cat theirs > ours")
    assert (box["run"]["pushed_branch"], stage.branches["feature"]) == ("feature", box["run"]["head_commit"])
    ask_for_changes(stage, "new-words")
    daemon.sleep(LONG_ENOUGH)
    _, prompt = prompts_of(me, "job")
    assert "new-words" in prompt and "old-words" not in prompt and (len(stage.pulls), len(replies_on(stage))) == (1, 2)


def test_a_schedule_adds_to_its_open_pull_request_even_after_a_purge(me, daemon, stage):
    file = f'[[task]]\nkey = "deps"\nrepo = "{ORIGIN}"\npr = true\ntask = "touch $HOPBOX_RUN"'
    me.cli("schedule set nightly --every 24h", stdin=file).ok()

    def night():
        (box,) = settled(me, me.json("schedule run nightly")[0]["name"])
        me.cli("rm --purge", box["name"]).ok()
        daemon.sleep(LONG_ENOUGH)
        return box["pull_request"]["number"], box["run"]["pushed_branch"]

    assert night() == night()
    stage.merge(1)
    assert night()[0] == 2


def test_push_opens_pull_requests_for_a_label_and_continue_takes_one_too(me, stage):
    for name, task in (("good", "touch work"), ("bad", "touch work; exit 1")):
        delegated(me, ON_THE_FORGE, f"--name {name} --label night=1", task)
    pushed = me.cli("push --label night=1 --pr")
    assert pushed.ok() == "good\n" and "passing over bad" in pushed.err
    assert settled(me, "good")[0]["pull_request"]["number"] == 1
    assert me.cli("continue --label night=1 touch more").ok() == "good\nbad\n"
    assert settled(me, "good", "bad")[0]["run"]["head_commit"] == stage.branches["hopd/good"] and len(stage.pulls) == 1
    me.cli("continue good --label night=1 more").refused(2, "name a box, or give")
    me.cli("continue").refused(2, "needs BOX")


@pytest.mark.parametrize("trouble", ["down", "rate_limited", "token_refused"])
def test_a_forge_that_cannot_be_used_delays_the_work_and_says_so(me, daemon, stage, trouble):
    me.cli("delegate", ON_THE_FORGE, "--name job --pr sleep 10; touch work").ok()
    me.await_box("job", state="running")
    failures = {"down": ForgeDownError("no answer"), "rate_limited": RateLimitedError("too many", 1)}
    daemon.forges.failure = failures.get(trouble)
    tokens = daemon.forges.world.tokens
    if trouble == "token_refused":
        tokens["a-made-up-successor"] = tokens.pop(TOKEN)
    daemon.sleep(LONG_ENOUGH)
    box = me.box("job")
    assert (box["status"], box["state"]) == ("working", "suspended") and "waiting for github.com" in box["message"]
    assert me.json("forge ls")[0]["last_failure"]["trouble"] == trouble
    assert "The forge github.com is failing" in me.cli("digest").ok() and not daemon.host.running
    daemon.forges.failure = None
    me.cli("forge set github.com", stdin=next(iter(tokens))).ok()
    assert settled(me, "job")[0]["pull_request"]["number"] == 1 and me.json("digest")["failing_forges"] == []


def test_a_task_that_waits_for_its_forge_can_be_stopped(me, daemon, stage):
    daemon.forges.failure = ForgeDownError("no answer")
    me.cli("delegate", ON_THE_FORGE, "--name job --pr touch work").ok()
    me.eventually(lambda: "waiting for github.com" in me.box("job")["message"], "the task wait")
    me.cli("stop job").ok()
    assert me.box("job")["status"] == "cancelled" and daemon.host.launches == []


def test_a_write_whose_answer_is_lost_is_not_made_twice(me, daemon, stage):
    daemon.forges.replies_to_lose |= {"open_pull_request", "post_comment"}
    delegated(me, ON_THE_FORGE, "--name job --pr touch work")
    ask_for_changes(stage, "touch second")
    daemon.sleep(2 * LONG_ENOUGH)
    assert not daemon.forges.replies_to_lose and (len(stage.pulls), len(replies_on(stage))) == (1, 1)


@pytest.mark.parametrize("step", [7, 11])
def test_with_a_kill_at_every_few_steps_there_is_one_task_one_pull_request_and_one_reply(me, daemon, stage, step):
    """Each daemon lives a few effects longer than the last, so that kills land all along the way."""
    me.cli("project set app", stdin=f'repo = "{ORIGIN}"\nissue_label = "agent"').ok()
    stage.label("writer", stage.open_issue("stranger", "Add work", "touch work"), "agent")
    daemon.kill()
    lifetime = kills = 0
    while not (stage.pulls and replies_on(stage, 2)):
        if daemon.is_dead:
            kills += 1
            lifetime += step
            daemon.kill_at = daemon.effects + lifetime
            daemon.start()
        daemon.sleep(1)
        if stage.pulls and not stage.pulls[0].reviews:
            stage.let_time_pass()
            ask_for_changes(stage, "touch second", number=2)
            lifetime = 0
    daemon.kill_at = None
    daemon.kill()
    daemon.start().sleep(LONG_ENOUGH)
    (box,) = me.json("ps")
    assert len(prompts_of(me, box["name"])) == 2 and box["status"] == "done"
    assert kills > 20 and (len(stage.pulls), len(replies_on(stage, 2))) == (1, 1)


def test_a_pull_request_is_told_when_its_owner_pushes_work_that_is_not_ready(me, daemon, stage):
    delegated(me, ON_THE_FORGE, "--name job --pr --check apart work broken -- touch work")
    ask_for_changes(stage, "touch broken")
    daemon.sleep(LONG_ENOUGH)
    me.cli("push job")
    daemon.sleep(LONG_ENOUGH)
    refused, pushed = replies_on(stage)
    assert "nothing was pushed" in refused and f"did not pass on the commit {stage.branches['hopd/job']}" in pushed
