"""The HTTP API's rules: how it reads a request, what it says of a bad one, and when a request is a repeat."""

import asyncio
import json

import httpx2
import pytest

from hopd.doors.http_api.door import ApiDoor
from tests.support.archives import tar_of
from tests.support.receipts import settled


class Program:
    def __init__(self, daemon, token):
        self._daemon = daemon
        self._headers = {"Authorization": f"Bearer {token}"}

    async def send(self, method, path, key=None, headers=(), **options):
        headers = self._headers | dict(headers) | ({} if key is None else {"Idempotency-Key": key})
        transport = httpx2.ASGITransport(ApiDoor(self._daemon.fleet))
        async with httpx2.AsyncClient(transport=transport, base_url="http://hopd.test/api/v1") as client:
            return await client.request(method, path, headers=headers, **options)

    def request(self, *arguments, **options):
        return self._daemon.run(self.send(*arguments, **options))

    def ok(self, *arguments, **options):
        reply = self.request(*arguments, **options)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def refused(self, status, *arguments, **options):
        reply = self.request(*arguments, **options)
        assert reply.status_code == status, reply.text
        error = reply.json()["error"]
        assert error["message"] and error["hint"]
        return error


@pytest.fixture
def program(me, daemon):
    return Program(daemon, me.json("token new ci")["token"])


def names_of(boxes):
    return [box["name"] for box in boxes]


def test_a_task_is_handed_out_and_read_as_the_commands_read_it(me, program):
    (box,) = program.ok("POST", "/tasks", json={"task": "echo hi", "label": {"via": "ci", "try": 2}, "timeout": 90})
    (receipt,) = program.ok("GET", f"/boxes/{box['id']}/wait")
    assert (receipt["status"], receipt["labels"]) == ("done", {"via": "ci", "try": "2"})
    assert program.ok("GET", "/boxes", params={"label": "via=ci"}) == me.json("ps") != []
    assert program.ok("GET", f"/boxes/{box['name']}") == me.json("show", box["name"])
    assert program.ok("GET", f"/boxes/{box['name']}/log") == me.json("log", box["name"])
    assert program.ok("DELETE", "/boxes", params={"label": "via=ci"}) == {"removed": [box["name"]]}


@pytest.mark.parametrize(
    ("fields", "count"),
    [({"task": "true"}, 1), ({"task": "true", "copies": 3}, 3), ({"task": "a\nb", "each": True}, 2)],
)
def test_a_request_that_is_sent_again_makes_nothing(me, daemon, program, fields, count):
    made = names_of(program.ok("POST", "/tasks", "run-1", json=fields | {"label": {"a": "1", "b": "2"}}))
    daemon.kill()
    daemon.start()
    assert names_of(program.ok("POST", "/tasks", "run-1", json={"labels": {"b": "2", "a": "1"}} | fields)) == made
    assert names_of(me.json("ps")) == made and len(made) == count


def test_the_same_request_twice_at_once_makes_one_task(me, daemon, program):
    async def both():
        return await asyncio.gather(*(program.send("POST", "/tasks", "k", json={"task": "true"}) for _ in range(2)))

    assert [names_of(reply.json()) for reply in daemon.run(both())] == [names_of(me.json("ps"))] * 2


def test_a_key_stands_for_one_request_of_one_scope(me, daemon, program):
    (first,) = program.ok("POST", "/tasks", "k", json={"task": "true"})
    assert program.refused(409, "POST", "/tasks", "k", json={"task": "false"})["cause"] == "key_reused"
    elsewhere = Program(daemon, me.json("token new team -w team")["token"])
    assert elsewhere.ok("POST", "/tasks", "k", json={"task": "false"})[0]["workspace"] == "team"
    me.cli("rm", first["name"]).ok()
    assert program.ok("POST", "/tasks", "k", json={"task": "true"})[0]["id"] != first["id"]


def test_a_refused_request_does_not_use_up_its_key(program):
    program.refused(404, "POST", "/tasks", "k", json={"task": "true", "fork": "source"})
    assert len(program.ok("POST", "/tasks", "k", json={"task": "true"})) == 1


def test_a_key_is_refused_where_it_would_not_be_honoured(program):
    assert "Idempotency-Key" in program.refused(400, "POST", "/boxes", "k", json={"name": "web"})["message"]
    assert program.ok("GET", "/boxes") == []


def test_a_task_takes_the_key_of_a_task_file(me, program):
    program.ok("POST", "/tasks", json={"key": "nightly", "task": "true"})
    assert "applied before" in me.cli("apply", stdin='[[task]]\nkey = "nightly"\ntask = "true"').ok()
    assert names_of(me.json("ps")) == ["nightly"]


@pytest.mark.parametrize(
    ("fields", "status", "field", "phrase"),
    [
        ({"task": None}, 400, "task", "valid string"),
        ({"task": " "}, 400, "task", "1 character"),
        ({"task": "x" * (2**20 + 1)}, 400, "task", "task is over 1 MiB"),
        ({"task": "\ud800"}, 400, "task", "string"),
        ({"lable": {}}, 400, "lable", "did you mean label?"),
        ({"label": {"a=b": "c"}}, 400, "label", "="),
        ({"label": {"a b": "c"}}, 400, "label", "KEY=VALUE"),
        ({"label": {"a": None}}, 400, "label", "must be text"),
        ({"label": {f"k{number}": "" for number in range(5000)}}, 400, "label", "200 pairs"),
        ({"label": {}, "labels": {}}, 400, "label", "given twice"),
        ({"env": {"PATH": "/"}}, 400, "env", "set by hopd"),
        ({"agent": "yes"}, 400, "agent", "boolean"),
        ({"copies": 0}, 400, "copies", "copies must be at least 1"),
        ({"copies": 1.5}, 400, "copies", "whole number"),
        ({"timeout": "soon"}, 400, "timeout", "not a duration"),
        ({"timeout": 0}, 400, "timeout", "timeout cannot be 0"),
        ({"max_cost": -1}, 400, "max_cost", "max_cost is an amount above 0"),
        ({"model": "opus"}, 400, "model", "model is for an agent"),
        ({"egress": "opne"}, 400, "egress", "did you mean open?"),
        ({"size": "huge"}, 400, "size", "small"),
        ({"name": "a b"}, 400, "name", "not a valid box name"),
        ({"workspace": "a b"}, 400, "workspace", "not a valid workspace name"),
        ({"image": "bse"}, 404, "image", "did you mean base?"),
        ({"fork": "gone"}, 404, "fork", "no box"),
        ({"snapshot": "gone"}, 404, "snapshot", "no snapshot"),
    ],
    ids=lambda value: str(value)[:30].encode("ascii", "replace").decode(),
)
def test_an_error_names_the_field_and_the_next_step(program, fields, status, field, phrase):
    error = program.refused(status, "POST", "/tasks", content=json.dumps({"task": "true"} | fields))
    assert error["field"] == field and phrase in f"{error['message']} {error['hint']}", error
    assert program.ok("GET", "/boxes") == []


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "phrase"),
    [
        ("POST", "/tasks", b"", 400, "task is missing"),
        ("POST", "/tasks", b"task=true", 400, "not JSON"),
        ("POST", "/tasks", b'{"task": "caf\xe9"}', 400, "not JSON"),
        ("POST", "/tasks", b'["true"]', 400, "not a JSON object"),
        ("POST", "/tasks", b"[" * 100_000, 400, "nested"),
        ("POST", "/tasks", b" " * 9_000_000, 400, "8 MiB"),
        ("POST", "/tasks?agent=true", b'{"task": "true"}', 400, "takes no query"),
        ("DELETE", "/boxes/web", b'{"purge": true}', 400, "takes no body"),
        ("DELETE", "/boxes", b"", 400, "needs a box"),
        ("POST", "/boxes/web/stop", b'{"box": "db"}', 400, "given twice"),
        ("GET", "/boxes/web?attempt=1&attempt=2", b"", 400, "given twice"),
        ("GET", "/boxes?" + "label=a%3D1&" * 800, b"", 400, "200 times"),
        ("GET", "/tasks", b"", 405, "method"),
        ("GET", "/task", b"", 404, "no such path"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_request_is_never_misread(me, program, method, path, body, status, phrase):
    me.cli("new web").ok()
    assert phrase in program.refused(status, method, path, content=body)["message"]
    assert names_of(me.json("ps")) == ["web"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_is_read_as_windows_saves_it(me, program, encoding):
    (box,) = program.ok("POST", "/tasks", content='{"task": "echo café"}\r\n'.encode(encoding))
    assert settled(me, box["name"])[0]["task"] == "echo café"


def test_a_token_keeps_its_limits(me, daemon):
    me.cli("new web").ok()
    looking = Program(daemon, me.json("token new looking --read-only")["token"])
    assert names_of(looking.ok("GET", "/boxes")) == ["web"]
    assert looking.refused(403, "POST", "/tasks", json={"task": "true"})["cause"] == "not_permitted"
    timed = Program(daemon, me.json("token new timed --ttl 1h")["token"])
    timed.refused(403, "DELETE", "/boxes/web?purge=true")
    timed.refused(403, "POST", "/tokens", json={"name": "lasting"})
    Program(daemon, me.json("attach web")["token"]).refused(401, "GET", "/boxes/web")
    Program(daemon, "hopd_guessed").refused(401, "GET", "/boxes")
    timed.refused(403, "GET", "/boxes", headers={"Origin": "http://elsewhere.test"})


def test_files_notices_and_the_audit(me, daemon, program):
    program.ok("PUT", "/secrets/NAME", json={"value": "a b c"})
    assert program.ok("PUT", "/home", content=tar_of({".vimrc": "set nu"}))["files"] == [".vimrc"]
    assert me.ssh("box", "echo $NAME").ok() == "a b c\n"
    reply = program.request("POST", "/tasks", json={"task": "true", "name": "job", "timeout": "10m"})
    assert "10 minutes" in reply.headers["hopd-notice"]
    entry = daemon.person("root", "--admin").json("audit --user alice")[-1]
    assert (entry["door"], entry["action"], entry["subject"]) == ("api", "delegate", "job")


def test_the_feed_tells_only_of_what_its_token_reaches(me, daemon):
    me.cli("delegate --name old --label via=ci true").ok()
    settled(me, "old")
    feed = daemon.fleet.feed.follow(me.as_token("--label via=ci").principal)

    def until(is_last):
        events = [daemon.run(anext(feed))]
        while not is_last(events[-1]):
            events.append(daemon.run(anext(feed)))
        return events

    assert until(bool)[0].type == "ready"
    me.cli("new private").ok()
    me.cli("rm private").ok()
    me.cli("delegate --name job --label via=ci box-guest ask Colour").ok()
    events = until(lambda event: event.ask)
    me.cli("answer", events[-1].id, "red").ok()
    events += until(lambda event: event.box and event.box.state == "archived")
    assert {event.box.name for event in events if event.box} == {"job"} and events[-1].box.status == "done"
    assert [event.ask.question for event in events if event.type != "box"] == ["Colour"]
    old = me.box("old")["id"]
    me.cli("rm old").ok()
    assert until(lambda event: event.type == "removed")[-1].id == old
    me.cli("trash restore old").ok()
    assert until(lambda event: event.id == old)[-1].box.name == "old"
    daemon.run(feed.aclose())
