"""usage: box-guest set_up SCRATCH

A set-up's shell runs this when it has succeeded. It notes what the set-up leaves for the runs after it: the variables
that it exported, the processes that it left running, and which files of the repository it depended on.
"""

import json
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NOTE = "/var/tmp/hopd-set-up.json"
_BEFORE = "before-the-set-up.json"
_NOT_KEPT = ("_", "SHLVL", "PWD", "OLDPWD")
# These are started on demand, and started again when they are next needed.
_HELPERS = ("git", "gpg-agent", "dirmngr", "keyboxd", "dbus-daemon", "sccache", "packagekitd")


def read_note() -> "dict[str, Any] | None":
    """Returns what the machine's last set-up left, if it has had one."""
    try:
        with open(NOTE, errors="surrogateescape") as file:
            note: dict[str, Any] = json.load(file)
            return note
    except (FileNotFoundError, ValueError):
        return None


def with_exports(env: dict[str, str], callers: list[str]) -> dict[str, str]:
    """Returns the environment with what the set-up exported or unset. The variables in `callers` keep their values."""
    note = read_note()
    exports = {name: value for name, value in note["exports"].items() if name not in callers} if note else {}
    return {name: value for name, value in (env | exports).items() if value is not None}


def begin(script: str, login_env: dict[str, str], scratch: str) -> None:
    """Notes how things stand before a set-up, and ends what an earlier run of the same one left running.

    A VM's copy has the processes of its original. Such a server would hold its port, and go on serving the old code.
    """
    from box_guest.saving.set_up_inputs import head_at, inputs_at

    earlier = read_note()
    is_a_repeat = earlier is not None and earlier["script"] == script
    if earlier and is_a_repeat:
        _end(earlier["processes"])
    # A copy of another task's box keeps what that one's set-up exported.
    exports = earlier["exports"] if earlier and not is_a_repeat else {}
    note = {"script": script, "folder": os.getcwd(), "inputs": inputs_at(os.getcwd(), script)}
    virtualenvs = _prepare_virtualenvs(earlier if is_a_repeat else None) | {"commit": head_at(os.getcwd())}
    # A repeat may find little to do, and so read less than the set-up depends on.
    watch = {"sources": earlier["sources"]} if earlier and is_a_repeat and "sources" in earlier else _start_watching()
    _write_note(note | watch | virtualenvs | {"exports": exports, "processes": []})
    with open(f"{scratch}/{_BEFORE}", "w") as file:
        json.dump(_hashed(login_env), file)


def run(words: list[str]) -> int:
    with open(f"{words[0]}/{_BEFORE}") as file:
        before = json.load(file)
    # Python adds a variable of its own to os.environ in the C locale.
    with open("/proc/self/environ", errors="surrogateescape", newline="") as file:
        env = dict(entry.split("=", 1) for entry in file.read().split("\0") if "=" in entry[1:])
    after = _hashed(env)
    names = (name for name in {*before, *after} if name not in _NOT_KEPT and not name.startswith("hopd_"))
    exports = {name: env.get(name) for name in names if before.get(name) != after.get(name)}
    if note := read_note():
        left = {"exports": exports, "processes": _left_running(), "own_virtualenvs": _own_virtualenvs(note)}
        _write_note(note | _what_it_read(note) | left)
    return 0


def _prepare_virtualenvs(earlier: "dict[str, Any] | None") -> "dict[str, Any]":
    """Removes the set-up's earlier environments if they may hold too much, and notes those that are not its own."""
    from box_guest.saving.set_up_inputs import may_drop_a_dependency
    from box_guest.saving.virtualenvs import remove_virtualenvs, virtualenvs_near

    own = earlier.get("own_virtualenvs", []) if earlier else []
    if earlier and own and may_drop_a_dependency(earlier["folder"], earlier["script"], earlier["commit"]):
        remove_virtualenvs(own)
    return {"other_virtualenvs": sorted(virtualenvs_near(os.getcwd()) - set(own))}


def _own_virtualenvs(note: "dict[str, Any]") -> list[str]:
    from box_guest.saving.virtualenvs import virtualenvs_near

    return sorted(virtualenvs_near(note["folder"]) - set(note.get("other_virtualenvs", [])))


def _start_watching() -> "dict[str, Any]":
    from box_guest.saving import set_up_inputs, set_up_sources

    git = set_up_inputs.repository_at(os.getcwd())
    return {"watch": set_up_sources.start_watching(git.folder, set_up_inputs.tree_of(git))} if git else {}


def _what_it_read(note: "dict[str, Any]") -> "dict[str, Any]":
    """Returns the files of the repository that the set-up has read, and a hash of those as they are at HEAD."""
    from box_guest.saving import set_up_inputs, set_up_sources

    git = set_up_inputs.repository_at(note["folder"])
    if git is None:
        return {}
    tree = set_up_inputs.tree_of(git)
    sources = note.get("sources")
    if "sources" not in note:
        sources = set_up_sources.opened_files(note.get("watch"), tree)
    return {"watch": None, "sources": sources, "sources_hash": set_up_sources.hash_of(sources, tree)}


def _hashed(env: dict[str, str]) -> dict[str, str]:
    """Returns a hash of each value. The values themselves, which include secrets, are not to be written down."""
    from hashlib import sha256

    return {name: sha256(os.fsencode(value)).hexdigest() for name, value in env.items()}


def _write_note(note: "dict[str, Any]") -> None:
    with open(f"{NOTE}.draft", "w") as file:
        os.fchmod(file.fileno(), 0o600)
        json.dump(note, file)
    os.replace(f"{NOTE}.draft", NOTE)


def _status_of(pid: int | str) -> tuple[str, list[str]] | None:
    """Returns a live process's name, and the fields of its /proc/PID/stat that follow the name."""
    try:
        with open(f"/proc/{pid}/stat", errors="replace") as file:
            name, _, rest = file.read().partition("(")[2].rpartition(")")
    except OSError:
        return None
    fields = rest.split()
    return (name, fields) if fields and fields[0] != "Z" else None


def _left_running() -> "list[dict[str, Any]]":
    """Returns the set-up's other processes. Each is below the run's subreaper, which is the parent of its shell."""
    statuses = {int(pid): status for pid in os.listdir("/proc") if pid.isdigit() and (status := _status_of(pid))}
    parents = {pid: int(fields[1]) for pid, (_, fields) in statuses.items()}
    shell = os.getppid()
    processes = []
    for pid, (name, fields) in statuses.items():
        ancestor = pid
        while ancestor in parents and ancestor != parents[shell]:
            ancestor = parents[ancestor]
        is_left = ancestor == parents[shell] and pid not in (ancestor, shell, os.getpid())
        if is_left and name not in _HELPERS:
            processes.append({"pid": pid, "name": name, "started": fields[19]})
    return processes


def _end(processes: "list[dict[str, Any]]") -> None:
    """Kills those of the processes that are still there, with the children that they have had since."""
    import subprocess

    from box_guest.programs import as_root, program_path

    statuses = {int(pid): status for pid in os.listdir("/proc") if pid.isdigit() and (status := _status_of(pid))}
    start_times = {pid: fields[19] for pid, (_, fields) in statuses.items()}
    doomed = [process["pid"] for process in processes if start_times.get(process["pid"]) == process["started"]]
    for parent in doomed:
        doomed += [pid for pid, (_, fields) in statuses.items() if int(fields[1]) == parent and pid not in doomed]
    if doomed:
        # The wait is for their ports, which are free only once they have exited.
        script = 'kill -9 "$@"; for pid; do timeout 10 tail --pid="$pid" --sleep-interval=0.02 -f /dev/null; done'
        subprocess.run(as_root(program_path("sh"), "-c", script, "sh", *map(str, doomed)), stderr=subprocess.DEVNULL)
