"""The parts of the supervisor's envd that need no box."""

import asyncio
import grp
import os
import pwd

import pytest

from box_guest.supervisor.envd import files, watches
from box_guest.supervisor.envd.calls import Call, CallError
from tests.support.links import stream_pair

pytestmark = pytest.mark.anyio


async def call_with(request):
    caller, callee = await stream_pair()
    await caller.send(request)
    return Call(callee, pwd.getpwuid(os.getuid()).pw_name, {}, None)


async def test_concurrent_calls_make_no_more_watchers_than_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(watches, "MAX_WATCHERS", 3)
    watchers = watches.Watchers()
    # A watcher that fails to start must give its place back.
    with pytest.raises(FileNotFoundError):
        await watchers.create(await call_with({"path": str(tmp_path / "missing")}))

    calls = [await call_with({"path": str(tmp_path)}) for _ in range(5)]
    outcomes = await asyncio.gather(*map(watchers.create, calls), return_exceptions=True)
    created = [outcome for outcome in outcomes if isinstance(outcome, dict)]
    for reply in created:
        await watchers.remove(await call_with(reply))
    assert len(created) == 3
    assert [outcome.code for outcome in outcomes if isinstance(outcome, CallError)] == ["resource_exhausted"] * 2

    # So must one that is removed.
    reply = await watchers.create(await call_with({"path": str(tmp_path)}))
    await watchers.remove(await call_with(reply))


def test_a_file_of_an_unknown_user_still_has_the_name_of_its_group(tmp_path, monkeypatch):
    def no_such_user(uid):
        raise KeyError(uid)

    monkeypatch.setattr(pwd, "getpwuid", no_such_user)
    status = tmp_path.stat()
    entry = files.describe(str(tmp_path))
    assert entry["owner"] == str(status.st_uid)
    assert entry["group"] == grp.getgrgid(status.st_gid).gr_name
