"""Labelled issues become tasks."""

import pytest

from tests.support.fakes.folder import ORIGIN
from tests.support.fakes.forge_work import LONG_ENOUGH, store_the_token

PROJECT = f'repo = "{ORIGIN}"\nissue_label = "agent"\ncheck = "true"'


@pytest.fixture
def stage(me, daemon):
    store_the_token(me)
    me.cli("project set app", stdin=PROJECT).ok()
    return daemon.host.origin


def test_an_issue_becomes_one_task_as_its_labeller_saw_it(me, daemon, stage):
    number = stage.open_issue("stranger", "Add work", "touch work\n<!-- hidden-words -->")
    stage.comment("stranger", number, "earlier-words")
    stage.label("writer", number, "agent")
    stage.let_time_pass()
    stage.comment("stranger", number, "later-words")
    stage.label("writer", stage.open_issue("writer", "Another", ""), "bug")
    daemon.sleep(LONG_ENOUGH)
    stage.unlabel("writer", number, "agent")
    stage.label("writer", number, "agent")
    daemon.sleep(LONG_ENOUGH)
    (box,) = me.json("ps")
    assert (box["name"], box["status"], box["labels"]) == ("app-issue-1", "done", {"issue": "1", "project": "app"})
    assert "earlier-words" in box["task"] and "hidden-words" not in box["task"] and "later-words" not in box["task"]
    (pull,) = stage.pulls
    assert pull.title == "Add work" and "Closes #1." in pull.body


def test_a_removed_task_comes_back_only_if_the_issue_is_labelled_anew(me, daemon, stage):
    stage.label("writer", stage.open_issue("writer", "Fail", "exit 1"), "agent")
    daemon.sleep(LONG_ENOUGH)
    me.cli("rm --purge app-issue-1").ok()
    stage.comment("writer", 1, "An update")
    daemon.sleep(LONG_ENOUGH)
    assert me.json("ps") == []
    stage.unlabel("writer", 1, "agent")
    stage.label("writer", 1, "agent")
    daemon.sleep(LONG_ENOUGH)
    assert [box["name"] for box in me.json("ps")] == ["app-issue-1"]


@pytest.mark.parametrize(("labeller", "reason"), [("reader", "cannot write"), ("writer", "has been changed since")])
def test_a_label_that_vouches_for_nothing_starts_nothing_and_the_owner_is_told_once(
    me, daemon, stage, notices, labeller, reason
):
    stage.label(labeller, stage.open_issue("stranger", "Add work", "touch work"), "agent")
    stage.edit_issue("stranger", 1, body="touch other")
    daemon.sleep(LONG_ENOUGH)
    assert me.json("ps") == [] and reason in me.cli("project show app").ok() and len(notices()) == 1
    stage.unlabel("writer", 1, "agent")
    stage.label("writer", 1, "agent")
    daemon.sleep(LONG_ENOUGH)
    assert me.box("app-issue-1") and me.json("project show app")["issue_notices"] == []


def test_an_issue_waits_until_its_task_can_be_made(me, daemon, stage):
    me.cli("secret rm ANTHROPIC_API_KEY").ok()
    stage.label("writer", stage.open_issue("writer", "Add work", "touch work"), "agent")
    daemon.sleep(LONG_ENOUGH)
    assert "issue 1 has not become a task" in me.cli("project show app").ok()
    me.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    daemon.sleep(LONG_ENOUGH)
    assert len(stage.pulls) == 1


def test_a_project_is_watched_only_while_it_has_the_label(me, daemon, stage):
    me.cli("project set other", stdin='issue_label = "agent"').refused(2, "give repo")
    me.cli("project set other", stdin=PROJECT.replace("github.com", "gitlab.com")).refused(4, "forge set gitlab.com")
    me.cli("project rm app").ok()
    stage.label("writer", stage.open_issue("writer", "Add work", "touch work"), "agent")
    daemon.sleep(LONG_ENOUGH)
    assert me.json("ps") == []
