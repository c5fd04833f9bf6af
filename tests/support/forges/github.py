"""A fake GitHub. With a `description`, every request and reply of its REST API is validated against that."""

import hashlib
import json
import re

import httpx2

from hopd.forges.protocol import PullState
from tests.support.forges.serving import fields_of, find_route, page_of, route
from tests.support.forges.world import PEOPLE, WRITERS, iso

REPO = "/repos/{owner}/{repo}"
_CHANGES = {"label": "labeled", "unlabel": "unlabeled", "title": "renamed"}
_NO_DETAILS = {"description": None, "target_url": None}


def _user(login):
    return {"id": PEOPLE[login].id, "login": login}


def _comment(remark):
    times = {"created_at": iso(remark.created_at), "updated_at": iso(remark.updated_at)}
    return {"id": remark.id, "user": _user(remark.author), "body": remark.body, **times}


def _item(stage, item):
    return {
        "number": item.number,
        "html_url": f"https://github.test/{stage.repository}/{'pull' if item.branch else 'issues'}/{item.number}",
        "state": "open" if item.state is PullState.OPEN else "closed",
        "title": item.title,
        "body": item.body or None,
        "user": _user(item.author),
        "updated_at": iso(item.updated_at),
    }


def _listed_pull(stage, pull):
    # A pull request holds its repository, so any push changes its ETag.
    repository = {"id": stage.id, "pushed_at": iso(stage.pushes)}
    source = {"id": 1} if pull.is_from_fork else repository
    return _item(stage, pull) | {
        "draft": pull.is_draft,
        "merged_at": iso(pull.updated_at) if pull.state is PullState.MERGED else None,
        "head": {"label": f"me:{pull.branch}", "ref": pull.branch, "sha": stage.head_of(pull), "repo": source},
        "base": {"label": f"me:{pull.base}", "ref": pull.base, "sha": stage.branches[pull.base], "repo": repository},
    }


def _pull(stage, pull):
    return _listed_pull(stage, pull) | {"mergeable": pull.branch not in stage.conflicting}


def _issue(stage, item):
    fields = _item(stage, item) | {"labels": [{"name": label} for label in item.labels]}
    return fields | {"pull_request": {}} if item.branch else fields


def _outcome(job):
    if job.state == "pending":
        return {"status": "in_progress", "conclusion": None}
    return {"status": "completed", "conclusion": job.state}


def _job(job):
    steps = [
        {"name": name, "conclusion": conclusion, "started_at": iso(job.at + start), "completed_at": iso(job.at + end)}
        for name, conclusion, start, end in (
            ("Set up", "success", 0, 1),
            ("Test", "failure", 2, 3),
            ("Post", "success", 3, 4),
        )
    ]
    return {"id": job.id, "name": job.name, "html_url": "https://github.test/job", "steps": steps, **_outcome(job)}


def _paged(request, items, key=None):
    on_page, headers = page_of(request, items, usual_size=30)
    return 200, {key: on_page, "total_count": len(items)} if key else on_page, headers


class FakeGitHub:
    def __init__(self, world, description=None):
        self.world = world
        self.description = description
        self.log_store = ""
        """The URL of another server, which answers with `serve_log`."""
        self.hides_check_runs = False
        self.charged_at = []
        """The time of each request that counts against the hourly limit."""
        self.requests = 0

    def __call__(self, request):
        self.requests += 1
        reply = self._answer(request)
        if reply.status_code != 304:
            self.charged_at.append(self.world.now())
        return reply

    def _answer(self, request):
        assert request.headers["User-Agent"] and request.headers["X-GitHub-Api-Version"]
        self.login = self.world.tokens.get(request.headers.get("Authorization", "").removeprefix("Bearer "))
        if self.login is None:
            return httpx2.Response(401, json={"message": "Bad credentials"})
        if request.url.path == "/graphql":
            return httpx2.Response(200, json=self._revisions(**fields_of(request)["variables"]))
        answer, names = find_route(self, request, "")
        if self.description:
            self.description.check_request(answer.route, request)
        # The description leaves out, for most routes, the errors that any route can give.
        if self.hides_check_runs and answer.route.endswith("check-runs"):
            return httpx2.Response(403, json={"message": "Resource not accessible by personal access token"})
        try:
            if names:
                names[:2] = [self.world.repositories["/".join(names[:2])]]
            status, body, *more = answer(self, request, *names)
        except KeyError:
            return httpx2.Response(404, json={"message": "Not Found"})
        headers = more[0] if more else {}
        if request.method == "GET" and status == 200:
            headers["ETag"] = f'W/"{hashlib.sha256(json.dumps(body).encode()).hexdigest()}"'
            if request.headers.get("If-None-Match") == headers["ETag"]:
                return httpx2.Response(304)
        if self.description:
            body = self.description.checked_reply(answer.route, status, body)
        return httpx2.Response(status, json=body, headers=headers)

    @route("GET /user")
    def user(self, request):
        return 200, _user(self.login) | {"user_view_type": "private"}

    @route(f"GET {REPO}")
    def repository(self, request, stage):
        return 200, {"default_branch": "main"}

    @route(f"GET {REPO}/branches/{{branch}}")
    def branch(self, request, stage, branch):
        return 200, {"commit": {"sha": stage.branches[branch]}}

    # A branch's name may have slashes in it.
    branch.pattern = re.compile("GET /repos/([^/]+)/([^/]+)/branches/(.+)")

    @route(f"GET {REPO}/collaborators/{{username}}/permission")
    def permission(self, request, stage, login):
        return 200, {"user": _user(login), "permission": "write" if login in WRITERS else "read"}

    @route(f"GET {REPO}/pulls")
    def pulls(self, request, stage):
        query = request.url.params
        pulls = [pull for pull in stage.pulls if query.get("state") == "all" or pull.state is PullState.OPEN]
        if head := query.get("head"):
            pulls = [pull for pull in pulls if head == f"{'stranger' if pull.is_from_fork else 'me'}:{pull.branch}"]
        by_update = query.get("sort") == "updated"
        direction = query.get("direction", "asc" if by_update else "desc")
        pulls.sort(key=lambda pull: pull.updated_at if by_update else pull.number, reverse=direction == "desc")
        status, on_page, headers = _paged(request, pulls)
        return status, [_listed_pull(stage, pull) for pull in on_page], headers

    @route(f"POST {REPO}/pulls")
    def open_pull(self, request, stage):
        fields = fields_of(request)
        if reason := stage.why_not_open(fields["head"], fields["base"]):
            return 422, {"message": "Validation Failed", "errors": [{"code": "custom", "message": reason}]}
        details = {"branch": fields["head"], "base": fields["base"], "is_draft": fields["draft"]}
        return 201, _pull(stage, stage.add(self.login, fields["title"], fields["body"], **details))

    @route(f"GET {REPO}/pulls/{{pull_number}}")
    def pull(self, request, stage, number):
        return 200, _pull(stage, stage.items[int(number)])

    @route(f"PATCH {REPO}/pulls/{{pull_number}}")
    def update_pull(self, request, stage, number):
        pull = stage.touch(int(number))
        vars(pull).update(fields_of(request))
        return 200, _pull(stage, pull)

    @route(f"POST {REPO}/pulls/{{pull_number}}/requested_reviewers")
    def request_reviewers(self, request, stage, number):
        logins = fields_of(request)["reviewers"]
        if not set(logins) <= PEOPLE.keys():
            return 422, {"message": "Reviews may only be requested from collaborators."}
        pull = stage.touch(int(number))
        pull.reviewers = list(dict.fromkeys(pull.reviewers + logins))
        return 201, _listed_pull(stage, pull)

    @route(f"GET {REPO}/pulls/{{pull_number}}/reviews")
    def reviews(self, request, stage, number):
        reviews = []
        for review in stage.items[int(number)].reviews:
            fields = {"id": review.id, "user": _user(review.author), "body": review.body, "state": "PENDING"}
            if review.verdict:
                fields |= {"state": review.verdict.upper(), "submitted_at": iso(review.at)}
            reviews.append(fields)
        return _paged(request, reviews)

    @route(f"GET {REPO}/pulls/{{pull_number}}/comments")
    def line_comments(self, request, stage, number):
        comments = [
            _comment(remark) | {"pull_request_review_id": review.id, "path": remark.path, "line": remark.line}
            for review in stage.items[int(number)].reviews
            for remark in review.comments
        ]
        return _paged(request, comments)

    @route(f"GET {REPO}/issues/{{issue_number}}/comments")
    def comments(self, request, stage, number):
        return _paged(request, [_comment(remark) for remark in stage.items[int(number)].comments])

    @route(f"POST {REPO}/issues/{{issue_number}}/comments")
    def add_comment(self, request, stage, number):
        stage.comment(self.login, int(number), fields_of(request)["body"])
        return 201, _comment(stage.items[int(number)].comments[-1])

    @route(f"GET {REPO}/commits/{{ref}}/status")
    def statuses(self, request, stage, commit):
        outside = [job for job in stage.jobs.get(commit, {}).values() if job.output is None]
        return _paged(
            request,
            [{"id": job.id, "context": job.name, "state": job.state, **_NO_DETAILS} for job in outside],
            "statuses",
        )

    def _actions_jobs(self, stage, commit):
        return [job for job in stage.jobs.get(commit, {}).values() if job.output is not None]

    @route(f"GET {REPO}/commits/{{ref}}/check-runs")
    def check_runs(self, request, stage, commit):
        shared = {"app": {"slug": "github-actions"}, "html_url": None, "output": {"title": None, "summary": None}}
        runs = [
            {"id": job.id, "name": job.name, **shared, **_outcome(job)} for job in self._actions_jobs(stage, commit)
        ]
        return _paged(request, runs, "check_runs")

    @route(f"GET {REPO}/actions/runs")
    def runs(self, request, stage):
        jobs = self._actions_jobs(stage, request.url.params["head_sha"])
        return _paged(request, [{"id": -job.id} for job in jobs], "workflow_runs")

    @route(f"GET {REPO}/actions/runs/{{run_id}}/jobs")
    def jobs_of_run(self, request, stage, run_id):
        return _paged(request, [_job(stage.job(-int(run_id)))], "jobs")

    @route(f"GET {REPO}/actions/jobs/{{job_id}}")
    def job(self, request, stage, job_id):
        return 200, _job(stage.job(job_id))

    @route(f"GET {REPO}/actions/jobs/{{job_id}}/logs")
    def log(self, request, stage, job_id):
        return 302, None, {"Location": f"{self.log_store}/{stage.repository}?job={job_id}"}

    def serve_log(self, request):
        assert "Authorization" not in request.headers, "the token followed a redirect"
        job = self.world.repositories[request.url.path[1:]].job(request.url.params["job"])
        failed_step = [*job.output, "##[error]Process completed with exit code 1."]
        lines = [(0, "setting up"), *((3, line) for line in failed_step), (3, "cleaning up"), (4, "cleaning up")]
        stamped = [f"{iso(job.at + delay)[:-1]}.1234567Z {line}\n" for delay, line in lines]
        return httpx2.Response(200, text="\ufeff" + "".join(stamped))

    @route(f"GET {REPO}/issues")
    def issues(self, request, stage):
        label = request.url.params["labels"]
        items = [item for item in stage.items.values() if label in item.labels and item.state is PullState.OPEN]
        return _paged(request, [_issue(stage, item) for item in items])

    @route(f"GET {REPO}/issues/{{issue_number}}")
    def issue(self, request, stage, number):
        return 200, _issue(stage, stage.items[int(number)])

    @route(f"GET {REPO}/issues/{{issue_number}}/events")
    def events(self, request, stage, number):
        events = []
        for change in stage.items[int(number)].changes:
            if change.kind in _CHANGES:
                detail = (
                    {"rename": {"from": change.value}} if change.kind == "title" else {"label": {"name": change.value}}
                )
                event = {"event": _CHANGES[change.kind], "actor": _user(change.author), "created_at": iso(change.at)}
                events.append(event | detail)
        return _paged(request, events)

    def _revisions(self, owner, name, number):
        """GitHub lists an issue's first text among its edits, once there has been one."""
        issue = self.world.repositories[f"{owner}/{name}"].items[number]
        edits = [change for change in issue.changes if change.kind == "body"]
        times = [issue.created_at, *(edit.at for edit in edits)]
        bodies = [*(edit.value for edit in edits), issue.body]
        nodes = [{"editedAt": iso(at), "deletedAt": None, "diff": body} for at, body in zip(times, bodies, strict=True)]
        history = {
            "lastEditedAt": iso(edits[-1].at) if edits else None,
            "userContentEdits": {"nodes": nodes[::-1] if edits else []},
        }
        return {"data": {"repository": {"issue": history}}}
