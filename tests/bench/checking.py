"""A task with a trivial check, beside the same agent's run in a box that is running already."""

from functools import partial

from tests.bench.figures import Ratio, alternately, timed
from tests.support.model_api import bash, say

DRIVER, FLAGS = "vm", ()
ROUNDS = 5


def measure(daemon, person):
    person.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    script = daemon.api.script(bash("date +%N >> file"), say("finished"))
    person.ssh("source:claude", "git init -q app; cd app; touch file; git add .; git commit -qm Start").ok()
    person.cli("snapshot save source start").ok()
    plain = partial(timed, person.argv("source", "cd app; box-guest agent", script))

    def task(*options):
        delegate = person.argv("cli", "delegate --agent --name job --snapshot start", *options, "--", script)
        took = timed(delegate, person.argv("cli", "wait job"))
        person.cli("rm --purge job").ok()
        return took

    plain()
    checked, unchecked, running = alternately(ROUNDS, partial(task, "--check true"), task, plain)
    yield Ratio("a task with a trivial check", checked, "the run in a running box", running, at_most=1.5)
    yield Ratio("the same task", checked, "with no check", unchecked)
