"""A Compose project of an app and PostgreSQL. Under emulation it takes many minutes."""

import subprocess

from hopd.catalog import apt
from hopd.catalog.requirements import KEYRING
from hopd.system.programs import find_program
from tests.support.registry import HOST, daemon_with_a_registry, layer, member
from tests.support.waiting import eventually
from tests.support.web import fetch

COMPOSE = f"""services:
  db:
    image: {HOST}/postgres
    user: postgres
    command: sh -c 'initdb -NA trust; echo host all all all trust >> $$PGDATA/pg_hba.conf; exec postgres -ik /tmp'
  app:
    image: {HOST}/postgres
    command: busybox httpd -f -p 80 -h /www
    ports: ["8080:80"]
"""
COUNT = b"""#!/bin/sh
printf 'Content-Type: text/plain\\n\\n'
psql -qtA -h db -U postgres -c 'CREATE TABLE IF NOT EXISTS visits (n serial);
    INSERT INTO visits DEFAULT VALUES RETURNING n'
"""


def test_an_app_and_its_database_go_on_across_a_suspend_and_a_fork(tmp_path):
    options = (
        "--variant=essential",
        f"--keyring={KEYRING}",
        f"--aptopt={apt.options()}",
        "--include=postgresql,busybox",
    )
    trim = '--customize-hook=cd "$1"; rm -rf usr/share/doc usr/share/locale usr/lib/*/libLLVM* usr/lib/*/libz3*'
    argv = [find_program("mmdebstrap"), "--quiet", *options, trim, "trixie", "-", *apt.sources("trixie", None)]
    root = subprocess.run(argv, stdout=subprocess.PIPE, check=True).stdout
    env = ["PATH=/usr/lib/postgresql/17/bin:/usr/bin", "PGDATA=/var/lib/postgresql/data"]
    with daemon_with_a_registry(tmp_path, "vm") as world:
        world.registry.push("postgres", root, layer(member("www/cgi-bin/count", COUNT)), Env=env)
        me, login = world.me, f"echo $REGISTRY | docker login {HOST} -u hopd-login --password-stdin"
        me.ssh("shop:docker", f"cat > compose.yaml; {login} && docker compose up -d", stdin=COMPOSE).ok()
        token = {"Authorization": f"Bearer {me.json('token new any')['token']}"}

        def visit(box):
            return fetch(f"{me.json('expose', box, 8080)['url']}/cgi-bin/count", headers=token).text.strip()

        eventually(lambda: visit("shop") == "1", "the database start")
        me.cli("suspend shop").ok()
        assert visit("shop") == "2"
        me.cli("fork shop twin").ok()
        assert [visit(box) for box in ("shop", "shop", "twin")] == ["3", "4", "3"]
