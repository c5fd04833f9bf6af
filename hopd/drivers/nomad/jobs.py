"""What hopd asks Nomad to run, and what Nomad's answers mean."""

from dataclasses import dataclass
from typing import Any

from hopd.drivers.nomad.tunnel import CONFIG_VARIABLE, FOLDER_VARIABLE

# A node takes part by setting these two keys in its client's meta: the path of hopd-node, and a folder for it to use.
COMMAND_META = "hopd_command"
FOLDER_META = "hopd_dir"
MHZ_PER_CPU = 1000
_FOR_THE_TASK_MB = 256
"""Memory for the task's own process, with room for the files that it is writing."""
_FOR_QEMU_MB = 384
"""Memory for QEMU itself. Under emulation, up to 256 MiB of that is the guest's code that it has translated."""
_RAM_PER_MB_OF_PAGE_TABLES = 128
_FILE_JOB_MHZ = 10
_SECOND = 10**9
_GROUP = "hopd"


@dataclass(frozen=True)
class Requirements:
    node: str
    """The node that the job must run on, or "" for any."""
    cpus: int = 0
    """The box's CPUs, or 0 for a file job: a short job that works on files and runs no box."""
    memory_mb: int = 0
    driver: str = ""
    """What runs the box on the node."""


def overhead_mb(driver: str, memory_mb: int) -> int:
    """Returns what a job needs beside its box's memory. Nomad kills a job that takes more than it has reserved."""
    return _FOR_THE_TASK_MB + (_FOR_QEMU_MB + memory_mb // _RAM_PER_MB_OF_PAGE_TABLES if driver == "vm" else 0)


def job_for(name: str, needs: Requirements, task_config: str) -> dict[str, Any]:
    """Returns a job's specification, as Nomad's API takes it. `task_config` is passed to the task in a variable."""
    runs_a_box = needs.cpus != 0
    mhz = needs.cpus * MHZ_PER_CPU if runs_a_box else _FILE_JOB_MHZ
    constraints = [{"LTarget": f"${{meta.{key}}}", "Operand": "is_set"} for key in (COMMAND_META, FOLDER_META)]
    if needs.node:
        constraints.append({"LTarget": "${node.unique.name}", "Operand": "=", "RTarget": needs.node})
    task = {
        "Name": _GROUP,
        "Driver": "raw_exec",
        "Config": {"command": f"${{meta.{COMMAND_META}}}"},
        "Env": {CONFIG_VARIABLE: task_config, FOLDER_VARIABLE: f"${{meta.{FOLDER_META}}}"},
        "Resources": {"CPU": mhz, "MemoryMB": needs.memory_mb + overhead_mb(needs.driver, needs.memory_mb)},
        "KillSignal": "SIGTERM",
        "KillTimeout": 300 * _SECOND,
        "LogConfig": {"MaxFiles": 1, "MaxFileSizeMB": 1},
    }
    group: dict[str, Any] = {
        "Name": _GROUP,
        "Count": 1,
        "Tasks": [task],
        "EphemeralDisk": {"SizeMB": 10},
        "RestartPolicy": {"Attempts": 0, "Mode": "fail"},
        "ReschedulePolicy": {"Attempts": 0, "Unlimited": False},
        "Disconnect": {"LostAfter": 365 * 86400 * _SECOND, "Replace": False, "Reconcile": "keep_original"},
    }
    if runs_a_box:  # A drain stops a service at once, but only one that it counts as healthy.
        group["Update"] = {"MaxParallel": 0}
        group["Migrate"] = {"MaxParallel": 1, "HealthCheck": "task_states", "MinHealthyTime": _SECOND // 10}
    kind = "service" if runs_a_box else "batch"
    return {"ID": name, "Name": name, "Type": kind, "Constraints": constraints, "TaskGroups": [group]}


def placement_failure(outcome: dict[str, Any]) -> str:
    """Returns why a plan or an evaluation could not place the job, or "" if it could."""
    failure = (outcome.get("FailedTGAllocs") or {}).get(_GROUP)
    if not failure:
        return ""
    nodes_by_resource = failure.get("DimensionExhausted") or {}
    nodes_by_constraint = failure.get("ConstraintFiltered") or {}
    exhausted = [f"{resource} exhausted on {_nodes(count)}" for resource, count in nodes_by_resource.items()]
    exhausted += [f"quota exhausted: {quota}" for quota in failure.get("QuotaExhausted") or ()]
    filtered = [f"{_nodes(count)} ruled out by {constraint}" for constraint, count in nodes_by_constraint.items()]
    reasons = exhausted or filtered
    return ", ".join(sorted(reasons)) if reasons else "no node is eligible"


def _nodes(count: int) -> str:
    return "1 node" if count == 1 else f"{count} nodes"


def exit_status_of(allocation: dict[str, Any]) -> tuple[int | None, str]:
    """Returns a finished task's exit status, if Nomad knows it, and Nomad's description of what happened."""
    task_states = allocation.get("TaskStates") or {}
    task_state = task_states.get(_GROUP) or {}
    events = task_state.get("Events") or []
    for event in reversed(events):
        if event["Type"] == "Terminated":
            return event["ExitCode"], event["DisplayMessage"][:300]
        if event["Type"] in ("Driver Failure", "Setup Failure", "Failed Validation"):
            return 1, event["DisplayMessage"][:300]
    return None, f"its allocation is {allocation['ClientStatus']}"
