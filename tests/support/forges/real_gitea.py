"""A stage on a real Gitea. It has the methods of `world.Stage` that the conformance suite uses."""

import base64
import time
from contextlib import suppress
from uuid import uuid4

import httpx2

from hopd.forges.protocol import Account, Verdict
from tests.support.forges.world import iso
from tests.support.waiting import eventually

_EVENTS = {
    Verdict.APPROVED: "APPROVED",
    Verdict.CHANGES_REQUESTED: "REQUEST_CHANGES",
    Verdict.COMMENTED: "COMMENT",
    None: "PENDING",
}
_WORKFLOW = """on: push
jobs:
  unit:
    runs-on: any
    steps:
      - {name: Test, run: make test}
      - {name: Post, run: make clean, if: always()}
"""


def add_people(gitea):
    for login in ("writer", "reader", "stranger"):
        gitea.add_user(login)


class GiteaStage:
    def __init__(self, gitea):
        self._gitea = gitea
        self._name = f"app-{uuid4().hex[:8]}"
        self._branches = {"main"}
        self.token = gitea.tokens[0]
        self.repository = f"me/{self._name}"
        gitea.api("POST", "user/repos", name=self._name, auto_init=True, default_branch="main")
        for login, permission in (("writer", "write"), ("reader", "read")):
            self.call("PUT", f"collaborators/{login}", permission=permission)
        self._labels = {}

    def call(self, method, path, login="me", /, **fields):
        return self._gitea.api(method, f"repos/{self.repository}/{path}", login, **fields)

    def account(self, login):
        return Account(self._gitea.api("GET", f"users/{login}")["id"], login)

    def let_time_pass(self):
        """Gitea's times are whole seconds, and its client allows one more for adding a label."""
        later = int(time.time()) + 2
        eventually(lambda: time.time() >= later, "two seconds pass")

    def push(self, branch, path=None, text="one\ntwo\nthree\n"):
        start = {"branch": branch} if branch in self._branches else {"branch": "main", "new_branch": branch}
        path = path or (uuid4().hex if branch in self._branches else "app.py")
        self._branches.add(branch)
        return self.call("POST", f"contents/{path}", content=_encoded(text), **start)["commit"]["sha"]

    def make_conflict(self, branch):
        self.push("main", "app.py", "something else\n")

    def open_from_fork(self, branch):
        self.call("POST", "forks", "stranger", name=self._name)
        fork = f"repos/stranger/{self._name}"
        self._gitea.api("POST", f"{fork}/contents/new", "stranger", content=_encoded("new"), new_branch=branch)
        return self.call("POST", "pulls", "stranger", head=f"stranger:{branch}", base="main", title="Fork")["number"]

    def merge(self, number):
        def is_merged():
            with suppress(httpx2.HTTPStatusError):  # Gitea refuses while it is checking for conflicts.
                self.call("POST", f"pulls/{number}/merge", Do="merge", delete_branch_after_merge=True)
                return True

        eventually(is_merged, "the merge")

    def close(self, number):
        self.call("PATCH", f"issues/{number}", state="closed")

    def reviewers(self, number):
        return [user["login"] for user in self.call("GET", f"pulls/{number}")["requested_reviewers"] or []]

    def comment(self, author, number, body):
        return self.call("POST", f"issues/{number}/comments", author, body=body)["id"]

    def edit_comment(self, author, number, comment_id, body):
        self.call("PATCH", f"issues/comments/{comment_id}", author, body=body)

    def review(self, author, number, verdict, body, on_lines=()):
        comments = [{"path": path, "new_position": line, "body": text} for path, line, text in on_lines]
        self.call("POST", f"pulls/{number}/reviews", author, event=_EVENTS[verdict], body=body, comments=comments)

    def report(self, commit, name, state):
        self.call("POST", f"statuses/{commit}", context=name, state=state)

    def fail_in_ci(self, branch, output):
        """Pushes a workflow, and then plays the runner that fails its job."""
        token = self.call("POST", "actions/runners/registration-token")["token"]
        runner = self._as_runner({}, "Register", name="runner", token=token, labels=["any"])["runner"]
        login = {"x-runner-uuid": runner["uuid"], "x-runner-token": runner["token"]}
        commit = self.push(branch, ".gitea/workflows/ci.yml", _WORKFLOW)
        task = eventually(lambda: self._as_runner(login, "FetchTask").get("task"), "a job")["id"]
        now = int(time.time())
        lines = [
            (0, "setting up"),
            *((2, line) for line in output),
            (2, "  ❌  Failure - Main Test"),
            (4, "cleaning up"),
        ]
        rows = [{"time": iso(now + delay), "content": line} for delay, line in lines]
        self._as_runner(login, "UpdateLog", taskId=task, index=0, rows=rows, noMore=True)
        steps = [
            {"id": 0, "result": "RESULT_FAILURE", "startedAt": iso(now + 1), "stoppedAt": iso(now + 3)},
            {"id": 1, "result": "RESULT_SUCCESS", "startedAt": iso(now + 4), "stoppedAt": iso(now + 5)},
        ]
        state = {"id": task, "result": "RESULT_FAILURE", "stoppedAt": iso(now + 5), "steps": steps}
        self._as_runner(login, "UpdateTask", state=state)
        return commit

    def _as_runner(self, headers, call, **fields):
        return self._gitea.request("POST", f"api/actions/runner.v1.RunnerService/{call}", headers, fields)

    def open_issue(self, author, title, body):
        return self.call("POST", "issues", author, title=title, body=body)["number"]

    def label(self, author, number, label):
        if label not in self._labels:
            self._labels[label] = self.call("POST", "labels", name=label, color="#000000")["id"]
        self.call("POST", f"issues/{number}/labels", author, labels=[self._labels[label]])

    def unlabel(self, author, number, label):
        self.call("DELETE", f"issues/{number}/labels/{self._labels[label]}", author)

    def edit_issue(self, author, number, **texts):
        self.call("PATCH", f"issues/{number}", author, **texts)


def _encoded(text):
    return base64.b64encode(text.encode()).decode()
