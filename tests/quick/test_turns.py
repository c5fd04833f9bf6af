"""One user's long queue does not hold up another's task."""

import pytest

from tests.support.receipts import settled


@pytest.mark.parametrize("memory_gb", [4, 4000], ids=["room for few", "room for all"])
def test_users_take_turns(own_daemon, memory_gb, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    daemon = own_daemon(memory_gb=memory_gb).start()
    daemon.host.boot_time = 5
    busy, other = daemon.person("busy"), daemon.person("other")
    busy.cli("delegate --name many --copies 40 sleep 600").ok()
    begun_before = sum(box["state"] != "queued" for box in busy.json("ps"))
    other.cli("delegate --name one true").ok()
    if memory_gb == 4:
        daemon.sleep(700)
    (mine,) = settled(other, "one")
    theirs = [busy.json("show", box["name"])["run"] for box in busy.json("ps")]
    ahead = sum(bool(run and run["started_at"] < mine["run"]["started_at"]) for run in theirs)
    assert ahead <= begun_before + 3 < 40
