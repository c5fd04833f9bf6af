"""A run that counts aloud until it is told to stop, so that any event lost or repeated shows."""

from tests.support.waiting import eventually

_COUNT = "n=0; until [ -e /dev/shm/enough ]; do echo $n; n=$((n+1)); sleep 0.05; done; echo of $n"


def lines(me, box):
    return [event["data"] for event in me.json("log", box)["events"]]


def start_counting(me, name):
    me.cli("delegate --size small --keep --name", name, _COUNT).ok()
    eventually(lambda: me.box(name)["log"] and lines(me, name), "the run print")
    return me.box(name)


def finish_counting(me, name):
    me.ssh(name, "touch /dev/shm/enough").ok()
    assert me.json("wait", name)[0]["status"] == "done"
    *counted, last = lines(me, name)
    assert counted == [str(number) for number in range(len(counted))] and last == f"of {len(counted)}"
