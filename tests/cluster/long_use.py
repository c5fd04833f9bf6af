"""All that rides the link, room on the nodes, and what the daemon and its nodes refuse."""

import json
import signal
import socket
import socketserver
import ssl
from contextlib import suppress

import pytest

from hopd.drivers.nomad.credentials import Credentials
from hopd.drivers.nomad.tunnel import CONFIG_VARIABLE, DAEMON_NAME, FOLDER_VARIABLE, dialling_context
from tests.cluster.nomad import HUB
from tests.support.daemon import HOPD, daemon_at_work, finished, run
from tests.support.internet import PUBLIC, Greeter, serving
from tests.support.model_api import bash, say
from tests.support.waiting import PATIENCE, eventually
from tests.support.web import fetch, login_headers
from tests.system.test_apps import bearer, serve


def test_the_real_agent_works_and_asks_from_a_node(me, api, cluster):
    me.set_secret("CLAUDE_CODE_OAUTH_TOKEN", token := "sk-ant-oat01-made-up")
    script = api.script(bash("box-guest ask Which --options A,B > /wrk/answer"), say("Chosen."))
    with me.start("fixer:claude-code:small", f"box-guest agent choose {script}") as agent:
        ask = me.await_ask("Which")
        assert token not in json.dumps([cluster.ask("GET", f"job/{job}") for job in cluster.jobs()])
        me.cli("answer", ask["id"], "B").ok()
        assert "Chosen." in finished(agent).ok()
    assert script.requests[0].headers["authorization"] == f"Bearer {token}"
    assert me.events("fixer")[-1]["result"] == "Chosen."
    me.cli("move fixer", cluster.other(me.box("fixer")["node"]).name).ok()
    assert me.ssh("fixer", "cat /wrk/answer").ok() == "B\n"


def test_terminals_forwards_bulk_and_egress_ride_the_link(me):
    assert me.ssh("user::small", "tty", options=["-tt"]).ok().startswith("/dev/pts/")
    bulk = bytes(range(256)) * 200_000
    assert me.ssh("user", "cat", stdin=bulk).stdout == bulk
    me.ssh("user", "echo served > page; nohup python3 -m http.server 8000 >/dev/null 2>&1 &").ok()
    forward = {"options": ["-W", "localhost:8000"], "stdin": "GET /page HTTP/1.0\r\n\r\n"}
    eventually(lambda: me.ssh("user", **forward).out.endswith("served\n"), "the page through a forward")

    greeting = f"head -1 < /dev/tcp/{PUBLIC}/25"
    with serving(socketserver.ThreadingTCPServer((PUBLIC, 25), Greeter)):
        assert "hello" not in me.ssh("user", greeting).out
        me.cli("egress set user open").ok()
        assert me.ssh("user", greeting).ok() == "220 hello\n"


def test_surfaces_and_apps_ride_the_link_too(me, daemon):
    url = me.ssh("shown::small", "box-guest surface page from-a-node").ok().strip()
    assert fetch(f"{url}/content", headers=login_headers(daemon, me)).text.endswith("from-a-node")
    assert fetch(f"{serve(me, 'shown')}/echo", headers=bearer(me)).json()["path"] == "/echo"


def test_snapshots_and_delegated_forks_start_beside_their_source(me):
    me.ssh("source::small", "echo work > file").ok()
    home = me.box("source")["node"]
    me.cli("snapshot save source golden").ok()
    names = me.cli("delegate --fork source --copies 4 cat file").ok().split()
    assert [(box["result"], box["node"]) for box in me.json("wait", *names)] == [("work", home)] * 4
    me.cli("rm --purge source").ok()
    assert me.json("new later --snapshot golden")["node"] == home
    me.cli("snapshot rm golden").ok()
    assert me.ssh("later", "cat file").ok() == "work\n"


def test_an_idle_box_makes_room_on_the_node_where_it_is_needed(me):
    me.cli("delegate --size large true").refused(4, "more than any node allows")
    homes = {name: me.json("new", name)["node"] for name in ("first", "second")}
    assert set(homes.values()) == {"north", "south"}
    me.cli("snapshot save second golden").ok()
    assert me.json("new third --snapshot golden")["node"] == homes["second"]
    assert [box["state"] for box in me.json("ps")] == ["running", "suspended", "running"]
    me.cli("snapshot rm golden").ok()


def test_a_spare_box_waits_on_a_node(controller, cluster):
    with controller(8425, "--warm", "1") as daemon:
        me = daemon.start().person("bob")
        me.ssh("first::small", "true").ok()
        daemon.await_log("a spare box is ready")
        jobs = cluster.jobs("box")
        box = me.json("new second --size small")
        assert box["node"] in cluster.nodes and any(box["id"] in job for job in jobs)
        me.cli("rm --purge first second").ok()
        daemon.await_log("a spare box is ready", 2)
        assert daemon.stop() == 0
        daemon.start()
        cluster.await_nothing_left()


def test_a_daemon_with_no_cluster_has_nowhere_to_move_a_box(api):
    with daemon_at_work(api.url, "--driver", "container") as daemon:
        me = daemon.start().person("bob")
        me.ssh("local", "true").ok()
        me.cli("move local north").refused(4, "--driver nomad")
        assert "NODE" not in me.cli("ps").ok()


def test_only_a_jobs_own_task_is_let_in(me, cluster, tmp_path):
    me.ssh("guarded::small", "echo mine > /dev/shm/file").ok()
    (job,) = cluster.jobs("box")
    (allocation,) = cluster.ask("GET", f"job/{job}/allocations")
    task_config = cluster.ask("GET", f"job/{job}")["TaskGroups"][0]["Tasks"][0]["Env"][CONFIG_VARIABLE]
    given = json.loads(task_config)

    def first_words(daemon, own):
        with socket.create_connection((HUB, 8423), PATIENCE) as plain:
            with dialling_context(daemon, own).wrap_socket(plain, server_hostname=DAEMON_NAME) as secure:
                return secure.recv(1)

    other = Credentials(tmp_path / "other.pem")
    assert first_words(given["daemon"], given["own"])
    with pytest.raises(ssl.SSLCertVerificationError):
        first_words(other.certificate, given["own"])
    with suppress(ssl.SSLError, ConnectionError):
        assert not first_words(given["daemon"], other.issue(job))

    env = {CONFIG_VARIABLE: task_config, FOLDER_VARIABLE: str(tmp_path / "node"), "NOMAD_ALLOC_ID": allocation["ID"]}
    assert run(f"{HOPD[0]}-node", env=env).status == 1 and not (tmp_path / "node").exists()
    assert me.ssh("guarded", "cat /dev/shm/file").ok() == "mine\n"

    me.cli("suspend guarded").ok()
    with suppress(ssl.SSLError, ConnectionError):
        assert not first_words(given["daemon"], given["own"])


def test_an_image_that_does_not_match_its_digest_is_not_kept(me, cluster, daemon):
    me.cli("new good --size small").ok()
    (record,) = daemon.state.glob("drivers/nomad/digests/base.*")
    digest = record.read_text()
    assert (cluster.nodes[me.box("good")["node"]].store / "images" / digest / "root.ext4").stat().st_blocks < 2 << 21
    record.write_text("0" * 64)
    try:
        refused = me.cli("new bad --size small")
    finally:
        record.write_text(digest)
    assert refused.status == 75 and "does not have its digest" in refused.err
    assert not [path for node in cluster.nodes.values() for path in node.store.glob("images/000*")]


def test_a_token_that_only_reads_nodes_runs_boxes_but_opens_no_drained_node(controller, cluster):
    with controller(8426) as daemon:
        daemon.env["NOMAD_TOKEN"] = cluster.token("read")
        me = daemon.start().person("bob")
        home = me.json("new stuck --size small")["node"]
        with cluster.drained(home):
            refused = me.cli("move stuck", cluster.other(home).name)
            assert refused.status == 75 and "token may not open it" in refused.err
        assert me.box("stuck")["node"] == home
        me.cli("rm --purge stuck").ok()
        cluster.await_nothing_left()


@pytest.mark.parametrize(
    ("variables", "phrase"),
    [
        ({"NOMAD_TOKEN": ""}, "refused the daemon's token"),
        ({"NOMAD_NAMESPACE": "default"}, "refused the daemon's token"),
        ({"NOMAD_CLIENT_CERT": "", "NOMAD_CLIENT_KEY": ""}, "does not answer"),
        ({"NOMAD_CACERT": ""}, "certificate verify failed"),
        ({"NOMAD_TLS_SERVER_NAME": "other.test"}, "certificate verify failed"),
        ({"NOMAD_CACERT": "/nowhere.pem"}, "NOMAD_CACERT or NOMAD_CAPATH cannot be used"),
        ({"NOMAD_ADDR": "nomad:4646"}, "NOMAD_ADDR cannot be"),
        ({"HOPD_NODE_ADDRESS": "0.0.0.0:8427"}, "--node-address"),
    ],
)
def test_a_daemon_that_cannot_use_the_cluster_says_why(controller, variables, phrase):
    with controller(8427) as daemon:
        daemon.env |= variables
        daemon.hopd("serve", *daemon.flags).refused(75, phrase)


@pytest.mark.parametrize("variable", ["NOMAD_CAPATH", "NOMAD_SKIP_VERIFY"])
def test_the_other_ways_of_trusting_nomad(controller, tmp_path, variable):
    with controller(8427) as daemon:
        (tmp_path / "ca.pem").symlink_to(daemon.env.pop("NOMAD_CACERT"))
        daemon.env[variable] = str(tmp_path) if variable == "NOMAD_CAPATH" else "true"
        listing = {it["name"]: it["state"] for it in daemon.start().person("bob").json("drivers")}
        assert listing["nomad"] == "ready"


def test_a_restored_controller_finds_its_boxes_on_their_nodes(controller, cluster):
    with controller(8426) as lost:
        person = lost.start().person("owner")
        person.ssh("kept::small", "echo before > file").ok()
        lost.hopd("backup", lost.folder / "backup.tar", "--with-key").ok()
        person.cli("suspend kept").ok()  # So that it runs in a job of which the backup knows nothing.
        person.ssh("kept", "echo after >> file").ok()
        lost.stop(signal.SIGKILL)
        run("rm", "-rf", lost.state).ok()
        lost.hopd("restore", lost.folder / "backup.tar").ok()
        lost.start().hopd("ssh-config").ok()
        assert person.ssh("kept", "cat file").ok() == "before\nafter\n"
        person.cli("rm --purge kept").ok()
        cluster.await_nothing_left()
