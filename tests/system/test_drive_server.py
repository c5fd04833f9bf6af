"""A box with root can speak SFTP to the daemon itself, with no sshfs to resolve its paths."""

import os

import anyio
import pytest

from box_guest.protocol.wire import MAX_PAYLOAD
from box_guest.supervisor import sftp
from hopd.link.drive import DriveUse, serve_drive
from tests.support.links import stream_pair
from tests.support.waiting import PATIENCE


@pytest.mark.anyio
async def test_no_path_or_symlink_reaches_the_hosts_files(tmp_path):
    (tmp_path / "private").write_text("the host's")
    (tmp_path / "drive").mkdir()
    (tmp_path / "drive/own").write_text("the box's")
    (tmp_path / "drive/own").chmod(0o644)
    for name, target in (("absolute", tmp_path / "private"), ("relative", "../private"), ("top", "/")):
        (tmp_path / "drive" / name).symlink_to(target)
    near, far = await stream_pair()

    async def ask(packet):
        await near.write(sftp.string(packet))
        return (await near.receive_bytes())[0]

    async def opens(path, flags=1):
        return (
            await ask(bytes([sftp.OPEN, 0, 0, 0, 1]) + sftp.string(path.encode()) + flags.to_bytes(4) + bytes(4))
            == sftp.HANDLE
        )

    async with anyio.create_task_group() as group:
        group.start_soon(serve_drive, far, tmp_path / "drive", DriveUse(tmp_path))
        assert await ask(sftp.HELLO) == sftp.VERSION
        assert await opens("/wrk/own") and await opens("/wrk/new", 0x0A)
        outside = (
            "/wrk/absolute",
            "/wrk/relative",
            "/wrk/../private",
            "/wrk/top/etc/hosts",
            "/usr/bin/env",
            "/proc/1/environ",
        )
        assert [path for path in outside if await opens(path)] == []
        assert [path for path in ("/planted", "/etc/passwd", "/dev/planted") if await opens(path, 0x0A)] == []
        near.close()


@pytest.mark.anyio
async def test_a_box_that_reads_no_replies_is_held_up_and_loses_none(tmp_path):
    near, far = await stream_pair()
    piece, count, sent = os.urandom(200_000), 100, []

    async def ask(packet):
        await near.write(sftp.string(packet))
        return await near.receive_bytes()

    async def write_and_read_back(handle):
        for number in range(count):
            place = number.to_bytes(4) + handle + (number * len(piece)).to_bytes(8)
            await near.write(sftp.string(bytes([sftp.WRITE]) + place + sftp.string(piece)))
            await near.write(sftp.string(bytes([sftp.READ]) + place + len(piece).to_bytes(4)))
            sent.append(number)

    async with anyio.create_task_group() as group:
        group.start_soon(serve_drive, far, tmp_path / "drive", DriveUse(tmp_path))
        await ask(sftp.HELLO)
        opened = await ask(bytes([sftp.OPEN, 0, 0, 0, 1]) + sftp.string(b"/wrk/big") + (0x0B).to_bytes(4) + bytes(4))
        group.start_soon(write_and_read_back, opened[5:])
        with anyio.fail_after(PATIENCE):
            while far.has_room(MAX_PAYLOAD):
                await anyio.sleep(0.01)
            assert len(sent) < count
            for number in range(count):
                assert (await near.receive_bytes())[:9] == bytes([sftp.STATUS]) + number.to_bytes(4) + bytes(4)
                assert (await near.receive_bytes())[9:] == piece
        near.close()
    assert (tmp_path / "drive/big").read_bytes() == piece * count
