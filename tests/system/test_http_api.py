"""The HTTP API of a real daemon: from curl, as a stream, from a generated client, and under a schema fuzzer."""

import base64
import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.support.daemon import daemon_at_work, run
from tests.support.http_api import client_for, events_of
from tests.support.internet import own_network
from tests.support.web import fetch

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".venv/api-tools/bin"
USES_THE_CLIENT = """
import sys
from hopd_client import AuthenticatedClient
from hopd_client.api.boxes import ps, rm, show
from hopd_client.api.tasks import delegate, diff, wait
from hopd_client.models import DelegateRequest, Failure

client = AuthenticatedClient(sys.argv[1], sys.argv[2])
request = DelegateRequest(task="echo hi | tee greeting", name="job", label=["via=client"], timeout=60)
made = [delegate.sync(client=client, body=request, idempotency_key="once")[0].id for _ in range(2)]
(receipt,) = wait.sync("job", client=client)
print(made[0] == made[1], receipt.status.value, receipt.run.outputs[0].path, receipt.created_at.year > 2000)
print([box.name for box in ps.sync(client=client, label=["via=client"])], rm.sync("job", client=client).removed)
failure = show.sync("job", client=client)
print(isinstance(failure, Failure), failure.error.code, failure.error.field)
"""


@pytest.fixture
def token(newcomer):
    return newcomer.json("token new ci")["token"]


@pytest.fixture
def http(daemon, token):
    with client_for(daemon, token) as client:
        yield client


def test_the_commands_of_the_manual_work_with_curl(daemon, newcomer, token):
    page = (ROOT / "docs/http-api.md").read_text()
    script = "\n".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    script = script.replace("http://localhost:8422", f"http://127.0.0.1:{daemon.http_port}")
    printed = run("bash", "-euc", f"{script}\n{script}", env={"PATH": os.environ["PATH"], "TOKEN": token}).ok()
    (box,) = newcomer.json("ps")
    assert (box["status"], box["labels"]) == ("done", {"via": "ci"})
    assert printed.count("event: end") == 2 and "hello from a box" in printed


def test_a_log_streams_and_is_picked_up_where_it_was_left(newcomer, http):
    http.post("/tasks", json={"name": "job", "task": "echo one; box-guest ask Go; echo two"}).raise_for_status()
    with events_of(http, "/boxes/job/log", params={"follow": True}) as events:
        position = next(position for _, position, page in events if "one" in json.dumps(page))
    http.post(f"/asks/{newcomer.await_ask('Go')['id']}/answer", json={"answer": "yes"}).raise_for_status()
    http.get("/boxes/job/wait").raise_for_status()
    http.post("/boxes/job/retry").raise_for_status()
    newcomer.await_ask("Go")
    with events_of(http, "/boxes/job/log?follow=true", headers={"Last-Event-ID": position}) as events:
        *pages, last = events
    lines = [event["data"] for _, _, page in pages for event in page["events"]]
    assert "two" in lines[-1] and not any("one" in line for line in lines) and last[0] == "end"
    assert http.get("/boxes/gone/log?follow=true").status_code == 404


def test_events_stream_until_the_token_is_revoked(newcomer, http):
    with events_of(http, "/events") as events:
        assert next(events)[2]["type"] == "ready"
        newcomer.cli("delegate --name job exit 3").ok()
        assert next(event for *_, event in events if event["box"]["status"] == "failed")["box"]["name"] == "job"
        newcomer.cli("token rm ci").ok()
        name, _, data = list(events)[-1]
    assert name == "error" and "revoked" in data["error"]["message"]


def test_a_command_and_a_patch_that_is_not_text(newcomer, http):
    start = "mkdir app; cd app; git init -q; git commit -qm Start --allow-empty"
    http.post("/tasks", json={"name": "job", "setup": start, "task": r"printf 'caf\xe9\n' > menu", "keep": True})
    assert http.get("/boxes/job/wait").json()[0]["status"] == "done"
    assert b"+caf\xe9\n" in base64.b64decode(http.get("/boxes/job/diff").json()["base64"])
    executed = http.post("/boxes/job/exec", json={"command": "ls app; exit 3"}).json()
    assert executed == {"output": "menu\n", "exit_code": 3, "truncated": False}


@pytest.mark.extended
def test_a_client_that_is_generated_from_the_description(daemon, token, tmp_path):
    url = f"http://127.0.0.1:{daemon.http_port}"
    (tmp_path / "openapi.json").write_bytes(fetch(f"{url}/api/v1/openapi.json").content)
    env = {"PATH": f"{TOOLS}:{Path(sys.executable).parent}", "PYTHONPATH": str(tmp_path)}
    generate = ("generate", "--path", tmp_path / "openapi.json", "--meta", "none", "--fail-on-warning")
    run(TOOLS / "openapi-python-client", *generate, "--output-path", tmp_path / "hopd_client", env=env).ok()
    assert run(TOOLS / "python", "-c", USES_THE_CLIENT, url, token, env=env).ok().splitlines() == [
        "True done greeting True",
        "['job'] ['job']",
        "True not_found box",
    ]


@pytest.mark.extended
def test_a_schema_fuzzer_finds_nothing(tmp_path):
    """The daemon has a network with no way out, since the fuzzer makes up the URLs of webhooks and repositories."""
    with own_network(), daemon_at_work("http://127.0.0.1:1", "--driver", "container", "--egress", "none") as daemon:
        fuzzer = daemon.start().person("fuzzer", "--admin")
        fuzzer.cli("delegate --name job --label via=ci echo hi > file").ok()
        fuzzer.cli("wait job").ok()
        fuzzer.cli("user quota fuzzer --boxes 3").ok()
        url = f"http://127.0.0.1:{daemon.http_port}"
        env = {"TOKEN": fuzzer.json("token new fuzzing-it")["token"]}
        options = ("--config-file", ROOT / "tests/fuzz/schemathesis.toml", "run", "--url", url)
        seed = ("--seed", os.environ.get("FUZZ_SEED", "1"), "--max-examples", os.environ.get("FUZZ_EXAMPLES", "10"))
        result = run(TOOLS / "schemathesis", *options, *seed, f"{url}/api/v1/openapi.json", env=env, cwd=tmp_path)
        assert result.status == 0, result.out
        with client_for(daemon, env["TOKEN"]) as client:  # Had it revoked its own token, it would have tested little.
            assert client.get("/whoami").json()["name"] == "fuzzer"
