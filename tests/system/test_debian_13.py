"""QEMU 10 and Python 3.13. `make test-hosts` has the rest of the hosts."""

import ssl
import tempfile
from pathlib import Path

import pytest

from tests.support import wheels
from tests.support.daemon import daemon_at_work, run
from tests.support.debian_roots import inside
from tests.support.internet import PUBLIC, Site, own_network, serving
from tests.support.model_api import ModelApi, say
from tests.support.scenarios import sleep_and_copies
from tests.support.shared_memory import copies_share_memory

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def hopd():
    with tempfile.TemporaryDirectory(prefix="hopd-install-", dir="/tmp") as name:
        prefix = inside("qemu-10", wheels.NEWEST)
        assert "version 10." in run(*prefix, "qemu-system-x86_64", "--version").ok()
        assert "3.13" in run(*prefix, "python3", "--version").ok()
        yield wheels.install(Path(name, "venv"), wheels.wheel(Path(name)), prefix, "python3")


def test_a_box_boots_sleeps_and_forks_on_qemu_10(hopd, own_daemon):
    daemon = own_daemon(command=hopd, under="/tmp").start()
    person = daemon.person("alice")
    person.ssh("box::small", "true").ok()
    sleep_and_copies(person, "box", daemon.restart_in_place)
    assert (daemon.state / "boxes" / person.box("box")["id"] / "qemu.log").read_text() == ""
    copies_share_memory(daemon, person, daemon.restart_in_place)


def company_server(folder):
    """A server's context, under an authority that has no key usage and no key identifiers."""
    (folder / "openssl.cnf").write_text("[req]\ndistinguished_name = names\n[names]\n")
    new = "openssl req -config openssl.cnf -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    bare = "-addext subjectKeyIdentifier=none -addext authorityKeyIdentifier=none"
    authority = f"{new} {bare} -subj /CN=Company -addext basicConstraints=CA:TRUE -keyout ca.key -out ca.pem"
    server = f"{new} {bare} -subj /CN=Site -addext subjectAltName=IP:{PUBLIC} -CA ca.pem -CAkey ca.key"
    run("sh", "-c", f"{authority} && {server} -keyout site.key -out site.pem", cwd=folder).ok()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "site.pem", folder / "site.key")
    return context


def test_a_company_authority_that_strict_checks_would_refuse_is_trusted(hopd):
    with own_network(), daemon_at_work(f"https://{PUBLIC}:8443", command=hopd, under="/tmp") as daemon:
        context, site = company_server(daemon.folder), Site(443, daemon.folder)
        api = ModelApi(("0.0.0.0", 8443))
        for server in (site, api):
            server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        daemon.env |= {"SSL_CERT_FILE": str(daemon.folder / "ca.pem"), "HOPD_EGRESS": "open"}
        with serving(site), api:
            plain = f"import urllib.request; urllib.request.urlopen('https://{PUBLIC}')"
            refused = run(*inside("qemu-10"), "python3", "-c", plain, env=daemon.env)
            assert "CERTIFICATE_VERIFY_FAILED" in refused.err

            person = daemon.start().person("alice")
            person.cli("notify set", f"https://{PUBLIC}/hook").ok()
            person.cli("notify test").ok()
            person.set_secret("BOUND", "the-real-value", "--host", PUBLIC)
            person.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
            person.ssh("box:claude:small", f'curl -fsS -H "X-Key: $BOUND" https://{PUBLIC}/').ok()
            assert site.requests[-1][1]["X-Key"] == "the-real-value"
            assert "Trusted\n✓ done" in person.ssh("box", "box-guest agent", api.script(say("Trusted"))).ok()
