"""A VM on a node, which keeps its memory wherever it goes."""

from tests.cluster.counting import finish_counting, start_counting
from tests.support.waiting import eventually

NODE_DRIVER = "vm"


def test_a_vms_run_goes_on_through_a_fork_a_drain_and_a_move(me, cluster):
    home = start_counting(me, "traveller")["node"]
    me.ssh("traveller", "echo memory > /dev/shm/file; echo disk > file; uname -r | grep cloud").ok()
    me.cli("fork traveller twin").ok()
    away = cluster.other(home)
    with cluster.drained(home):
        for name in ("traveller", "twin"):
            me.await_box(name, state="suspended", node=home)
        assert not cluster.nodes[home].processes("qemu-system")
        me.cli("move traveller", away.name).ok()
        me.await_box("traveller", state="running", status="working", node=away.name)
        assert me.ssh("traveller", "cat /dev/shm/file file").ok() == "memory\ndisk\n"
        me.cli("suspend traveller").ok()
        (folder,) = away.files()
        memory = (folder / "memory").stat()
        assert memory.st_blocks * 512 < memory.st_size / 2
        me.cli("resume traveller").ok()
        finish_counting(me, "traveller")
    eventually(lambda: me.cli("resume twin").status == 0, "the node take work again")
    assert me.ssh("twin", "cat /dev/shm/file file; hostname").ok() == "memory\ndisk\ntwin\n"

    me.cli("suspend twin").ok()
    for memory in cluster.nodes[home].store.glob("files/*/memory"):
        memory.unlink(missing_ok=True)
    booted = me.ssh("twin", "cat file; ls /dev/shm")
    assert booted.out == "disk\n" and "boots from its disk" in booted.err
