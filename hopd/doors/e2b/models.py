"""The control plane's JSON, and what it means in hopd's terms."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AwareDatetime, BaseModel, Field
from pydantic.alias_generators import to_camel

from hopd.api.vocabulary import iso_time
from hopd.core.errors import UsageError
from hopd.egress.policy import Policy
from hopd.fleet.base.names import SIZES
from hopd.fleet.boxes.sandboxes import Sample, details, is_paused
from hopd.store.records import Box, Snapshot

ENVD_VERSION = "0.6.4"
"""The version of envd that hopd reports. The SDKs turn their features on according to it."""
DEFAULT_TIMEOUT = 300
_EVERYWHERE = ("0.0.0.0/0", "::/0")
_CENTURY = 100 * 365 * 86400
# For each field that hopd does not support, the hint that says what to use instead.
_ALTERNATIVES = {
    "mcp": "put your MCP servers in an image, or give them to each box with: home set",
    "iam": "hand a sandbox a credential with: secret set --host HOST NAME",
    "volume_mounts": "/wrk is a drive that all the boxes of a workspace share",
    "rules": "add a credential to one host's requests with: secret set --host HOST NAME",
    "egress_proxy": "the daemon's operator can set HTTPS_PROXY for it",
    "dns_servers": "the daemon resolves every name",
    "https_ports": "serve plain HTTP in the sandbox; the daemon's --tls-cert adds TLS",
    "mask_request_host": "a server that refuses its host name is sent localhost",
    "allow_public_traffic": "ports are for their owner: send the traffic access token, or log in to the dashboard",
}


def _plain_name(template: str) -> str:
    """Returns hopd's name for a template, which E2B writes as TEAM/NAME:TAG."""
    return template.rpartition("/")[2].removesuffix(":default").removesuffix(":latest").lower()


def _check_env(env: dict[str, str]) -> dict[str, str]:
    if any(not name or "=" in name or "\0" in name + value for name, value in env.items()):
        raise ValueError(
            "a variable's name cannot be empty or hold =, and neither its name nor its value can hold a NUL"
        )
    return env


def _includes_everywhere(addresses: list[str]) -> bool:
    return any(address in _EVERYWHERE for address in addresses)


Seconds = Annotated[int, Field(ge=0, le=_CENTURY)]
Retention = Annotated[int, Field(ge=3600, le=_CENTURY)] | None
TemplateName = Annotated[str, AfterValidator(_plain_name)]
Text = Annotated[str, Field(max_length=4096)]


class Body(BaseModel, alias_generator=to_camel):
    """The base of each request's body or query. E2B's names for the fields are in camelCase."""

    def refuse_unsupported(self) -> None:
        for name, value in self:
            if value and name in _ALTERNATIVES:
                raise UsageError(f"hopd does not support {name}", _ALTERNATIVES[name])


class Network(Body):
    allow_out: list[str] | None = None
    deny_out: list[str] | None = None
    allow_internet_access: bool | None = Field(None, alias="allow_internet_access")
    allow_public_traffic: bool | None = None
    rules: Any = None
    egress_proxy: Any = None
    dns_servers: Any = None
    https_ports: Any = None
    mask_request_host: Any = None

    def policy(self) -> Policy | None:
        """Returns the egress policy. That is None if nothing is denied, which leaves the daemon's own default."""
        self.refuse_unsupported()
        allowed = self.allow_out or []
        denied = self.deny_out or []
        if denied and not _includes_everywhere(denied):
            raise UsageError("hopd lists what a box may reach, not what it may not", "deny 0.0.0.0/0, and allow hosts")
        denies_everything = bool(denied) or self.allow_internet_access is False
        if not denies_everything or _includes_everywhere(allowed):
            return None
        hosts = [entry.removesuffix("/32").removesuffix("/128") for entry in allowed]
        if ranges := [host for host in hosts if "/" in host]:
            raise UsageError(f"hopd does not support the range {ranges[0][:60]}", "allow hosts, or single addresses")
        return Policy.parse(",".join(hosts) + "," if hosts else "none")

    def shown(self) -> dict[str, Any]:
        """Returns the settings in E2B's terms, to be stored and shown back to the client."""
        return self.model_dump(
            by_alias=True, exclude_none=True, include={"allow_out", "deny_out", "allow_internet_access"}
        )


class Sized(Body):
    cpu_count: int | None = None
    memory_mb: int | None = Field(None, alias="memoryMB")

    def size(self) -> str | None:
        """Returns the name of the smallest size that is large enough, or None if no size was asked for."""
        if self.cpu_count is None and self.memory_mb is None:
            return None
        for name, size in SIZES.items():
            if size.cpus >= (self.cpu_count or 0) and size.memory_mb >= (self.memory_mb or 0):
                return name
        raise UsageError("no size is that large", f"ask for at most {size.cpus} CPUs and {size.memory_mb} MiB")


class AutoResume(Body):
    enabled: bool = False


class NewSandbox(Sized):
    template: TemplateName = Field("base", alias="templateID")
    timeout: Seconds = DEFAULT_TIMEOUT
    metadata: Annotated[dict[Text, Text], Field(max_length=256)] | None = None
    env_vars: Annotated[dict[str, str], AfterValidator(_check_env)] | None = None
    allow_internet_access: bool | None = Field(None, alias="allow_internet_access")
    network: Network | None = None
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: AutoResume | None = None
    paused_retention_seconds: Retention = None
    mcp: Any = None
    iam: Any = None
    volume_mounts: Any = None


class Connect(Sized):
    timeout: Seconds = DEFAULT_TIMEOUT
    memory: bool = True


class Timeout(Body):
    timeout: Seconds


class Fork(Body):
    timeout: Seconds = DEFAULT_TIMEOUT
    count: int = Field(1, ge=1, le=100)


class Pause(Body):
    memory: bool = True


class NewSnapshot(Pause):
    name: TemplateName | None = None


class PausedRetention(Body):
    paused_retention_seconds: Retention


class PageQuery(Body):
    limit: int = Field(100, ge=1, le=1000)
    next_token: str | None = None


class SandboxQuery(PageQuery):
    metadata: str = ""
    state: str = "running,paused"
    order: Literal["asc", "desc"] = "desc"
    started_after: AwareDatetime | None = None
    template: TemplateName | None = None


class SnapshotQuery(PageQuery):
    sandbox: str | None = Field(None, alias="sandboxID")
    name: TemplateName | None = None


class MetricsQuery(Body):
    start: int = 0
    end: int | None = None


def state_of(box: Box) -> str:
    return "paused" if is_paused(box) else "running"


def view_sandbox(box: Box, domain: str) -> dict[str, Any]:
    sandbox = details(box)
    size = SIZES[box.size]
    network = dict(sandbox.network)
    allow_internet_access = network.pop("allow_internet_access", None)
    deadline = box.suspend_at or box.delete_at or box.created_at + _CENTURY
    return {
        "sandboxID": box.name,
        "templateID": sandbox.template,
        "alias": sandbox.template,
        "clientID": "hopd",
        "envdVersion": ENVD_VERSION,
        "domain": domain,
        "state": state_of(box),
        "startedAt": iso_time(box.created_at),
        "endAt": iso_time(sandbox.ends_at if is_paused(box) else deadline),
        "cpuCount": size.cpus,
        "memoryMB": size.memory_mb,
        "diskSizeMB": 0,
        "metadata": sandbox.metadata,
        "allowInternetAccess": allow_internet_access,
        "network": network | {"allowPublicTraffic": False},
        "lifecycle": {"onTimeout": "pause" if sandbox.auto_pause else "kill", "autoResume": sandbox.auto_resume},
        "pausedRetentionSeconds": sandbox.retention,
        "expiresAt": iso_time(box.delete_at) if box.delete_at and is_paused(box) else None,
    }


def view_snapshot(snapshot: Snapshot) -> dict[str, Any]:
    return {"snapshotID": f"{snapshot.name}:default", "names": [f"{snapshot.name}:default"]}


def view_sample(box: Box, sample: Sample) -> dict[str, Any]:
    size = SIZES[box.size]
    return {
        "timestamp": iso_time(sample.at),
        "timestampUnix": int(sample.at),
        "cpuCount": size.cpus,
        "cpuUsedPct": round(min(100, 100 * sample.cores / size.cpus), 2),
        "memUsed": sample.memory,
        "memCache": sample.cache,
        "memTotal": size.memory_mb << 20,
        "diskUsed": sample.disk,
        "diskTotal": sample.disk_total,
    }
