"""A shell script in the agent's place, for runs that must misbehave, flood or wait on cue."""

from tests.support.archives import tar_of

SUCCESS = """echo '{"type":"result","is_error":false,"result":"all good"}'"""
COUNT_UNTIL_ENOUGH = "n=0; until [ -e /tmp/enough ]; do echo $((n++)); done"
READ_THE_TASK = """python3 -IS -c '
import json, sys
first = sys.stdin.readline()
is_a_stream = first.startswith("{")  # A released daemon, in the test of upgrades, sends plain text.
task = json.loads(first)["message"]["content"].partition("\\n")[2] if is_a_stream else sys.stdin.read()
print(task.partition("A note from hopd.")[0])'"""
OBEY = f'bash -ec "$({READ_THE_TASK})" </dev/null >&2 && {SUCCESS}'
"""Runs its task as a command."""


def install(person, script, box="odd:claude"):
    command = "rm -f /tmp/enough; mkdir -p .local/bin && cat > .local/bin/claude && chmod +x .local/bin/claude"
    person.ssh(box, command, stdin=f"#!/bin/bash\n{script}\n").ok()


def start_run(person, box):
    """Returns once the run is under way, and leaves it with no client."""
    with person.start(box, "box-guest agent the task") as client:
        assert b"continues if you disconnect" in client.stderr.readline()


def finish_counting(person, box):
    """Ends a run that counts, and checks that its transcript has no gap and no repeat."""
    person.ssh(box, "touch /tmp/enough").ok()
    person.await_box(box, status="done")
    *numbers, _result = person.json("log", box)["events"]
    assert numbers and all(int(event["data"]) == event["seq"] for event in numbers)


def install_everywhere(person, script):
    """In each box that the person makes from now on. Its runs have a conversation, so they can be followed up."""
    beginning = """echo '{"type":"system","subtype":"init","session_id":"00000000-0000-4000-8000-000000000000"}'"""
    person.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    person.cli("home set", stdin=tar_of({".local/bin/claude": f"#!/bin/bash\n{beginning}\n{script}\n"})).ok()
