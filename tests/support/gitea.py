"""A real Gitea, as https://forge.test. Start it in a network of the test's own."""

import os
import re
import ssl
from contextlib import contextmanager, suppress

import httpx2

from tests.support.daemon import run, running
from tests.support.internet import PUBLIC
from tests.support.programs import program_from_conda
from tests.support.waiting import eventually

HOST = "forge.test"
_SETTINGS = """RUN_USER = root
I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true
WORK_PATH = {folder}
[server]
PROTOCOL = https
ROOT_URL = https://{address}/
HTTP_PORT = {port}
CERT_FILE = {folder}/cert.pem
KEY_FILE = {folder}/key.pem
DISABLE_SSH = true
LFS_START_SERVER = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
[security]
INSTALL_LOCK = true
[cron.update_checker]
ENABLED = false
[log]
LEVEL = Warn
"""


def gitea_program():
    return program_from_conda("gitea", "1.25.5")


class Gitea:
    def __init__(self, program, folder, port):
        self.port = port
        self.address = HOST if port == 443 else f"{HOST}:{port}"
        self.folder, self.certificate = folder, folder / "cert.pem"
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder), "USER": "root"}
        self.command = (program, "--config", folder / "app.ini")
        (folder / "app.ini").write_text(_SETTINGS.format(folder=folder, address=self.address, port=port))
        names = ("-subj", f"/CN={HOST}", "-addext", f"subjectAltName=DNS:{HOST},IP:{PUBLIC}")
        run("openssl", "req", "-x509", "-noenc", "-keyout", "key.pem", "-out", "cert.pem", *names, cwd=folder).ok()
        self._admin("migrate")
        self._admin("admin user create --username me --email me@forge.test --password made-up-password")
        self.tokens = [self._new_token("me", name) for name in ("git", "api")]
        self.token_of = {"me": self.tokens[1]}

    def _admin(self, words):
        return run(*self.command, *words.split(), env=self.env, cwd=self.folder).ok()

    def add_user(self, login):
        details = f"--email {login}@forge.test --password made-up-password --must-change-password=false"
        self._admin(f"admin user create --username {login} {details}")
        self.token_of[login] = self._new_token(login, "api")

    def _new_token(self, login, name):
        """On a busy disk, Gitea prints warnings of slow queries around the token."""
        printed = self._admin(f"admin user generate-access-token -u {login} -t {name} --scopes all --raw")
        return re.search(r"(?m)^[0-9a-f]{40}$", printed)[0]

    def api(self, method, path, login="me", /, **body):
        return self.request(method, f"api/v1/{path}", {"Authorization": f"token {self.token_of[login]}"}, body or None)

    def request(self, method, path, headers, body):
        trust = ssl.create_default_context(cafile=self.certificate)
        with httpx2.Client(verify=trust, headers=headers, trust_env=False, timeout=60) as client:
            reply = client.request(method, f"https://{PUBLIC}:{self.port}/{path}", json=body).raise_for_status()
        return reply.json() if reply.content else None

    def branches(self, repository):
        """Read from its disk, since its API learns of a push a little later."""
        bare = self.folder / f"data/gitea-repositories/me/{repository}.git"
        listed = run(
            "git", "-C", bare, "for-each-ref", "--format=%(refname:short) %(objectname)", "refs/heads", "refs/tags"
        )
        return dict(line.split() for line in listed.ok().splitlines())


@contextmanager
def gitea(program, folder, port=443):
    it = Gitea(program, folder, port)

    def is_up():
        with suppress(httpx2.TransportError):
            return it.api("GET", "version")

    with open(folder / "log", "wb") as log, running(*it.command, "web", env=it.env, stdout=log, stderr=log):
        eventually(is_up, "Gitea start")
        yield it
