"""Fills a daemon with every kind of record, and reads them all back as their owner would."""

import json
import re
import sqlite3
from contextlib import closing

from hopd.store.pull_records import LabelledIssueRecord, Pull
from hopd.store.schema import MIGRATIONS
from tests.support.archives import tar_of
from tests.support.model_api import bash, say
from tests.support.web import fetch, login_headers

THIS_VERSION = len(MIGRATIONS)


def fill(daemon, person, api):
    person.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    person.set_secret("PLAIN", "an earlier value")
    person.set_secret("PLAIN", "a plain välue")
    person.set_secret("BOUND", "for-one-host", "-w", "team", "--host", "api.example.org")
    person.cli("home set -w team", stdin=tar_of({".gitconfig": "[alias]\nst = status\n"})).ok()
    person.cli("new kept --image claude --label team=red --env MODE=test --always-on").ok()
    person.ssh(
        "kept", "echo shared > /wrk/file; ln -s /etc/passwd /wrk/link; echo own > file; curl -s example.org; true"
    ).ok()
    person.cli("snapshot save kept golden").ok()
    person.cli("session start kept", api.script(bash("echo working"), say("Hello from a session"))).ok()
    person.cli("wait kept").ok()
    person.cli("delegate --name task --check test -s made -- box-guest ask Colour > made; echo finished").ok()
    person.cli("answer", person.await_ask("Colour")["id"], "blue").ok()
    person.cli("wait task").ok()
    token = person.json("token new laptop")["token"]
    url = person.ssh("kept", "box-guest surface report '<h1>Report</h1>'").ok().strip()
    fetch(f"{url}/events", "POST", login_headers(daemon, person), data={"data": "1"})
    for command in (
        "expose kept 8000",
        "notify set http://127.0.0.1:1/topic",
        f"user quota {person.name} --boxes 9",
    ):
        person.cli(command).ok()
    tasks = 'batch_cost = 5\n[[task]]\nkey = "branch"\ntask = "git init -q app; echo work > app/file"\n'
    person.cli("apply", stdin=tasks).ok()
    person.cli("wait branch").ok()
    person.cli("image build tiny", stdin=tar_of({"Dockerfile": "FROM scratch\nCOPY . /"})).ok()
    person.cli("rm --purge image-builder").ok()
    # So far off that it is never due in a test that opens this state.
    person.cli("schedule set seldom --every 3650d", stdin=tasks).ok()
    person.cli("project set app", stdin='setup = "echo prepared > ~/note"').ok()
    person.cli("project refresh app").ok()
    key = {"X-API-KEY": person.json("e2b --label ci=1 --ttl 3650d")["E2B_API_KEY"]}
    sandbox = fetch(f"{daemon.url}/e2b/sandboxes", "POST", key, json={"metadata": {"a key": "kept"}}).json()
    fetch(f"{daemon.url}/e2b/sandboxes/{sandbox['sandboxID']}/pause", "POST", key).raise_for_status()
    person.cli("new lead --spawn 1").ok()
    person.ssh("lead", "box-guest fleet new child").ok()
    person.ssh("kept", "box-guest status needs-you look at this").ok()
    for command in (
        "delegate --name twice -- 'git init -q app; echo $HOPBOX_RUN | tee app/file > report.md'",
        "wait twice",
        "retry twice",
        "wait twice",
        "delegate --name binned -- 'echo in the trash > note'",
        "wait binned",
        "rm binned",
        "merge branch --name merged",
        "wait merged",
    ):
        person.cli(command).ok()
    # Nothing listens there, so the token is stored untried.
    person.cli("forge set 127.0.0.1:1 --kind gitea", stdin="a-made-up-token").ok()
    person.cli("endpoint set own http://127.0.0.1:1 --api openai --model m --free", stdin="a-made-up-key").ok()
    add_what_only_a_forge_makes(daemon, person.box("merged")["id"])
    person.cli("cap set 0.0001 --per month").ok()
    person.cli("delegate --name capped --agent --attach notes.txt Wait at the cap", stdin="attached").ok()
    person.cli("answer", person.await_ask("has been reached")["id"], "stop").ok()
    person.cli("wait capped")
    return token


def add_what_only_a_forge_makes(daemon, box_id):
    """Writes the rows of a merged pull request and of an issue, since this daemon has no forge that answers."""
    with closing(sqlite3.connect(daemon.state / "hopd.db", timeout=30)) as database, database:
        ((user_id,),) = database.execute("SELECT user_id FROM boxes WHERE id = ?", [box_id])
        place = {"user_id": user_id, "host": "127.0.0.1:1", "repository": "me/app", "box_id": box_id}
        url = "https://127.0.0.1:1/me/app"
        branches = {"branch": "hopd/merged", "base": "main", "git_url": url, "url": f"{url}/pulls/2"}
        pull = Pull(id="p1", workspace="default", number=2, state="merged", handled=["review-1"], **place, **branches)
        for record in (pull, LabelledIssueRecord(number=1, project="app", labelled_at=1, **place)):
            fields = record.model_dump()
            values = [json.dumps(value) if isinstance(value, list) else value for value in fields.values()]
            marks = ", ".join("?" * len(fields))
            database.execute(f"INSERT INTO {record.table} ({', '.join(fields)}) VALUES ({marks})", values)
        database.execute("UPDATE errands SET pull_id = 'p1' WHERE box_id = ?", [box_id])


def read(daemon, person, version=THIS_VERSION):
    """All that does not depend on the host, or on whether a box is running. A `version` had only some of it."""
    (session,) = person.json("session ls")
    commands = ["secret ls", "token ls", "session ls", "log task", "diff task", "show task", "egress show kept"]
    found = {command: person.json(command) for command in commands}
    found["session log"] = person.json("session log", session["session"])
    found["kept"] = {key: person.box("kept")[key] for key in ("id", "labels", "result", "cost_usd")}
    del found["show task"]["node"]
    if version > 1:
        (surface,) = person.json("surfaces")
        found["surface"] = fetch(f"{surface['url']}/content", headers=login_headers(daemon, person)).text.split(
            "</script>"
        )[1]
        found["webhook"], found["quota"] = person.json("notify show")["host"], person.json("whoami")["limits"]["boxes"]
        found["home"], found["trace"] = person.json("home ls"), person.json("trace kept")
        found["images"] = [image["description"] for image in person.json("images") if "shared" in image]
        found["parents"] = sorted(filter(None, (box["parent"] for box in person.json("ps"))))
        found["schedules"] = person.json("schedule ls")
        listing = person.ssh("branch", "git-upload-pack app", stdin="0000").out
        found["branch"] = listing if version > 7 else re.sub(r"\w+ refs/attempts/1\n", "", listing)
        found["ports"] = list(person.json("show kept")["ports"])
    if version > 7:
        found["attempts"] = person.json("show twice")["attempts"]
        found["outputs"] = [person.cli("output twice report.md --attempt", number).ok() for number in "12"]
        found["attempts' refs"] = person.ssh("twice", "git-upload-pack app", stdin="0000").out
        found["trash"] = [box["id"] for box in person.json("trash ls")]
        found["usage"] = person.json("usage --since 3650d --by box,model")["rows"]
    if version > 9:
        found["projects"] = [[project["name"], project["options"]] for project in person.json("project ls")]
        found["merged"] = {key: person.json("show merged")[key] for key in ("merged", "pull_request")}
        found["caps"] = [[cap["name"], cap["per"], cap["dollars"]] for cap in person.json("cap ls")]
        found["endpoints"] = [[one["name"], one["url"], one["has_key"]] for one in person.json("endpoint ls")]
        found["forges"] = [[forge["host"], forge["kind"]] for forge in person.json("forge ls")]
    return found


def opens_mcp(daemon, token):
    return fetch(f"{daemon.url}/mcp", "POST", {"Authorization": f"Bearer {token}"}, json={}).status_code != 401


FLAGS = ("--driver", "container", "--egress-allow-private", "127.0.0.1", "--trash-for", "3650d")
