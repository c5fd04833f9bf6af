"""A task called `job`, given to a stand-in agent that runs its text as a command, in a fork of the box `source`."""

from tests.support.receipts import delegated, settled


def commit(name):
    return f"echo {name} > {name}; git add {name}; git commit -qm {name}"


def job(me, task, options="--fork source"):
    return delegated(me, "--agent --name job", options, "-- -", stdin=task)


def followed_up(me, task):
    me.cli("continue job -", stdin=task).ok()
    return settled(me, "job")[0]


def subjects(laptop, ref, folder="app"):
    """Those of the commits that a fetch of the ref brings, and the laptop's own branch lacks."""
    fetch = f"git fetch -q job@hopd:{folder} {ref}; git fsck --no-dangling"
    return laptop.shell(f"{fetch}; git log --format=%s FETCH_HEAD --not --branches").ok().splitlines()
