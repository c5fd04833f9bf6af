"""A fake GitLab. GitLab publishes no description in a package, so a test drives this with python-gitlab instead."""

import httpx2

from hopd.forges.protocol import PullState, Verdict
from tests.support.forges.serving import fields_of, find_route, page_of, route
from tests.support.forges.world import PEOPLE, WRITERS, iso

PROJECT = "/projects/{project}"
REQUEST = f"{PROJECT}/merge_requests/{{number}}"
ISSUE = f"{PROJECT}/issues/{{number}}"
_STATES = {PullState.OPEN: "opened", PullState.MERGED: "merged", PullState.CLOSED: "closed"}
_VERDICT_NOTES = {Verdict.APPROVED: "approved this merge request", Verdict.CHANGES_REQUESTED: "requested changes"}
_CHANGE_NOTES = {"title": "changed title", "body": "changed the description"}
_JOB_STATES = {"pending": "running", "success": "success", "failure": "failed"}


def _user(login):
    return {"id": PEOPLE[login].id, "username": login}


def _item(stage, item):
    page = "merge_requests" if item.branch else "issues"
    return {
        "id": 9000 + item.number,
        "iid": item.number,
        "project_id": stage.id,
        "web_url": f"https://gitlab.test/{stage.repository}/-/{page}/{item.number}",
        "state": _STATES[item.state],
        "title": item.title,
        "description": item.body or None,
        "labels": item.labels,
        "updated_at": iso(item.updated_at),
    }


def _merge_request(stage, pull):
    has_conflicts = pull.branch in stage.conflicting
    return _item(stage, pull) | {
        "draft": pull.title.startswith("Draft:"),
        "source_branch": pull.branch,
        "target_branch": pull.base,
        "source_project_id": 1 if pull.is_from_fork else stage.id,
        "target_project_id": stage.id,
        "sha": stage.head_of(pull),
        "has_conflicts": has_conflicts,
        "detailed_merge_status": "conflict" if has_conflicts else "mergeable",
        "reviewers": [_user(login) for login in pull.reviewers],
    }


def _note(note_id, author, body, at, *, system=False):
    times = {"created_at": iso(at), "updated_at": iso(at)}
    return {"id": note_id, "author": _user(author), "body": body, "system": system, **times}


def _note_of(remark):
    note = _note(remark.id, remark.author, remark.body, remark.created_at) | {"updated_at": iso(remark.updated_at)}
    if remark.path:
        note["position"] = {"new_path": remark.path, "old_path": remark.path, "new_line": remark.line, "old_line": None}
    return note


def _notes(request, item):
    notes = [_note_of(remark) for remark in item.comments]
    for review in item.reviews:
        if review.verdict is None:
            continue
        notes += map(_note_of, review.comments)
        if review.body:
            notes.append(_note(review.id + 10**6, review.author, review.body, review.at))
        if review.verdict in _VERDICT_NOTES:
            notes.append(_note(review.id, review.author, _VERDICT_NOTES[review.verdict], review.at, system=True))
    for change in item.changes:
        if change.kind in _CHANGE_NOTES:
            notes.append(_note(change.id, change.author, _CHANGE_NOTES[change.kind], change.at, system=True))
    notes.sort(key=lambda note: (note["created_at"], note["id"] % 10**6))
    return _paged(request, notes if request.url.params.get("sort") == "asc" else notes[::-1])


def _paged(request, items):
    on_page, headers = page_of(request, items, usual_size=20)
    return httpx2.Response(200, json=on_page, headers=headers)


class FakeGitLab:
    def __init__(self, world):
        self.world = world
        self.routes_used = set()

    def __call__(self, request):
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        self.login = self.world.tokens.get(request.headers.get("Private-Token", bearer))
        if self.login is None:
            return httpx2.Response(401, json={"message": "401 Unauthorized"})
        answer, names = find_route(self, request, "/api/v4")
        self.routes_used.add(answer.route)
        try:
            if names:
                by_id = {str(stage.id): stage for stage in self.world.repositories.values()}
                names[0] = (by_id | self.world.repositories)[names[0]]
            reply = answer(self, request, *names)
        except KeyError:
            return httpx2.Response(404, json={"message": "404 Not found"})
        if isinstance(reply, httpx2.Response):
            return reply
        return httpx2.Response(201 if request.method == "POST" else 200, json=reply)

    @route("GET /user")
    def user(self, request):
        return _user(self.login)

    @route("GET /users")
    def users(self, request):
        return [_user(login) for login in PEOPLE if login == request.url.params["username"]]

    @route(f"GET {PROJECT}")
    def project(self, request, stage):
        return {"id": stage.id, "default_branch": "main"}

    @route(f"GET {PROJECT}/repository/branches/{{branch}}")
    def branch(self, request, stage, branch):
        return {"name": branch, "commit": {"id": stage.branches[branch]}}

    @route(f"GET {PROJECT}/members/all/{{user}}")
    def member(self, request, stage, user_id):
        login = {str(PEOPLE[login].id): login for login in (*WRITERS, "reader")}[user_id]
        return _user(login) | {"state": "active", "access_level": 30 if login in WRITERS else 20}

    @route(f"GET {PROJECT}/merge_requests")
    def merge_requests(self, request, stage):
        query = request.url.params
        pulls = [pull for pull in stage.pulls if query.get("source_branch") in (None, pull.branch)]
        pulls = [pull for pull in pulls if query.get("state", "all") in ("all", _STATES[pull.state])]
        pulls.sort(
            key=lambda pull: getattr(pull, query.get("order_by", "created_at")), reverse=query.get("sort") != "asc"
        )
        return _paged(request, [_merge_request(stage, pull) for pull in pulls])

    @route(f"POST {PROJECT}/merge_requests")
    def open_merge_request(self, request, stage):
        fields = fields_of(request)
        branches = {"branch": fields["source_branch"], "base": fields["target_branch"]}
        if reason := stage.why_not_open(**branches):
            return httpx2.Response(409, json={"message": [reason]})
        return _merge_request(stage, stage.add(self.login, fields["title"], fields.get("description"), **branches))

    @route(f"GET {REQUEST}")
    def merge_request(self, request, stage, number):
        return _merge_request(stage, stage.items[int(number)])

    @route(f"PUT {REQUEST}")
    def update_merge_request(self, request, stage, number):
        fields = fields_of(request)
        pull = stage.touch(int(number))
        pull.body = fields.get("description", pull.body)
        pull.base = fields.get("target_branch", pull.base)
        if "reviewer_ids" in fields:
            pull.reviewers = [login for login, account in PEOPLE.items() if account.id in fields["reviewer_ids"]]
        return _merge_request(stage, pull)

    @route(f"GET {REQUEST}/notes")
    def merge_request_notes(self, request, stage, number):
        return _notes(request, stage.items[int(number)])

    @route(f"POST {REQUEST}/notes")
    def add_note(self, request, stage, number):
        stage.comment(self.login, int(number), fields_of(request)["body"])
        return _note_of(stage.items[int(number)].comments[-1])

    @route(f"GET {PROJECT}/repository/commits/{{commit}}/statuses")
    def statuses(self, request, stage, commit):
        jobs = stage.jobs.get(commit, {}).values()
        return _paged(request, [{"id": job.id, "name": job.name, "status": _JOB_STATES[job.state]} for job in jobs])

    @route(f"GET {PROJECT}/jobs/{{job}}/trace")
    def trace(self, request, stage, job_id):
        output = stage.job(job_id).output
        if output is None:
            raise KeyError(job_id)
        sections = {"step_script": "\n".join(output), "cleanup_file_variables": "cleaning up"}
        log = "".join(
            f"section_start:1:{name}\r\x1b[0K{text}\nsection_end:2:{name}\r\x1b[0K" for name, text in sections.items()
        )
        return httpx2.Response(200, text=log + "\x1b[31;1mERROR: Job failed: exit code 1\n")

    @route(f"GET {PROJECT}/issues")
    def issues(self, request, stage):
        query = request.url.params
        issues = [item for item in stage.items.values() if not item.branch and query["labels"] in item.labels]
        return _paged(request, [_item(stage, issue) for issue in issues if _STATES[issue.state] == query["state"]])

    @route(f"GET {ISSUE}")
    def issue(self, request, stage, number):
        return _item(stage, stage.items[int(number)])

    @route(f"GET {ISSUE}/notes")
    def issue_notes(self, request, stage, number):
        return _notes(request, stage.items[int(number)])

    @route(f"GET {ISSUE}/resource_label_events")
    def label_events(self, request, stage, number):
        actions = {"label": "add", "unlabel": "remove"}
        events = [
            {
                "id": change.id,
                "action": actions[change.kind],
                "user": _user(change.author),
                "label": {"name": change.value},
                "created_at": iso(change.at),
            }
            for change in stage.items[int(number)].changes
            if change.kind in actions
        ]
        return _paged(request, events)
