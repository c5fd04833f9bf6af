"""Work in /wrk, beside the same in the last release and on the box's own disk."""

from functools import partial

from tests.bench.figures import Ratio, alternately, timed
from tests.support import wheels
from tests.support.daemon import daemon_at_work

DRIVER, FLAGS = "vm", ("--warm", "0", "--idle-suspend", "0")
RELEASE = "270d932"
MAKE = """mkdir project; cd project; for a in 0 1 2 3 4 5 6 7 8 9; do mkdir -p src/part$a
    for b in $(seq 100); do echo "line $a $b" > src/part$a/file$b.py; done; done
    git init -q; git add .; git commit -qm first; git gc -q; cp -r . /wrk/project; cd /wrk/project; git status -s"""
WORK = {
    "git status": "cd {folder}/project && git status -s",
    "copying 1,000 files": "cp -r ~/project/src $(mktemp -d -p {folder})",
}


def measure(daemon, person):
    driver = daemon.flags[daemon.flags.index("--driver") + 1]
    release = wheels.install_release(daemon.folder, RELEASE)
    with daemon_at_work(daemon.api.url, "--driver", driver, *FLAGS, command=release) as old:
        before = old.start().stranger("alice")
        old.hopd("user", "add", "alice", "--key", f"{before.key}.pub").ok()
        for it in (person, before):
            timed(it.argv("box", MAKE))
        places = ((person, "/wrk"), (before, "/wrk"), (person, "~"))
        for name, command in WORK.items():
            runs = (partial(timed, it.argv("box", command.format(folder=folder))) for it, folder in places)
            now, then, own_disk = alternately(3, *runs)
            yield Ratio(f"{name} in /wrk", now, f"release {RELEASE}", then, at_most=0.5)
            yield Ratio(f"{name} in /wrk", now, "the box's own disk", own_disk)
