"""Users, keys, quotas and the audit."""

import json
from pathlib import Path

import pytest

from tests.support import stand_in
from tests.support.daemon import finished, run
from tests.support.waiting import PATIENCE, eventually
from tests.support.web import fetch, login_headers


@pytest.fixture(scope="module")
def admin(daemon):
    return daemon.person("admin", "--admin")


def public_key(person):
    return Path(f"{person.key}.pub").read_text()


def test_an_admin_adds_users_from_files_as_people_save_them(admin, daemon):
    ada, laptop = daemon.stranger("ada"), daemon.stranger("adas-laptop")
    putty = run("ssh-keygen", "-e", "-f", laptop.key).ok()
    both = f"\ufeff# work\n{public_key(ada)}\n{putty}".replace("\n", "\r\n")
    admin.cli("user add ada", stdin=ada.key.read_text()).refused(2, "private key")
    assert ada.key.read_text().splitlines()[2].encode() not in daemon.stored_bytes()
    admin.cli("user add Ada", stdin=both).ok()
    assert ada.json("whoami")["name"] == laptop.json("whoami")["name"] == "ada"
    assert {"name": "ada", "admin": False, "keys": ada.json("whoami")["keys"]} in admin.json("user ls")
    ada.cli("key add", stdin=public_key(admin)).refused(4, "someone else's")
    admin.cli("user rm admin").refused(4, "last admin")


def test_removing_a_key_ends_all_that_it_opened_and_nothing_else(newcomer, daemon, tmp_path):
    lost = daemon.stranger("lost")
    (first,) = newcomer.json("key ls")
    newcomer.cli("key rm", first["fingerprint"]).refused(4, "only key")
    newcomer.cli("key add", stdin=" ".join(public_key(lost).split()[:2]) + " old laptop\n").ok()
    doors = {
        person: (
            {"Authorization": f"Bearer {person.json('token new', person.name)['token']}"},
            login_headers(daemon, person),
        )
        for person in (newcomer, lost)
    }
    master = ("-o", "ControlMaster=yes", "-o", f"ControlPath={tmp_path}/master")
    with lost.start("box", "echo in; cat", options=master) as cut, newcomer.start("box", "echo in; cat") as kept:
        assert cut.stdout.readline() == kept.stdout.readline() == b"in\n"
        newcomer.cli("key rm old laptop").ok()
        assert cut.wait(PATIENCE) == 255
        assert lost.ssh("box", "true", options=master[2:]).status == 255
        assert finished(kept).status == 0
    for person, (token, login) in doors.items():
        statuses = (
            fetch(f"{daemon.url}/mcp", "POST", token, json={}).status_code,
            fetch(daemon.url, "GET", login).status_code,
        )
        assert (statuses == (401, 401)) if person is lost else 401 not in statuses


@pytest.mark.parametrize("door", ["ssh", "host"])
def test_removing_a_user_stops_their_work_and_keeps_it_until_a_purge(admin, newcomer, daemon, door):
    name, remove = newcomer.name, admin.cli if door == "ssh" else daemon.hopd
    newcomer.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    stand_in.install(newcomer, "echo kept > /wrk/file; sleep 600")
    stand_in.start_run(newcomer, "odd")
    newcomer.cli("snapshot save odd saved").ok()
    newcomer.cli("delegate --name task echo half > work; box-guest ask Anyone").ok()
    newcomer.await_ask("Anyone")
    ids, login = [box["id"] for box in newcomer.json("ps")], login_headers(daemon, newcomer)
    with newcomer.start("cli", "asks --follow") as follower:
        follower.stdout.readline()
        remove("user", "rm", name).ok()
        assert follower.wait(PATIENCE) == 255
    eventually(lambda: not any(map(daemon.machine_processes, ids)), "their boxes end")
    assert name in admin.cli("user ls --removed").ok()

    admin.cli("user add", name, stdin=public_key(newcomer)).ok()
    newcomer.await_box("odd", status="cancelled", state="suspended")
    newcomer.await_box("task", status="cancelled")
    assert "+half" in newcomer.cli("diff task").ok() and newcomer.ssh("odd", "cat /wrk/file").ok() == "kept\n"
    assert fetch(daemon.url, headers=login).status_code == 401

    drives = set(daemon.state.glob("drives/*/file"))
    remove("user", "rm", name).ok()
    remove("user", "rm", name, "--purge").ok()
    eventually(lambda: name not in admin.cli("user ls --removed").ok().split(), "the purge end")
    assert not any(list(daemon.state.glob(f"*/{box}")) for box in ids) and not any(map(Path.exists, drives))
    admin.cli("user add", name, stdin=public_key(newcomer)).ok()
    assert newcomer.json("ps") == newcomer.json("secret ls") == newcomer.json("snapshot ls") == []


def test_past_its_quota_wrk_takes_no_writes_and_a_growing_box_is_suspended(admin, newcomer, alice):
    admin.cli("user quota", newcomer.name, "--wrk 20M --disk 60M").ok()
    newcomer.ssh("hog", "echo small > /wrk/small; head -c 21M /dev/zero > /wrk/big; head -c 20M /dev/zero > pad").ok()
    eventually(lambda: newcomer.ssh("hog", "cp /wrk/small /wrk/copy").status, "a write be refused")
    assert "over its quota" in newcomer.box("hog")["message"]
    alice.ssh("neighbour", "echo fine > /wrk/file").ok()
    assert newcomer.ssh("hog", "cat /wrk/small; rm /wrk/big").ok() == "small\n"
    eventually(lambda: newcomer.ssh("hog", "cp /wrk/small /wrk/copy").status == 0, "a write be taken")

    newcomer.ssh("hog", "head -c 80M /dev/zero > big")
    assert "quota of 60M of disk" in newcomer.await_box("hog", state="suspended")["message"]
    newcomer.cli("new another").refused(4, "quota of 60M")
    newcomer.cli("snapshot save hog more").refused(4, "quota of 60M")
    newcomer.ssh("hog", "rm big").ok()
    newcomer.cli("new another").ok()


def test_the_audit_names_who_did_what_and_holds_no_secret(admin, newcomer, daemon):
    newcomer.set_secret("TOKEN", "very-private")
    newcomer.cli("secret set sk-typed-in-the-wrong-place").refused(2)
    newcomer.cli("delegate --name job echo private task").ok()
    newcomer.ssh("box", "echo private command").ok()
    newcomer.cli("ps").ok()
    newcomer.cli("audit").refused(4, "only an admin")
    assert fetch(f"{daemon.url}/boxes/box/stop", "POST", login_headers(daemon, newcomer)).status_code == 404
    deeds = admin.json("audit --user", newcomer.name)
    assert [(it["door"], it["action"], it["subject"], it["outcome"]) for it in deeds] == [
        ("ssh", "secret set", "TOKEN", "ok"),
        ("ssh", "delegate", "job", "ok"),
        ("ssh", "enter", "box", "ok"),
        ("ssh", "audit", "", "refused"),
        ("ssh", "login", "", "ok"),
        ("web", "log in", "", "ok"),
        ("web", "stop", "box", "not_found"),
    ]
    assert {it["key"] for it in deeds} == set(newcomer.json("whoami")["keys"])
    assert f"user add {newcomer.name}" in admin.cli("audit --user (operator)").ok()
    assert "private" not in json.dumps(admin.json("audit --limit 100000"))
