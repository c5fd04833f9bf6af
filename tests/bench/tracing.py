"""What the trace adds to a run, and the daemon's memory under large requests."""

import json
import threading
from functools import partial
from pathlib import Path

from tests.bench.figures import Ratio, alternately, peak_memory, timed
from tests.support.daemon import daemon_at_work, patched
from tests.support.model_api import bash, say

DRIVER, FLAGS = "container", ()
TURNS, AT_ONCE, SIZE = 50, 16, 10_000_000
WITHOUT_A_TRACE = """
import hopd.fleet.runs.traces as traces, hopd.egress.dialects as dialects
async def nothing(*_, **__): pass
async def begin(self, box, *_): return traces.OpenRequest(self, box, 0, None)
traces.Traces.begin, traces.Traces.end = begin, nothing
for it in dialects.DIALECTS: object.__setattr__(it, "read_parts", lambda _: ())
pass"""


def ready(person):
    person.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    person.ssh("box:claude", "true").ok()
    return person


def memory_under_load(daemon, person, count):
    """In MB, while that many large requests are all waiting for the API. Each is another conversation."""
    all_there = threading.Barrier(count)
    script = daemon.api.script(lambda _: (all_there.wait(), say("ok"))[1])
    request = {"model": "m", "messages": [{"role": "user", "content": f"{script} NUMBER {'word ' * (SIZE // 5)}"}]}
    person.ssh(
        "box", f"cat > all; for n in $(seq {count}); do sed s/NUMBER/$n/ all > $n.json; done", stdin=json.dumps(request)
    ).ok()
    Path(f"/proc/{daemon.process.pid}/clear_refs").write_text("5")
    send = "curl -sf --data-binary @$n.json $ANTHROPIC_BASE_URL/v1/messages"
    assert (
        person.ssh("box", f"for n in $(seq {count}); do {send} & done; wait").ok().count("event: message_stop") == count
    )
    script.requests.clear()
    daemon.api.requests.clear()
    return peak_memory(daemon) / 1024e3


def measure(daemon, person):
    script = daemon.api.script(*(bash(f"seq {turn}00 {turn}99") for turn in range(1, TURNS)), say("finished"))
    with daemon_at_work(daemon.api.url, "--driver", DRIVER, command=patched(WITHOUT_A_TRACE)) as untraced:
        people = ready(person), ready(untraced.start().person("alice"))
        ours, theirs = alternately(21, *(partial(timed, it.argv("box", "box-guest agent", script)) for it in people))
        assert [bool(it.json("trace box")["events"]) for it in people] == [True, False]
    yield Ratio(f"a run of {TURNS} turns", ours, "with no trace", theirs, at_most=1.05)
    one, many = alternately(3, *(partial(memory_under_load, daemon, person, count) for count in (1, AT_ONCE)))
    yield Ratio(f"peak memory, {AT_ONCE} requests of 10 MB", many, "one", one, at_most=1.25, unit="MB")
