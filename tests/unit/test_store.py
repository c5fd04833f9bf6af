import pytest

from hopd.core.errors import HopdError
from hopd.store.database import open_database
from hopd.store.schema import MIGRATIONS
from hopd.store.sealing import Sealer

NEXT = (*MIGRATIONS, ("ALTER TABLE users ADD COLUMN colour TEXT NOT NULL DEFAULT 'red'",))


@pytest.fixture
async def path(tmp_path):
    async with open_database(tmp_path / "hopd.db") as database:
        await database.rows("INSERT INTO users (name, admin, created_at) VALUES ('alice', 0, 0)")
    return tmp_path / "hopd.db"


@pytest.mark.anyio
async def test_a_migration_keeps_the_rows_and_an_older_release_keeps_out(path):
    async with open_database(path, NEXT) as database:
        assert tuple((await database.rows("SELECT name, colour FROM users WHERE id > 0"))[0]) == ("alice", "red")
    before = path.read_bytes()
    with pytest.raises(HopdError, match="newer release"):
        async with open_database(path):
            pass
    assert path.read_bytes() == before


@pytest.mark.anyio
async def test_a_migration_that_fails_changes_nothing(path):
    with pytest.raises(HopdError):
        async with open_database(path, (*NEXT, ("DELETE FROM users", "NONSENSE"))):
            pass
    async with open_database(path) as database:
        assert "colour" not in dict((await database.rows("SELECT * FROM users"))[0])


@pytest.mark.parametrize("elsewhere", [(2, "ws", "NAME"), (1, "", "NAME"), (1, "ws", "OTHER"), (1, "wsN", "AME")])
def test_a_sealed_secret_opens_only_in_its_own_place(tmp_path, elsewhere):
    sealer = Sealer(tmp_path / "key", create=True)
    sealed = sealer.seal(b"value", (1, "ws", "NAME"))
    assert b"value" not in sealed and sealer.open(sealed, (1, "ws", "NAME")) == b"value"
    with pytest.raises(HopdError):
        sealer.open(sealed, elsewhere)
