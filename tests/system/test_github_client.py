"""The client for GitHub, against a fake that is held to GitHub's own OpenAPI description."""

from dataclasses import replace
from functools import partial

import httpx2
import pytest
from jsonschema import ValidationError

from hopd.forges import github
from tests.support.forges.conformance import *  # noqa: F403
from tests.support.forges.github import REPO, FakeGitHub
from tests.support.forges.openapi import github_description
from tests.support.forges.serving import loopback_connector, on_loopback
from tests.support.forges.world import World

pytestmark = pytest.mark.anyio


@pytest.fixture
def fake():
    return FakeGitHub(World(), github_description())


@pytest.fixture
def stage(fake):
    return fake.world.repository()


@pytest.fixture
def connect(fake, monkeypatch):
    monkeypatch.setattr(github, "DIALECT", replace(github.DIALECT, seconds_between_writes=0))
    with on_loopback(fake) as url, on_loopback(fake.serve_log) as fake.log_store:
        yield partial(loopback_connector(), "github", url)


def test_the_description_refuses_what_github_would_not_take_or_send(fake):
    check_request = partial(fake.description.check_request, f"GET {REPO}/pulls")
    check_reply = partial(fake.description.checked_reply, f"GET {REPO}")
    for mistake in (
        lambda: check_request(httpx2.Request("GET", "http://github.test/?sort=recentupdate")),
        lambda: check_request(httpx2.Request("GET", "http://github.test/?limit=50")),
        lambda: check_reply(200, {"default_branch": 7}),
        lambda: check_reply(200, {"defaultBranch": "main"}),
        lambda: check_reply(201, {}),
    ):
        with pytest.raises((AssertionError, ValidationError)):
            mistake()


async def test_a_token_that_may_not_read_check_runs_reads_the_jobs_of_actions(fake, stage, forge):
    fake.hides_check_runs = True
    commit = stage.fail_in_ci("hopd/fix", ["AssertionError"])
    (job,) = await forge.jobs(stage.repository, commit)
    step = await forge.failed_step(stage.repository, job)
    assert (job.state, step.name, step.log.splitlines()[0]) == ("failed", "Test", "AssertionError")


async def test_an_issue_that_was_edited_since_its_label_is_read_as_it_was(stage, forge):
    number = stage.open_issue("stranger", "First title", "First")
    stage.let_time_pass()
    stage.edit_issue("stranger", number, title="Second title", body="Second")
    stage.label("writer", number, "agent")
    for text in ("Third", "Fourth"):
        stage.let_time_pass()
        stage.edit_issue("stranger", number, title=text, body=text)
    text = (await forge.labelled_issue(stage.repository, number, "agent")).text
    assert (text.title, text.body) == ("Second title", "Second")
