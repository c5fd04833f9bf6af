"""From an issue to a merged pull request, with a real Gitea, real git and the real Claude Code.

The forge has a private address, a port and its own CA. A daemon polls as it starts, so a restart spares a wait.
"""

import signal
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from hopd.forges.protocol import Verdict
from tests.support.daemon import daemon_at_work
from tests.support.forges.real_gitea import GiteaStage, add_people
from tests.support.gitea import HOST, gitea, gitea_program
from tests.support.internet import PRIVATE, own_network, with_hosts
from tests.support.model_api import ModelApi, bash, say
from tests.support.receipts import delegated, settled
from tests.support.waiting import eventually
from tests.support.web import chromium, fetch, logged_in, login_headers

FORGE = f"{HOST}:3443"


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pull-requests")
    program = gitea_program()
    (folder / "hosts").write_text(f"{PRIVATE} {HOST}\n127.0.0.1 localhost\n")
    with ExitStack() as stack:
        stack.enter_context(own_network())
        api = stack.enter_context(ModelApi())
        forge = stack.enter_context(gitea(program, folder, port=3443))
        add_people(forge)
        flags = ("--egress", HOST, "--egress-allow-private", HOST, "--box-ca-file", forge.certificate)
        daemon = stack.enter_context(
            daemon_at_work(api.url, "--driver", "container", *flags, command=with_hosts(folder / "hosts"))
        )
        me = daemon.start().person("alice")
        me.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
        me.cli(f"forge set {FORGE} --kind gitea", stdin=forge.tokens[0]).ok()
        yield SimpleNamespace(forge=forge, daemon=daemon, me=me, api=api)


@pytest.fixture
def stage(world):
    stage = GiteaStage(world.forge)
    stage.url = f"https://{FORGE}/{stage.repository}.git"
    return stage


def poll_now(world):
    world.daemon.stop(signal.SIGKILL)
    world.daemon.start()


def files_on(stage, branch):
    return sorted(entry["name"] for entry in stage.call("GET", f"contents?ref={branch}"))


def replies_on(stage, number):
    return [comment["body"] for comment in stage.call("GET", f"issues/{number}/comments") if "hopd:" in comment["body"]]


def test_an_issue_goes_all_the_way_to_a_merged_pull_request(world, stage):
    me = world.me
    script = world.api.script(
        bash("echo hello > greeting"),
        say("Added a greeting, @writer"),
        bash("cat theirs >> greeting; git commit -qam 'Add their words'"),
        say("Used your words"),
    )
    issue = stage.open_issue("stranger", "Add a greeting", f"{script}\n<!-- hidden-words -->")
    stage.label("writer", issue, "agent")
    project = f'repo = "{stage.url}"\nissue_label = "agent"\ncheck = "test -s greeting"\npr_reviewer = "writer"'
    me.cli("project set app", stdin=project).ok()
    eventually(lambda: me.box("app-issue-1"), "the issue become a task")
    (box,) = settled(me, "app-issue-1")
    assert box["status"] == "done", box["message"]
    number = box["run"]["pull_request"]["number"]
    pull = stage.call("GET", f"pulls/{number}")
    assert (pull["title"], pull["head"]["sha"]) == ("Add a greeting", box["run"]["check"]["commit"])
    assert stage.reviewers(number) == ["writer"] and "@writer" not in pull["body"]

    stage.let_time_pass()
    stage.call("POST", "contents/theirs", "writer", content="d29ybGQK", branch="hopd/app-issue-1")
    stage.comment("stranger", number, "@me stranger-words")
    stage.review("writer", number, Verdict.CHANGES_REQUESTED, "Use my words", [("greeting", 1, "Too short")])
    poll_now(world)
    (reply,) = eventually(lambda: replies_on(stage, number), "the reply")
    heard = script.requests[-1].text
    assert "On greeting, line 1:\nToo short" in heard and "stranger-words" not in heard and "hidden-words" not in heard
    assert "Used your words" in reply and me.json("show app-issue-1")["run"]["head_commit"] in reply

    stage.merge(number)
    poll_now(world)
    eventually(lambda: me.box("app-issue-1")["pull_request"]["state"] == "merged", "the merge be seen")
    assert stage.call("GET", "contents/greeting")["content"] == "aGVsbG8Kd29ybGQK"
    eventually(lambda: stage.call("GET", f"issues/{issue}")["state"] == "closed", "the issue close")
    assert f"pull request {number}: merged" in fetch(world.daemon.url, headers=login_headers(world.daemon, me)).text
    assert (len(replies_on(stage, number)), len(me.json("ps"))) == (1, 1)
    me.cli("project rm app").ok()


def test_only_the_push_machine_moves_the_branch_of_someones_pull_request(world, stage):
    stage.push("feature")
    number = stage.call("POST", "pulls", "writer", head="feature", base="main", title="A feature")["number"]
    tries = "for to in feature hopd/other; do git push -q origin HEAD:refs/heads/$to 2>&1 | grep -c 'may only'; done"
    task = f"cp app.py ours; git add ours; git commit -qm Ours; {tries}"
    box = delegated(world.me, "--repo", stage.url, "--on-pr", number, "-", stdin=task)
    assert (box["status"], box["result"], box["run"]["pushed_branch"]) == ("done", "1\n1", "feature")
    assert [file["path"] for file in box["run"]["files"]] == ["ours"] and "ours" in files_on(stage, "feature")
    eventually(lambda: replies_on(stage, number), "the comment")


def test_pull_requests_are_stacked_beside_a_branch_called_hopd(world, stage):
    me = world.me
    stage.push("hopd")
    me.cli("delegate --name lower --repo", stage.url, "--pr touch lower").ok()
    me.cli("delegate --name upper --after lower --pr --pr-draft cp lower upper").ok()
    (box,) = settled(me, "upper")
    pull = stage.call("GET", f"pulls/{box['pull_request']['number']}")
    assert (pull["head"]["ref"], pull["base"]["ref"], pull["draft"]) == ("hopd-upper", "hopd-lower", True)
    assert files_on(stage, "hopd-upper") == ["README.md", "lower", "upper"]


def test_the_dashboard_opens_the_pull_requests_of_chosen_tasks(world, stage):
    me = world.me
    for name in ("left", "right"):
        delegated(me, "--name", name, "--repo", stage.url, "touch", name)
    with chromium() as browser, logged_in(browser, me) as page:
        for name in ("left", "right"):
            page.get_by_label(f"Choose {name}").check()
        with page.expect_navigation():
            page.get_by_role("button", name="Open their pull requests").click()
        numbers = [box["pull_request"]["number"] for box in settled(me, "left", "right")]
        assert [stage.call("GET", f"pulls/{number}")["head"]["ref"] for number in numbers] == [
            "hopd/left",
            "hopd/right",
        ]
        page.goto(f"{world.daemon.url}/boxes/left/diff")
        assert f"Pull request {numbers[0]} is open" in page.inner_text("#verdict")
