"""Checks a task's options against each other, and parses them into the request that `Delegations` accepts."""

import re
from dataclasses import dataclass, field, replace

from hopd.api.pull_requests import MAX_REVIEWERS, PullRequestOptions
from hopd.api.runs import AgentChoices, AgentOptions
from hopd.api.tasks import MAX_TASKS, BatchOptions, Delegate, PlanOptions, TaskOptions
from hopd.core.errors import OptionError, UsageError, blaming
from hopd.egress.policy import Policy
from hopd.fleet.base.durations import seconds
from hopd.fleet.base.names import CONTROL_LOGIN
from hopd.fleet.base.repo_urls import check_ref, folder_for
from hopd.fleet.boxes.options import dollars, parse_env, parse_labels
from hopd.fleet.projects.definitions import PROJECT_LABEL, FindProject
from hopd.fleet.runs.launch import check_is_an_agent, parse_tools
from hopd.fleet.saves.attachments import Attachment
from hopd.store.combinations import Combination
from hopd.store.records import Options
from hopd.store.task_records import Plan

_AGENT_STALL = 1800
_ONLY_FOR_AN_AGENT = (
    "agent_cli",
    "model",
    "endpoint",
    "effort",
    "tools",
    "trust_repo",
    "retries",
    "wait_for_limit",
    "plan",
)
_MAKE_THE_MACHINE = ("repo", "ref", "setup", "image")
_MAY_FOLLOW_A_PROJECT = (*_MAKE_THE_MACHINE, "size", "egress", "check")
_ONLY_FOR_A_PULL_REQUEST = ("pr_draft", "pr_base", "pr_reviewer", "pr_rounds")
_LOGIN = re.compile(r"\w[\w.\[\]-]{0,99}", re.ASCII)
_TAKEN_AS_THEY_ARE = {
    *("agent", "keep", "name", "workspace", "image", "size"),
    *("fork", "snapshot", "copies", "check", "spawn"),
}


@dataclass(frozen=True)
class DelegationRequest:
    task: str
    agent: bool = False
    keep: bool = False
    name: str | None = None
    workspace: str | None = None
    image: str | None = None
    size: str | None = None
    fork: str | None = None
    snapshot: str | None = None
    copies: int = 1
    egress: Policy | None = None
    labels: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    check: str | None = None
    timeout: float | None = None
    max_cost: float | None = None
    options: Options = field(default_factory=Options)
    plan: Plan = field(default_factory=Plan)
    spawn: int = 0
    key: str | None = None
    """A key that was used before starts nothing, for as long as its box is there."""
    schedule: str | None = None
    """The name of the schedule that makes the request."""
    key_in_schedule: str | None = None
    """The key as that schedule's file has it, without the time stamp."""
    name_if_free: str | None = None
    """The box's name, unless another box has it. Then the box gets a made-up one."""
    where: str = ""
    """Which of many tasks this is, for an error."""
    from_scratch: bool = False
    """Whether to prepare the project's machine anew, although it has one."""
    after_box: str | None = None
    """The id of the box that --after names, once that has been looked up."""
    starts_like: str | None = None
    """The id of a task whose machine was a copy. This one's is to be a copy of the same."""
    combination: Combination | None = None
    attachment: Attachment | None = None
    session_file: bytes | None = None

    def with_key(self, key: str) -> "DelegationRequest":
        """Returns the request under that key, which also names its box if it is fit to."""
        is_fit = re.fullmatch(r"[A-Za-z0-9][\w-]{0,39}", key, re.ASCII) and key.lower() != CONTROL_LOGIN
        return replace(self, key=key, name_if_free=key.lower() if is_fit else None)


@dataclass(frozen=True)
class BatchLimits:
    """The limits on all the boxes of one command together."""

    parallel: int | None = None
    max_cost: float | None = None

    @classmethod
    def parse(cls, options: BatchOptions, project: BatchOptions | None = None) -> "BatchLimits":
        """Returns the limits that the options set, or else those of the tasks' project."""
        defaults = project or BatchOptions()
        parallel = options.parallel or defaults.parallel
        return cls(parallel, budget(options.batch_cost or defaults.batch_cost, "--batch-cost"))


@dataclass(frozen=True)
class Idempotency:
    """Lets a client send a request again, when it has had no reply, without its tasks being made twice."""

    key: str
    digest: str
    """A hash of the request, which tells a repeat from another request under the same key."""


def requests_of(delegate: Delegate, find_project: FindProject) -> list[DelegationRequest]:
    """Returns one request, or with `each` one for every line. Their boxes are numbered on from one to the next."""
    if not delegate.each:
        request = request_of(delegate, delegate.task, find_project)
        return [request if delegate.key is None else request.with_key(delegate.key)]
    if delegate.on_pr is not None:
        raise OptionError("--on-pr", "puts one task on that pull request, and --each makes several", "give one of them")
    if delegate.key is not None:
        raise UsageError("a key names one task, and each makes several", "send an Idempotency-Key instead", field="key")
    lines = [line.strip() for line in re.split("[\r\n]", delegate.task) if line.strip()]
    if not 0 < len(lines) <= MAX_TASKS:
        raise OptionError("--each", f"takes 1 to {MAX_TASKS:,} lines", "give each task a line, as in < tasks.txt")
    first = request_of(delegate, lines[0], find_project)
    return [replace(first, task=line, where=f"task {number}") for number, line in enumerate(lines, 1)]


def request_of(options: TaskOptions, task: str, find_project: FindProject) -> DelegationRequest:
    options = _with_what_is_implied(options)
    if options.project is None:
        return request_without_a_project(options, task)
    name = options.project.lower()
    project = _with_what_is_implied(find_project(name))
    if project.repo and options.ref is None and options.pr_base:
        options = options.model_copy(update={"ref": options.pr_base})
    request = request_without_a_project(_over_its_project(options, project), task)
    left_to_it = [option for option in _MAY_FOLLOW_A_PROJECT if getattr(options, option) is None]
    if options.repo is not None and options.ref is None:
        left_to_it.remove("ref")
    origins = {"project": name, "from_project": [*left_to_it, "env"], "own_variables": list(parse_env(options.env))}
    return replace(request, plan=request.plan.model_copy(update=origins), labels=request.labels | {PROJECT_LABEL: name})


def _with_what_is_implied(options: TaskOptions) -> TaskOptions:
    """--agent-cli and --plan imply --agent, and naming the reviewer implies --review, unless those are given too."""
    implied = {"agent": options.agent_cli or options.plan, "review": options.review_with or options.review_endpoint}
    switched_on = [name for name, value in implied.items() if value and name not in options.model_fields_set]
    return options.model_copy(update=dict.fromkeys(switched_on, True))


def _over_its_project(options: TaskOptions, project: TaskOptions) -> TaskOptions:
    """Returns the project's options, changed by the task's. Those that the task's own make pointless are left out."""
    pointless: list[str] = []
    if options.fork is not None or options.snapshot is not None:
        pointless += [*_MAKE_THE_MACHINE, "fork", "snapshot"]
    if options.repo is not None or options.on_pr is not None:
        pointless += ["ref", "pr_base"]
    if options.on_pr is not None or ("push" in options.model_fields_set and not options.push):
        pointless += ["pr", "pr_draft", "pr_base", "pr_reviewer"]
    if not options.over(project).agent:
        pointless += [*_ONLY_FOR_AN_AGENT, "review", "review_with", "review_endpoint"]
    usual = {name: TaskOptions.model_fields[name].default for name in pointless}
    return options.over(project.model_copy(update=usual))


def request_without_a_project(options: TaskOptions, task: str) -> DelegationRequest:
    if not task.strip():
        raise UsageError("a task is 1 character to 1 MiB", "say what to do, as in: fix the tests", field="task")
    options = _with_what_is_implied(options)
    _check_commands(options)
    _check_combinations(options)
    check_pull_request_options(options, is_implied=options.on_pr is not None)
    steps = options.model_dump(include=set(PlanOptions.model_fields))
    steps["push"] = options.push or options.pr or options.on_pr is not None
    if options.pr and options.repo and options.ref is None:
        steps["ref"] = options.pr_base
    has_usual_stall = options.stall is None and options.agent
    plan = Plan(
        **steps,
        plans_first=options.plan,
        answer_within=seconds(options.answer_within, "--answer-within"),
        stall=_AGENT_STALL if has_usual_stall else seconds(options.stall, "--stall"),
    )
    return DelegationRequest(
        task,
        **options.model_dump(include=_TAKEN_AS_THEY_ARE),
        egress=parse_egress(options.egress),
        labels=parse_labels(options.labels),
        env=parse_env(options.env),
        timeout=seconds(options.timeout, "--timeout"),
        max_cost=budget(options.max_cost, "--max-cost"),
        options=agent_options_of(options),
        plan=plan,
    )


def _check_commands(options: TaskOptions) -> None:
    for option, command in {"--check": options.check, "--setup": options.setup, "--then": options.then}.items():
        if command is not None and not command.strip():
            raise OptionError(option, "has no command", "give one, or leave the option out")


def _check_combinations(options: TaskOptions) -> None:
    if not options.agent:
        for name in _ONLY_FOR_AN_AGENT:
            if getattr(options, name) != TaskOptions.model_fields[name].default:
                raise OptionError(
                    "--" + name.replace("_", "-"), "is for an agent", "add --agent, which in a file is agent = true"
                )
    if options.retries and options.check is None and not options.review:
        raise OptionError("--retries", "hands back a failed check, and there is none", "add --check, or --review")
    if options.agent_cli is not None:
        check_is_an_agent(options.agent_cli, "agent_cli")
    if options.review_with is not None:
        check_is_an_agent(options.review_with.partition(":")[0], "review_with")
    if options.fork is not None and options.snapshot is not None:
        raise UsageError("a box is a copy of --fork or of --snapshot", "give one of them", field="snapshot")
    if options.on_pr is not None and (options.ref or options.after or options.pr_base or options.copies > 1):
        hint = "leave out --ref, --after, --pr-base and --copies"
        raise OptionError("--on-pr", "puts one task on that pull request's own branch", hint)
    if options.repo is not None:
        with blaming("repo"):
            folder_for(options.repo)
    with blaming("ref"):
        check_ref(options.ref, has_a_repository=bool(options.repo or options.fork or options.snapshot))


def check_pull_request_options(options: PullRequestOptions, *, is_implied: bool = False) -> None:
    """A default of `pr = false` may stand beside the other options, which then have no effect."""
    if not (options.pr or is_implied or "pr" in options.model_fields_set):
        for name in _ONLY_FOR_A_PULL_REQUEST:
            if getattr(options, name) != PullRequestOptions.model_fields[name].default:
                raise OptionError("--" + name.replace("_", "-"), "is for a pull request", "add --pr")
    if options.pr_base is not None and not re.fullmatch(r"[^\s\0-][^\s\0]{0,255}", options.pr_base):
        raise OptionError("--pr-base", "is not a branch's name", "write it as main, or release/2")
    if len(options.pr_reviewer) > MAX_REVIEWERS or not all(map(_LOGIN.fullmatch, options.pr_reviewer)):
        hint = f"write it without @, and repeat the option for up to {MAX_REVIEWERS} reviewers"
        raise OptionError("--pr-reviewer", "takes the name of one account", hint)


def agent_options_of(choices: AgentChoices) -> Options:
    with blaming("tools"):
        tools = parse_tools(choices.tools)
    values = choices.model_dump(include=set(AgentOptions.model_fields))
    for name, value in {**values, "tools": choices.tools}.items():
        if isinstance(value, str) and "\0" in value:
            raise OptionError("--" + name.replace("_", "-"), "cannot hold a NUL", "remove it")
    return Options(**values, tools=tools)


def parse_egress(text: str | None) -> Policy | None:
    with blaming("egress"):
        return None if text is None else Policy.parse(text)


def budget(text: str | None, option: str) -> float | None:
    amount = dollars(text, option)
    if amount is not None and not 0 < amount < 1e9:
        raise OptionError(option, "is an amount above 0, in US dollars", "correct it")
    return amount
