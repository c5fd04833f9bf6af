"""What a node does with the archive of a box that another node sends it."""

import io
import os
import tarfile

import anyio
import pytest

from hopd.drivers import DriverError
from hopd.drivers.nomad.node.archive import pack, unpack
from hopd.drivers.qemu import folder as vm_folder
from tests.support.links import stream_pair

pytestmark = pytest.mark.anyio


async def unpacked(folder, *members):
    """Each member is a name, a type and perhaps a link's target."""
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for name, kind, *target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, "".join(target)
            tar.addfile(member)
    near, far = await stream_pair()
    await near.write(archive.getvalue())
    near.write_eof()
    folder.mkdir()
    with anyio.fail_after(60):
        await unpack(far, folder, lambda: None)


async def test_a_suspended_vm_moves_with_all_of_its_memory(tmp_path):
    names = {vm_folder.DISK, "layer0.qcow2", vm_folder.MEMORY, vm_folder.CHANGES, vm_folder.DEVICES}
    for folder in ("here", "there"):
        (tmp_path / folder).mkdir()
    for name in names:
        (tmp_path / "here" / name).write_text(name)
    near, far = await stream_pair()
    with anyio.fail_after(60):
        async with anyio.create_task_group() as group:
            group.start_soon(unpack, far, tmp_path / "there", lambda: None)
            await pack(tmp_path / "here", near)
            near.write_eof()
    assert {path.read_text() for path in (tmp_path / "there").iterdir()} == names


async def test_a_disk_may_hold_links_to_anywhere(tmp_path):
    await unpacked(tmp_path / "box", ("disk", tarfile.DIRTYPE), ("disk/etc", tarfile.SYMTYPE, "/etc"))
    assert os.readlink(tmp_path / "box/disk/etc") == "/etc"


@pytest.mark.parametrize(
    "members",
    [
        [("../outside/file", tarfile.REGTYPE)],
        [("OUTSIDE/file", tarfile.REGTYPE)],
        [("disk/way", tarfile.SYMTYPE, "OUTSIDE"), ("disk/way/file", tarfile.REGTYPE)],
        [("disk/file", tarfile.LNKTYPE, "OUTSIDE/file")],
        [("disk", tarfile.SYMTYPE, "OUTSIDE")],
        [("memory", tarfile.SYMTYPE, "OUTSIDE/file")],
        [("memory", tarfile.FIFOTYPE)],
        [("config.json", tarfile.REGTYPE)],
    ],
)
async def test_nothing_leads_out_of_the_boxs_folder(tmp_path, members):
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").write_text("untouched")
    before = (outside / "file").stat()
    aimed = [
        [part.replace("OUTSIDE", str(outside)) if isinstance(part, str) else part for part in it] for it in members
    ]
    with pytest.raises(DriverError):
        await unpacked(tmp_path / "box", *aimed)
    assert (outside / "file").stat() == before and os.listdir(outside) == ["file"]
