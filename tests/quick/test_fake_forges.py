"""The forge in memory and the fake GitLab pass the suite that the real Gitea does."""

from functools import partial

import gitlab
import pytest

from tests.support.forges.conformance import *  # noqa: F403
from tests.support.forges.gitlab import FakeGitLab
from tests.support.forges.memory import MemoryForges
from tests.support.forges.serving import loopback_connector, on_loopback
from tests.support.forges.world import TOKEN

pytestmark = pytest.mark.anyio


@pytest.fixture
def forges():
    return MemoryForges()


@pytest.fixture
def stage(forges):
    return forges.world.repository("me/team/app")


@pytest.fixture(scope="module")
def connector():
    return loopback_connector()


@pytest.fixture(params=["memory", "gitlab"])
def connect(request, forges, connector):
    if request.param == "memory":
        yield partial(forges, "gitlab", "https://gitlab.test/api/v4")
    else:
        with on_loopback(FakeGitLab(forges.world)) as url:
            yield partial(connector, "gitlab", f"{url}/api/v4")


def test_python_gitlab_can_drive_every_route_of_the_fake_gitlab(forges, stage):
    fake = FakeGitLab(forges.world)
    commit = stage.fail_in_ci("hopd/fix", ["AssertionError"])
    number = stage.open_issue("stranger", "It crashes", "On start.")
    stage.label("writer", number, "agent")
    for count in range(25):
        stage.comment("reader", number, f"Comment {count}")
    with on_loopback(fake) as url, gitlab.Gitlab(url, private_token=TOKEN) as client:
        client.session.trust_env = False
        client.auth()
        assert client.user.username == "me"
        project = client.projects.get(stage.repository)
        assert project.branches.get("hopd/fix").commit["id"] == commit
        (writer,) = client.users.list(username="writer")
        assert project.members_all.get(writer.id).access_level == gitlab.const.AccessLevel.DEVELOPER

        fields = {"source_branch": "hopd/fix", "target_branch": project.default_branch, "title": "Draft: Fix"}
        request = project.mergerequests.create(fields)
        with pytest.raises(gitlab.GitlabCreateError, match="already exists"):
            project.mergerequests.create(fields)
        request.reviewer_ids = [writer.id]
        request.save()
        request.notes.create({"body": "Done."})
        assert [note.body for note in request.notes.list()] == ["Done."]
        assert project.mergerequests.get(request.iid).reviewers == [writer.asdict()]
        assert [found.draft for found in project.mergerequests.list(source_branch="hopd/fix")] == [True]

        (status,) = project.commits.get(commit, lazy=True).statuses.list()
        assert b"AssertionError" in project.jobs.get(status.id, lazy=True).trace()
        (listed,) = project.issues.list(labels=["agent"], state="opened")
        issue = project.issues.get(listed.iid)
        assert [event.user["username"] for event in issue.resourcelabelevents.list()] == ["writer"]
        assert len(issue.notes.list(get_all=True)) == 25
    assert fake.routes_used == {answer.route for answer in vars(FakeGitLab).values() if hasattr(answer, "route")}
