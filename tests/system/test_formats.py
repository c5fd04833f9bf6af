"""State folders of every format version open, whole, with the current code.

tests/fixtures/state-N.tar.xz is a stopped daemon's folder without its disks, and what its owner read from it. Its keys
and secrets are made up. A fixture is never changed once its version is released.
"""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from hopd.store.schema import MIGRATIONS
from tests.support import everything
from tests.support.daemon import run

FIXTURES = Path(__file__).parents[1] / "fixtures"


def keep(daemon, read, token, path):
    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    (daemon.state / "read.json").write_text(json.dumps({"read": read, "token": token}))
    with tarfile.open(path, "w:xz") as archive:
        for name in ("hopd.db", "sealing.key", "runs", "drives", "read.json"):
            archive.add(daemon.state / name, name, filter=anonymous)


def without_new_fields(found, expected):
    """A later release may add fields."""
    if isinstance(expected, dict) and isinstance(found, dict):
        return {key: without_new_fields(value, expected[key]) for key, value in found.items() if key in expected}
    if isinstance(expected, list) and isinstance(found, list) and len(found) == len(expected):
        return list(map(without_new_fields, found, expected))
    return found


def test_this_version_has_a_fixture_with_every_kind_of_record(own_daemon, api):
    daemon = own_daemon(*everything.FLAGS).start()
    person = daemon.person("owner", "--admin")
    token = everything.fill(daemon, person, api)
    read = everything.read(daemon, person)
    daemon.stop()
    with closing(sqlite3.connect(daemon.state / "hopd.db")) as database:
        tables = [name for (name,) in database.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")]
        empty = [name for name in tables if not database.execute(f"SELECT 1 FROM {name}").fetchone()]
    assert empty == ["pending_upgrades"]  # A daemon empties that as it starts.
    if not (path := FIXTURES / f"state-{len(MIGRATIONS)}.tar.xz").exists():
        keep(daemon, read, token, path)
        pytest.fail(f"{path.name} has just been made: commit it")


EARLIER_VERSIONS = [pytest.param(version, marks=pytest.mark.extended) for version in range(1, len(MIGRATIONS))]


@pytest.mark.parametrize("version", [*EARLIER_VERSIONS, len(MIGRATIONS)])
def test_a_kept_state_folder_opens_whole(own_daemon, version):
    daemon = own_daemon(*everything.FLAGS)
    daemon.state.mkdir()
    run("tar", "-xf", FIXTURES / f"state-{version}.tar.xz", "-C", daemon.state).ok()
    expected = json.loads((daemon.state / "read.json").read_text())
    owner = daemon.start().person("owner")
    assert without_new_fields(everything.read(daemon, owner, version), expected["read"]) == expected["read"]
    assert everything.opens_mcp(daemon, expected["token"]) and owner.json("snapshot ls")[0]["name"] == "golden"
    assert owner.ssh("fresh", "echo $PLAIN; cat /wrk/file").ok() == "a plain välue\nshared\n"
    owner.ssh("fresh", "box-guest surface new hello").ok()
