"""Egress, with real clients in real boxes. The daemon and all that it can dial are in a namespace of the test's own."""

import base64
import json
import shlex
import signal
import socketserver
import zipfile
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from hopd.egress.authority import Authority
from tests.support.daemon import daemon_at_work, finished, run
from tests.support.drivers import BOTH_DRIVERS, always_on_both_drivers
from tests.support.internet import OWN, PRIVATE, PUBLIC, Greeter, Site, own_network, serving, with_hosts
from tests.support.model_api import ModelApi
from tests.support.receipts import settled
from tests.support.waiting import eventually

TOKEN = "ghp_made_up_token"
NAMES = {
    PUBLIC: "site.test other.test api.site.test impostor.test",
    PRIVATE: "inside.test mirror.test",
    OWN: "self.test",
    "127.0.0.1": "localhost loop.test",
}
CURL = "curl -sS"


@pytest.fixture(scope="module", params=BOTH_DRIVERS)
def driver(request):
    return request.param


@pytest.fixture(scope="module")
def world(driver, tmp_path_factory, templates):
    folder = tmp_path_factory.mktemp("internet")
    authority = Authority(folder / "authority.pem")
    (folder / "hosts").write_text("".join(f"{address} {names}\n" for address, names in NAMES.items()))
    (folder / "www").mkdir()
    (folder / "www/hello").write_text("hello\n")
    flags = (
        "--driver",
        driver,
        "--egress-allow-private",
        "mirror.test",
        "--box-ca-file",
        folder / "authority.pem",
    )
    with ExitStack() as stack:
        stack.enter_context(own_network())
        plain = stack.enter_context(serving(Site(80, folder / "www")))
        secure = stack.enter_context(serving(Site(443, folder / "www", authority)))
        stack.enter_context(serving(socketserver.ThreadingTCPServer(("0.0.0.0", 25), Greeter)))
        api = stack.enter_context(ModelApi())
        daemon = stack.enter_context(
            daemon_at_work(api.url, *flags, command=with_hosts(folder / "hosts"), templates=templates)
        )
        del daemon.env["HOPD_EGRESS"]
        me = daemon.start().person("alice")
        me.ssh("net:claude:small", "true").ok()
        yield SimpleNamespace(folder=folder, plain=plain, secure=secure, api=api, daemon=daemon, me=me)


@pytest.fixture
def me(world):
    yield world.me
    world.me.cli("egress set net open").ok()


def reached(me, *urls):
    """Those of the URLs that answer."""
    script = "".join(f"curl -s -o /dev/null {url} && echo {url.split()[0]}\n" for url in urls)
    return me.ssh("net", script + "true").ok().split()


def outcomes(me):
    return {(it["host"], it["port"], it["outcome"]) for it in me.json("egress show net")["hosts"]}


@always_on_both_drivers
def test_by_default_the_public_internet_is_open_and_the_rest_is_not(me, world):
    public = ["http://site.test", "https://site.test", f"http://{PUBLIC}", "https://mirror.test"]
    closed = [f"http://{host}" for host in ("inside.test", "self.test", "loop.test", PRIVATE, OWN, "unknown.test")]
    assert reached(me, *public, *closed) == public
    assert me.ssh("net", "exec 3<>/dev/tcp/site.test/25; head -1 <&3").ok() == "220 hello\n"
    assert me.ssh("net", f"head -c 5000000 /dev/zero | {CURL} --data-binary @- https://site.test").ok() == "5000000"
    expected = {("site.test", 443, "contacted"), ("loop.test", 80, "refused"), ("unknown.test", 80, "failed")}
    assert expected <= outcomes(me)
    assert "not a public address" in me.cli("egress show net").ok()


@always_on_both_drivers
def test_in_a_vm_a_closed_port_and_a_refused_host_refuse_the_connection(me, world):
    tries = "".join(
        f"(: <>/dev/tcp/{it}) 2>&1 | grep -c 'connect: Connection refused'\n"
        for it in ("site.test/25", "site.test/26", "inside.test/25")
    )
    assert me.ssh("net", tries).out.split() == (["0", "1", "1"] if "vm" in world.daemon.flags else ["0"] * 3)


def test_a_secret_is_put_in_the_one_parameter_that_is_named(me, world):
    me.set_secret("MAPS_KEY", "made up/key&1", "--host other.test --query key")
    me.ssh("net", f'{CURL} "https://other.test/hello?q=$MAPS_KEY&key=$MAPS_KEY&key=x$MAPS_KEY"').ok()
    placeholder = me.ssh("net", "printf %s $MAPS_KEY").ok()
    assert world.secure.requests[-1][0] == f"/hello?q={placeholder}&key=made%20up%2Fkey%261&key=x{placeholder}"
    me.cli("secret rm MAPS_KEY").ok()


def test_a_name_is_checked_each_time_it_is_used(me, world):
    hosts = (world.folder / "hosts").read_text()
    for address, expected in ((PUBLIC, ["http://rebound.test"]), ("127.0.0.1", [])):
        (world.folder / "hosts").write_text(f"{hosts}{address} rebound.test\n")
        assert reached(me, "http://rebound.test") == expected


def test_an_allowlist_admits_its_hosts_under_their_own_names_only(me, world):
    me.cli("egress set net Site.Test, *.site.test").ok()
    listed = ["http://site.test", "https://site.test", "https://api.site.test"]
    assert reached(me, *listed, "https://other.test", f"http://{PUBLIC}") == listed
    before = len(world.plain.requests), len(world.secure.requests)
    assert reached(me, "http://site.test -H Host:other.test", "https://other.test --connect-to ::site.test") == []
    me.ssh("net", f"{CURL} site.test/hello --next site.test/hello -H Host:other.test")
    assert (len(world.plain.requests), len(world.secure.requests)) == (before[0] + 1, before[1])
    assert me.ssh("net", "exec 3<>/dev/tcp/site.test/25; head -1 <&3").ok() == "220 hello\n"


def test_a_policy_holds_from_a_boxs_first_instant_and_in_its_copies(me):
    me.cli("new closed --size small --egress other.test").ok()
    me.cli("fork closed closed2").ok()
    for box in ("closed", "closed2"):
        assert me.ssh(box, f"{CURL} site.test/hello other.test/hello").out == "hello\n"
    me.cli("rm closed closed2").ok()


def test_the_network_works_after_a_suspend(me):
    me.cli("suspend net").ok()
    assert reached(me, "https://site.test") == ["https://site.test"]


def test_new_installs_pip_packages_or_leaves_nothing(me, world):
    (world.folder / "www/simple/tiny").mkdir(parents=True)
    with zipfile.ZipFile(world.folder / "www/simple/tiny/tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "print('tiny')")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    new = "new tooled --size small --env PIP_INDEX_URL=https://mirror.test/simple --pip"
    failed = me.cli(new, "missing")
    assert failed.status == 1 and "No matching distribution" in failed.err and me.box("tooled") is None
    me.cli(new, "tiny>=1").ok()
    assert me.ssh("tooled", "python3 -m tiny").ok() == "tiny\n"
    me.cli("rm tooled").ok()


def test_a_change_cuts_connections_that_are_open(me):
    with me.start("net", "exec 3<>/dev/tcp/site.test/25; cat <&3") as client:
        assert client.stdout.readline() == b"220 hello\n"
        me.cli("egress set net none").ok()
        assert "reset by peer" in finished(client).err
    assert reached(me, "http://site.test") == []


def test_under_ask_the_owner_decides_once_for_each_host(me):
    me.cli("egress set net ask").ok()
    for host, answer, status in (("site.test", "yes", 0), ("other.test", "no", 56)):
        with me.start("net", f"{CURL} {host}/hello") as client:
            ask = me.await_ask(host)
            assert ask["kind"] == "approve" and me.box("net")["status"] == "needs-you"
            me.cli("answer", ask["id"], answer).ok()
            assert finished(client).status == status
    assert reached(me, "https://site.test", "https://other.test", f"http://{PRIVATE}") == ["https://site.test"]

    # A box's own question, in the same words, opens nothing.
    with me.start("net", "box-guest ask --approve 'Allow this box to connect to api.site.test?'") as forger:
        me.cli("answer", me.await_ask("api.site.test")["id"], "yes").ok()
        finished(forger).ok()
    with me.start("net", f"{CURL} api.site.test/hello") as client:
        me.await_ask("api.site.test")
        me.cli("egress set net open").ok()
        assert finished(client).ok() == "hello\n" and me.json("asks") == []


def test_a_secret_goes_to_its_host_in_every_client_and_never_into_the_box(me, world):
    repository = world.folder / "www/private.git"
    run("git", "init", "--bare", repository).ok()
    run("git", "-C", repository, "update-server-info").ok()
    me.set_secret("GITHUB_TOKEN", TOKEN, "--host", "api.site.test", "--host", "impostor.test")
    url = "https://api.site.test/hello"
    clients = f"""set -e; env | grep -c {TOKEN} || true
        {CURL} -H "Authorization: Bearer $GITHUB_TOKEN" {url} {url}
        python3 -c 'import os, urllib.request as web; print(web.urlopen(web.Request("{url}",
            headers={{"Authorization": "Bearer " + os.environ["GITHUB_TOKEN"]}})).status)'
        node -e 'fetch("{url}", {{headers: {{Authorization: "Bearer " + process.env.GITHUB_TOKEN}}}})
            .then(reply => console.log(reply.status))'
        git ls-remote https://me:$GITHUB_TOKEN@api.site.test/private.git"""
    world.secure.requests.clear()
    assert me.ssh("net", clients).ok() == "0\nhello\nhello\n200\n200\n"
    sent = [headers["Authorization"] for _, headers in world.secure.requests]
    assert (
        sent[:4] == [f"Bearer {TOKEN}"] * 4 and sent[-1] == "Basic " + base64.b64encode(f"me:{TOKEN}".encode()).decode()
    )

    world.secure.requests.clear()
    header = '-H "Authorization: $GITHUB_TOKEN"'
    elsewhere = ["https://site.test", "http://api.site.test"]
    tricks = ["https://impostor.test -k", "https://api.site.test -H Host:other.test"]
    assert reached(me, *(f"{target} {header}" for target in (*elsewhere, *tricks))) == elsewhere
    assert not any(TOKEN in str(headers) for _, headers in world.secure.requests + world.plain.requests)
    assert ("impostor.test", 443, "refused") in outcomes(me) and TOKEN.encode() not in world.daemon.stored_bytes()

    # Only the secret's own hosts have their TLS opened.
    issuer = "curl -sv https://{} 2>&1 | grep issuer:"
    assert me.ssh("net", issuer.format("site.test")).ok() != me.ssh("net", issuer.format("api.site.test")).ok()


def test_the_models_api_is_no_way_round_a_policy(me, world):
    me.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    body = json.dumps({"tools": [{"type": "web_fetch_20250910", "name": "web_fetch"}]})
    for policy, forwarded in (("site.test", 0), ("open", 1)):
        me.cli("egress set net", policy).ok()
        me.ssh("net", f"{CURL} -d @- $ANTHROPIC_BASE_URL/v1/messages", stdin=body).ok()
        assert len(world.api.requests) == forwarded


def test_a_step_whose_connections_a_killed_daemon_cuts_is_run_again(world, me):
    served = world.folder / "www"
    commit = "git -c user.name=A -c user.email=a@example.com commit -q --allow-empty -m start"
    publish = "git clone -q --bare . ../cut.git && git -C ../cut.git update-server-info"
    run("sh", "-c", f"git init -q cut && cd cut && {commit} && {publish}", cwd=served).ok()
    for name in ("for-the-set-up", "for-the-check"):
        (served / name).touch()
    paths = ["/cut.git/info/refs", "/for-the-set-up", "/for-the-check"]
    world.secure.to_hold |= set(paths)
    options = {
        "--repo": "https://site.test/cut.git",
        "--setup": f"{CURL} https://site.test/for-the-set-up",
        # What the first try has left would make the second fail, if they shared a machine.
        "--check": f"mkdir /tmp/tried && {CURL} https://site.test/for-the-check",
    }
    words = [word for name, value in options.items() for word in (name, shlex.quote(value))]
    me.cli("delegate --name cut --image claude --size small", *words, "-- touch work").ok()
    for path in paths:
        eventually(lambda path=path: path not in world.secure.to_hold, f"a request for {path}")
        world.daemon.stop(signal.SIGKILL)
        world.daemon.start()
    (receipt,) = settled(me, "cut")
    assert (receipt["status"], receipt["run"]["check"]["passed"]) == ("done", True), receipt
