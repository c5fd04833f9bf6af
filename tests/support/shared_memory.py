"""Copies of a VM with much memory in use, which share it."""

from tests.support.waiting import eventually

FILL = """python3 -c 'import os
block = os.urandom(1 << 20)
with open("/dev/shm/held", "wb") as file: file.writelines(n.to_bytes(4) + block for n in range(440))'"""
SUM = """python3 -c 'import mmap, os, zlib
print(zlib.adler32(mmap.mmap(os.open("/dev/shm/held", os.O_RDONLY), 0, access=mmap.ACCESS_READ)))'"""
ZERO_SOME = "dd if=/dev/zero of=/dev/shm/held bs=1M seek=100 count=8 conv=notrunc status=none"
FREE_ALL = "rm /dev/shm/held"


def copies_share_memory(daemon, person, reload):
    """`reload` replaces the daemon, and leaves the machines running."""

    def folder(name):
        return daemon.state / "boxes" / person.box(name)["id"]

    original = person.ssh("large::small", f"{FILL}; {SUM}").ok()
    person.cli("fork large c1 c2 c3").ok()
    # The first may start before there is another to share with.
    writer, freer, *_ = [name for name in ("c3", "c2", "c1") if (folder(name) / "shares-ram").exists()]
    assert (folder(writer) / "memory").samefile(folder(freer) / "memory")
    changed = person.ssh(writer, f"{ZERO_SOME}; {SUM}").ok()
    assert changed != original == person.ssh(freer, f"{SUM}; {FREE_ALL}").ok()
    # QEMU tries to punch the freed pages out of the memory that the other copies are using.
    eventually(lambda: "discard" in (folder(freer) / "qemu.log").read_text(), "the guest give its pages back")
    person.cli("rm large", *({"c1", "c2", "c3"} - {writer})).ok()

    reload()
    person.cli("fork", writer, "grandchild").ok()
    person.cli("suspend", writer).ok()
    assert 8 << 20 < (folder(writer) / "changes").stat().st_size < 150 << 20
    assert [person.ssh(name, SUM).ok() for name in (writer, "grandchild")] == [changed] * 2
    person.cli("suspend", writer).ok()
    assert person.ssh(writer, SUM).ok() == changed
    person.ssh("grandchild", "sudo poweroff")
    person.await_box("grandchild", state="off")
    person.cli("rm grandchild", writer).ok()
