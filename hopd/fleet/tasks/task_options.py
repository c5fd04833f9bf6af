"""The options of `delegate`, as every door and a task file give them, and the checked request that they make."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from hopd.core.errors import OptionError, UsageError
from hopd.egress.policy import Policy
from hopd.fleet.base.durations import seconds
from hopd.fleet.base.repo_urls import check_ref, folder_for
from hopd.fleet.boxes.options import dollars, parse_env, parse_labels
from hopd.fleet.runs.launch import parse_tools
from hopd.store.records import Options
from hopd.store.task_records import Plan

MAX_COPIES = 100
MAX_TASK = 1024 * 1024
MAX_RETRIES = 20
_MAX_COMMAND = 128 * 1024
_AGENT_STALL = 1800

Amount = str | int | float | None
"""Of seconds or dollars: a number, or text such as 10m or $5."""
Pairs = dict[str, str | int | float | bool] | list[str] | str | None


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
    name_if_free: str | None = None
    where: str = ""
    """For an error: which of many tasks this is."""


@dataclass(frozen=True)
class BatchLimits:
    """For all the boxes of one command together."""

    parallel: int | None = None
    max_cost: float | None = None

    @classmethod
    def parse(cls, parallel: int | None, batch_cost: Amount) -> "BatchLimits":
        if parallel is not None and not 1 <= parallel <= 10_000:
            raise UsageError("--parallel is 1 to 10,000", "correct it")
        return cls(parallel, budget(batch_cost, "--batch-cost"))


class TaskOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    agent: bool = False
    keep: bool = False
    name: str | None = None
    image: str | None = None
    workspace: str | None = None
    size: str | None = None
    fork: str | None = None
    snapshot: str | None = None
    copies: int = 1
    egress: str | list[str] | None = None
    label: Pairs = Field(None, validation_alias=AliasChoices("label", "labels"))
    env: Pairs = None
    check: str | None = None
    check_in_place: bool = False
    timeout: Amount = None
    max_cost: Amount = None
    cwd: str | None = None
    model: str | None = None
    effort: str | None = None
    tools: str | list[str] | None = None
    trust_repo: bool = False
    repo: str | None = None
    ref: str | None = None
    setup: str | None = None
    retries: int = 0
    push: bool = False
    then: str | None = None
    wait_for_limit: bool = False
    answer_within: Amount = None
    stall: Amount = None
    spawn: int = 0

    def request(self, task: str) -> DelegationRequest:
        self._check(task)
        plan = Plan(
            **self.model_dump(include={"repo", "ref", "setup", "retries", "push", "then", "wait_for_limit"}),
            check_in_place=self.check_in_place,
            answer_within=seconds(spelled(self.answer_within), "--answer-within"),
            stall=_AGENT_STALL if self.stall is None and self.agent else seconds(spelled(self.stall), "--stall"),
        )
        return DelegationRequest(
            task,
            **self.model_dump(
                include={"agent", "keep", "name", "workspace", "image", "size", "fork", "snapshot", "copies", "check"}
            ),
            egress=None if self.egress is None else Policy.parse(_joined(self.egress)),
            labels=parse_labels(pairs_of(self.label)),
            env=parse_env(pairs_of(self.env)),
            timeout=seconds(spelled(self.timeout), "--timeout"),
            max_cost=budget(self.max_cost, "--max-cost"),
            spawn=self.spawn,
            options=self.agent_options(),
            plan=plan,
        )

    def agent_options(self) -> Options:
        tools = None if self.tools is None else parse_tools(_joined(self.tools))
        if any("\0" in (text or "") for text in (self.cwd, self.model, self.effort, *(tools or ()))):
            raise UsageError("an option cannot hold a NUL", "remove it")
        return Options(cwd=self.cwd, model=self.model, effort=self.effort, tools=tools, trust_repo=self.trust_repo)

    def each(self, tasks: list[str]) -> list[DelegationRequest]:
        """Their boxes are numbered on from one task to the next."""
        return [replace(self.request(task), where=f"task {number}") for number, task in enumerate(tasks, 1)]

    def _check(self, task: str) -> None:
        if not task.strip() or len(task) > MAX_TASK:
            raise UsageError("a task is 1 character to 1 MiB", "write it last, as in: delegate --agent fix the tests")
        if not 1 <= self.copies <= MAX_COPIES:
            raise OptionError("--copies", f"is 1 to {MAX_COPIES}", "correct it")
        for option, command in {"--check": self.check, "--setup": self.setup, "--then": self.then}.items():
            if command is not None and not command.strip():
                raise OptionError(option, "has no command", f"give one, or leave {option} out")
        if len(self.setup or "") + len(self.then or "") > _MAX_COMMAND:
            raise UsageError("--setup and --then are over 128 KiB", "put the commands in a script of the repository")
        for options, given in {
            "--model and --effort": self.model or self.effort,
            "--tools and --trust-repo": self.tools is not None or self.trust_repo,
            "--retries and --wait-for-limit": self.retries or self.wait_for_limit,
        }.items():
            if given and not self.agent:
                raise UsageError(f"{options} are for an agent", "add --agent")
        if not 0 <= self.retries <= MAX_RETRIES:
            raise UsageError(f"--retries is 0 to {MAX_RETRIES}", "correct it")
        if self.retries and self.check is None:
            raise UsageError("--retries hands back a failed check, and there is none", "add --check")
        if self.fork is not None and self.snapshot is not None:
            raise UsageError("a box is a copy of --fork or of --snapshot", "give one of them")
        if self.repo is not None:
            folder_for(self.repo)
        check_ref(self.ref, self.repo)


def spelled(amount: Amount) -> str | None:
    return f"{amount:f}" if isinstance(amount, float | int) else amount


def pairs_of(given: Mapping[str, object] | list[str] | str | None) -> list[str]:
    if isinstance(given, Mapping):
        return [f"{key}={str(it).lower() if isinstance(it, bool) else it}" for key, it in given.items()]
    return [given] if isinstance(given, str) else given or []


def _joined(names: str | list[str]) -> str:
    return names if isinstance(names, str) else ",".join(names)


def budget(amount: Amount, option: str) -> float | None:
    found = dollars(amount, option) if isinstance(amount, str) else amount
    if found is not None and not 0 < found < 1e9:
        raise OptionError(option, "is an amount above 0, in US dollars", "correct it")
    return found
