"""What real projects do in a box, with the real npm, Java, Vite and DNS server."""

import json
import shlex
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from hopd.egress.authority import Authority
from tests.support.daemon import after_mounts, daemon_at_work, run, running
from tests.support.internet import PRIVATE, PUBLIC, Site, own_network, serving
from tests.support.programs import program_from_conda, project_from_npm
from tests.support.waiting import eventually
from tests.support.web import chromium, logged_in

RECORDS = (
    "--srv-host=_mongodb._tcp.db.test,node.db.test,27017",
    "--txt-record=db.test,authSource=admin",
    "--mx-host=db.test,mail.db.test,10",
    f"--host-record=site.test,{PUBLIC}",
    f"--host-record=inside.test,{PRIVATE}",
    "--txt-record=inside.test,a private note",
    "--srv-host=_ldap._tcp.office.test,inside.test,389",
    "--mx-host=office.test,inside.test,10",
)
JAVA = """void main() throws Exception {
    System.out.write(java.net.URI.create("https://site.test/hello").toURL().openStream().readAllBytes());
}"""


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder, authority = (it := tmp_path_factory.mktemp("internet")), Authority(it / "authority.pem")
    java, vite = program_from_conda("openjdk", "25").parents[1] / "lib/jvm", project_from_npm("vite", "8")
    (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    (folder / "hello").write_text("hello\n")
    resolver = after_mounts(f"mount --bind {shlex.quote(str(folder))}/resolv.conf /etc/resolv.conf")
    dnsmasq = ("dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/test/")
    flags = ("--driver", "container", "--egress", "open", "--box-ca-file", folder / "authority.pem")
    flags += ("--http-listen", "127.0.0.1:8422", "--public-url", "http://hopd.test:8422", "--app-domain", "*.hopd.test")
    with ExitStack() as stack:
        stack.enter_context(own_network())
        stack.enter_context(serving(Site(443, folder, authority)))
        assert b"started" in stack.enter_context(running(*dnsmasq, *RECORDS)).stderr.readline()
        me = stack.enter_context(daemon_at_work("http://127.0.0.1:1", *flags, command=resolver)).start().person("alice")
        me.set_secret("TOKEN", "made-up-token", "--host site.test")
        me.cli("new box --image claude").ok()
        yield SimpleNamespace(me=me, java=java, vite=vite)


def copy_in(person, folder, name):
    person.ssh("box", f"mkdir {name}; tar -xC {name}", stdin=run("tar", "-cC", folder, ".").stdout).ok()


def test_the_usual_programs_are_there(world):
    versions = "python -V; uv -V; tmux -V; vim --version; jq -V; gh version; git lfs version; wget -V; unzip -v"
    assert "Python 3" in world.me.ssh("box", f"set -e; {versions}").ok()


def test_npm_installs_globally_and_sudo_keeps_the_authorities(world):
    package = json.dumps({"name": "tool", "version": "1.0.0", "bin": {"tool": "tool.js"}})
    tool = "#!/usr/bin/env node\\nfetch(`https://site.test/hello`).then(it => it.text()).then(console.log)"
    make = f"mkdir tool; cd tool; echo '{package}' > package.json; printf '{tool}' > tool.js; npm pack -s"
    assert world.me.ssh("box", f"{make}; npm install -sg *.tgz && tool && sudo tool").ok().split()[1:] == ["hello"] * 2


def test_each_runtime_trusts_the_boxs_authority(world):
    copy_in(world.me, world.java, "jvm")
    clients = f"""set -e; echo '{JAVA}' > Get.java; jvm/bin/java Get.java; wget -qO- https://site.test/hello
        python3 -c 'from pip._vendor import requests; print(requests.get("https://site.test/hello").text)'"""
    assert world.me.ssh("box", clients).ok().split() == ["hello"] * 3


def test_records_that_lead_to_private_hosts_are_withheld(world):
    world.me.cli("egress set box open").ok()
    asked = 'd.resolveSrv("_ldap._tcp.office.test"), d.resolveTxt("inside.test"), d.resolveMx("office.test")'
    script = f"d = dns.promises; Promise.all([{asked}].map(it => it.catch(e => e.code))).then(it => console.log(...it))"
    assert world.me.ssh("box", "node -e", shlex.quote(script)).ok().split() == ["ENOTFOUND"] * 3


def test_srv_txt_and_mx_are_answered_for_names_that_the_policy_admits(world):
    asked = (
        'd.resolveSrv("_mongodb._tcp.db.test"), d.resolveTxt("db.test"), d.resolveMx("db.test"), d.resolveMx("x.test")'
    )
    script = f"d = dns.promises; Promise.all([{asked}].map(it => it.catch(e => e.code)))"
    script += ".then(JSON.stringify).then(console.log)"
    for policy in ("open", "db.test"):
        world.me.cli("egress set box", policy).ok()
        (srv,), (txt,), (mx,), unknown = json.loads(world.me.ssh("box", "node -e", shlex.quote(script)).ok())
        assert (srv["name"], srv["port"], txt, mx["exchange"]) == (
            "node.db.test",
            27017,
            ["authSource=admin"],
            "mail.db.test",
        )
    world.me.cli("egress set box none").ok()
    assert json.loads(world.me.ssh("box", "node -e", shlex.quote(script)).ok()) == [unknown] * 4 == ["ENOTFOUND"] * 4
    world.me.cli("egress set box open").ok()


def test_a_stock_vite_is_exposed_with_hot_reload(world):
    copy_in(me := world.me, world.vite, "site")
    page_files = """echo '<script type=module src=/main.js></script>' > index.html
        echo 'document.title = "first"; import.meta.hot.accept()' > main.js"""
    me.ssh("box", f"cd site; {page_files}; box-guest service add vite -- node_modules/.bin/vite").ok()
    eventually(lambda: me.ssh("box", "curl -s localhost:5173").status == 0, "Vite start")
    with chromium() as browser, logged_in(browser, me) as page:
        with page.expect_console_message(lambda message: "[vite] connected" in message.text):
            page.goto(me.json("expose box 5173")["url"])
        page.evaluate("window.wasNotReloaded = true")
        me.ssh("box", "sed -i s/first/second/ site/main.js").ok()
        eventually(lambda: page.title() == "second", "the change arrive")
        assert page.evaluate("window.wasNotReloaded")


def test_ordinary_file_tools_work_in_wrk(world):
    script = """set -e; python3 -m venv --without-pip env; touch -hd 2020-01-02 env/bin/python; cp -a env /wrk/
        stat -c %y /wrk/env/bin/python | cut -c-10; rsync -a env/ /wrk/synced; tar -c env | tar -xC /wrk/synced
        exec 3< /wrk/env/pyvenv.cfg; rm -r /wrk/env /wrk/synced; head -c4 <&3"""
    assert world.me.ssh("box", script).ok() == "2020-01-02\nhome"
    eventually(lambda: world.me.ssh("box", "ls -A /wrk").ok() == "", "the deleted file go")


def test_the_agents_image_has_its_tools(world):
    commands = "node -v && rg -V && gcc --version && python3 -m pip -V && npm config get prefix"
    versions = world.me.ssh("box", commands).ok()
    assert versions.startswith("v24.") and versions.endswith("/usr/local\n")
