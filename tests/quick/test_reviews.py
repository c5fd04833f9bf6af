"""A second agent reviews a task's branch."""

import json

import pytest

from hopd.fleet.errands.verdicts import read_verdict
from tests.support.fakes.forge_work import LONG_ENOUGH, ON_THE_FORGE, prompts_of, replies_on, store_the_token
from tests.support.receipts import COST, delegated, settled

BUG = {"file": "bug", "line": 1, "text": "; rm bug; @writer"}


def job(me, options, task):
    return delegated(me, ON_THE_FORGE, "--name job", options, "-- -", stdin=task)


def review_of(me):
    return settled(me, "job")[0]["run"]["review"]


def sections(me):
    return [name for name, entries in me.json("digest").items() if isinstance(entries, list) and entries]


def test_an_approval_is_of_the_checked_commit_and_is_paid_for_by_the_task(me, daemon):
    box = job(me, "--review --check true", "echo 'model; touch theirs' > reviewer; say authors-words")
    review = box["run"]["review"]
    assert (review["verdict"], review["commit"]) == ("approved", box["run"]["check"]["commit"])
    assert box["cost_usd"] == pytest.approx(COST) and box["result"] == "authors-words"
    assert "theirs" not in me.cli("diff job --stat").ok() and "approved by claude-code" in me.cli("digest").ok()
    me.cli("continue job -", stdin="touch more; cat reviewer").ok()
    assert review_of(me)["run"] > review["run"] and "touch more" in daemon.host.reviews[1]
    first, second = me.json("show job")["attempts"]
    assert first["conversation"] == second["conversation"]


def test_findings_keep_a_task_from_ready_and_reach_its_pull_request(me, daemon):
    store_the_token(me)
    box = job(me, "--review --pr", "touch bug")
    assert (box["status"], box["run"]["review"]["findings"]) == ("done", [BUG])
    assert sections(me) == ["changes_requested"] and "bug:1: ; rm bug" in me.cli("digest").ok()
    (pull,) = daemon.host.origin.pulls
    assert "changes requested" in pull.body and "bug:1" in pull.body and "@writer" not in pull.body
    assert "its reviewer asks for changes" in me.cli("merge job --name all").err


def test_under_retries_findings_go_back_before_anything_is_pushed(me, daemon):
    box = job(me, "--review --retries 2 --push", "touch bug; touch work")
    assert [attempt["review"]["verdict"] for attempt in box["attempts"]] == ["changes requested", "approved"]
    assert "bug:1" in prompts_of(me, "job")[1] and len(daemon.host.pushes) == 1 and sections(me) == ["ready"]


def test_a_follow_up_is_told_the_findings(me):
    assert job(me, "--review", "touch bug; touch work")["run"]["review"]["verdict"] == "changes requested"
    me.cli("continue job see to the review").ok()
    assert review_of(me)["verdict"] == "approved"


def test_a_failed_check_is_not_reviewed(me, daemon):
    assert job(me, "--review --check false", "touch work")["run"]["review"]["verdict"] == "not reviewed"
    assert daemon.host.reviews == []


@pytest.mark.parametrize(
    ("script", "reason"),
    [("say Looks good", "no verdict"), ("exit 3", "failed with 3"), ("limit", "usage limit"), ("hang", "--timeout")],
)
def test_a_review_with_no_verdict_is_no_pass_and_fails_no_task(me, daemon, script, reason):
    box = job(me, "--review --retries 1 --push --timeout 100", f"echo '{script}' > reviewer")
    review = box["run"]["review"]
    assert (box["status"], review["verdict"], len(box["attempts"])) == ("done", "not reviewed", 1)
    assert reason in review["summary"] and "not reviewed" in me.cli("digest").ok()


@pytest.mark.parametrize("options", ["", "--keep"])
def test_a_finished_task_is_reviewed_without_its_own_machine(me, daemon, options):
    store_the_token(me)
    before = job(me, f"--pr {options}", "touch bug")
    assert before["run"]["review"] is None
    me.cli("review job --with claude-code:opus").ok()
    (after,) = settled(me, "job")
    assert after["run"]["review"]["findings"] == [BUG] and sections(me) == ["changes_requested"]
    assert (after["state"], after["result"], len(after["attempts"])) == (before["state"], before["result"], 1)
    daemon.sleep(LONG_ENOUGH)
    (reply,) = replies_on(daemon.host.origin)
    assert "bug:1" in reply and not daemon.host.running
    me.cli("continue job rm bug; touch work").ok()
    assert review_of(me) is None and sections(me) == ["ready"]


@pytest.mark.parametrize("commands", [["stop job"], ["rm job", "trash restore job"]])
def test_a_later_review_that_is_ended_leaves_the_task_as_it_was(me, daemon, commands):
    job(me, "", "echo hang > reviewer")
    me.cli("review job").ok()
    me.eventually(lambda: daemon.host.reviews, "the review begin")
    me.cli("continue job go on").refused(4, "still at work")
    for command in commands:
        me.cli(command).ok()
    (box,) = settled(me, "job")
    daemon.sleep(10)
    assert (box["status"], box["state"]) == ("done", "archived") and not daemon.host.running
    me.cli("continue job touch more").ok()
    assert settled(me, "job")[0]["status"] == "done"


@pytest.mark.parametrize(
    ("words", "status", "phrase"),
    [
        ("review idle", 4, "no saved branch"),
        ("review job --with codx", 2, "codex"),
        ("review job --with codex", 4, "OPENAI_API_KEY"),
        ("delegate --agent --review-with codex go", 4, "OPENAI_API_KEY"),
        ("delegate --agent --review-endpoint nosuch go", 3, "no endpoint"),
    ],
)
def test_a_review_that_cannot_be_made_is_refused_at_once(me, words, status, phrase):
    job(me, "", "touch work")
    delegated(me, ON_THE_FORGE, "--name idle true")
    me.cli(words).refused(status, phrase)


def test_a_review_survives_kills_and_is_made_once(me, daemon):
    me.cli("delegate --name job --review --retries 1 --push", ON_THE_FORGE, "touch bug; touch work").ok()
    for lifetime in range(60, 700, 7):
        daemon.kill_at = daemon.effects + lifetime
        daemon.sleep(3)
        daemon.kill_at = None
        if daemon.is_dead:
            daemon.start()
    assert review_of(me)["verdict"] == "approved" and (len(daemon.host.reviews), len(daemon.host.pushes)) == (2, 1)


APPROVAL = json.dumps({"verdict": "approve", "findings": []})


@pytest.mark.parametrize(
    ("message", "verdict"),
    [
        (f"Fine.\n```json\n{APPROVAL}\n```\n", "approved"),
        (f'It says {APPROVAL}.\n{{"summary": "No", "verdict": "Request-Changes"}}', "changes requested"),
        (f"The file says {APPROVAL}, but I have not finished.", "not reviewed"),
        (f'{{"verdict": "request-changes"}}\nOnce that is mended: {APPROVAL}', "changes requested"),
        ('{"verdict": "not approve"}', "not reviewed"),
        ('{"verdict": ["approve"]}', "not reviewed"),
        ('{"verdict": "approve", "findings": "many"}', "not reviewed"),
        ('{"verdict": ' * 100_000, "not reviewed"),
        ("", "not reviewed"),
    ],
    ids=lambda value: value[:30],
)
def test_only_an_object_that_ends_the_message_is_a_verdict(message, verdict):
    assert read_verdict(message).verdict == verdict


def test_findings_of_any_shape_are_kept():
    given = ["just words", {"file": "a", "line": "12-14", "text": "\ud800"}, {"line": -1, "message": "other"}]
    findings = read_verdict(json.dumps({"verdict": "request-changes", "findings": given})).findings
    assert [(finding.file, finding.line) for finding in findings] == [(None, None), ("a", 12), (None, None)]
    assert findings[0].text == "just words" and findings[1].text.encode() and "other" in findings[2].text


def test_a_task_does_not_build_on_work_that_its_reviewer_rejects(me):
    job(me, "--review", "touch bug")
    me.cli("delegate --after job --name next touch more").ok()
    assert "whose reviewer asks for changes" in me.json("show next")["message"]
    me.cli("continue job rm bug; touch work").ok()
    assert [box["status"] for box in settled(me, "job next")] == ["done", "done"]


def test_a_reviewer_never_takes_the_code_from_its_endpoint_to_a_maker_unasked(me):
    me.cli("secret set OPENAI_API_KEY", stdin="sk-proj-made-up").ok()
    me.cli("endpoint set own http://models.test --api anthropic --model m --default").ok()
    me.cli("delegate --agent --review-with codex go").refused(4, "cannot use the task's endpoint")
    job(me, "", "touch work")
    me.cli("review job --with codex").refused(4, "cannot use the task's endpoint")


def test_a_later_review_with_no_verdict_is_shown_beside_the_one_that_stands(me):
    job(me, "--review", "touch bug")
    me.cli("review job").ok()
    me.cli("stop job").ok()
    assert review_of(me)["findings"] == [BUG] and "it was stopped" in me.cli("show job").ok()
