"""The dashboard and an app on a domain of its own, with TLS, behind the real nginx as the manual sets it up."""

import re
import socket
from contextlib import suppress
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.daemon import run, running
from tests.support.programs import program_from_conda
from tests.support.waiting import eventually
from tests.support.web import chromium
from tests.system.test_apps import ECHO, serve

pytestmark = pytest.mark.extended
MANUAL = Path(__file__).parents[2] / "docs/web.md"


def settings_for_nginx(folder, port, daemon):
    block = re.search(r"(?s)    map \$http_upgrade.*?\n    }\n", MANUAL.read_text())[0]
    changes = {"listen 443": f"listen 127.0.0.1:{port}", ":8422": f":{daemon.http_port}", ".example.org": ".test"}
    for old, new in (changes | {".example.net": ".test"}).items():
        block = block.replace(old, new)
    paths = "".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    head = f"user nobody nogroup; daemon off; master_process off; pid {folder}/pid; error_log stderr; events {{}}"
    return f"{head} http {{ access_log off; {paths} {block} }}"


def is_listening(port):
    with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
        return True


def test_a_logged_out_browser_gets_to_a_sleeping_vms_app_through_nginx(own_daemon, tmp_path):
    nginx = next(program_from_conda("nginx", "1").parents[1].glob("*bin/nginx"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    home = f"https://hopd.test:{port}"
    daemon = own_daemon("--driver", "vm", "--public-url", home, "--app-domain", "hopd-apps.test").start()
    files = ("-keyout", tmp_path / "key.pem", "-out", tmp_path / "fullchain.pem")
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=hopd.test", *files).ok()
    (tmp_path / "nginx.conf").write_text(settings_for_nginx(tmp_path, port, daemon))
    person = daemon.person("alice")
    url = serve(person, "app")
    person.cli("suspend app").ok()
    with (
        running(nginx, "-e", "stderr", "-p", tmp_path, "-c", tmp_path / "nginx.conf"),
        chromium() as browser,
        browser.new_context(ignore_https_errors=True) as context,
    ):
        eventually(lambda: is_listening(port), "nginx listen")
        page = context.new_page()
        page.set_default_timeout(0)
        page.goto(f"{url}/echo?deep=link")
        page.goto(person.json("login")["url"])
        assert person.box("app")["state"] == "suspended"
        page.get_by_role("button", name="Log in").click()
        expect(page).to_have_url(f"{url}/echo?deep=link")
        assert url.endswith(f".hopd-apps.test:{port}") and page.evaluate(ECHO) == ["chat", "héllo", 3]
        page.goto(home)
        person.cli("new later").ok()
        expect(page.locator(".row .name")).to_have_text(["later", "app"])
