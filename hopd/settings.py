"""The operator's settings. Each is a flag, a HOPD_* variable and a key in hopd.toml, in that order of precedence."""

import os
import re
import shlex
import socket
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, ValidationError

from box_guest.protocol.durations import parse_duration
from box_guest.protocol.text import decode
from hopd.core.errors import HopdError, UsageError, suggest
from hopd.egress.addresses import PrivateAllowlist
from hopd.egress.policy import Policy, as_address, normal_host

T = TypeVar("T")
SYSTEM_CONFIG = Path("/etc/hopd/hopd.toml")
# These variables have the HOPD_ prefix but are not settings. The first names the file, and the rest are the SDK's.
_NOT_SETTINGS = ("HOPD_CONFIG", "HOPD_HOST", "HOPD_KEY_FILE", "HOPD_KNOWN_HOSTS")
_EVERY_ADDRESS = ("0.0.0.0", "::")


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        if not (port.isdecimal() and int(port) < 65536):
            raise ValueError("it should be an address and a port, such as 127.0.0.1:2222")
        return cls(host.strip("[]") or "127.0.0.1", int(port))

    @property
    def public_name(self) -> str:
        """The best guess at what a client calls this host."""
        if self.host in _EVERY_ADDRESS:
            return socket.gethostname()
        return "localhost" if self.host == "127.0.0.1" else self.host

    def as_clients_know_it(self, public_url: str | None) -> "Address":
        """A listener on every address is given the name that the operator's public URL has."""
        name = urlsplit(public_url).hostname if public_url else None
        return Address(name, self.port) if name and self.host in _EVERY_ADDRESS else self

    def ssh(self, login: str) -> str:
        """Returns the ssh command that logs in at this address."""
        port_option = "" if self.port == 22 else f"-p {self.port} "
        return f"ssh {port_option}{login}@{self.public_name}"

    def git_fetch(self, login: str, folder: str, branch: str) -> str:
        """Returns the command that fetches a branch from a box, quoted for a shell."""
        url = self.git_url(login, folder)
        # A shell leaves a tilde alone inside a word, so that needs no quotes.
        is_plain = re.fullmatch(r"[\w@:/~.+-]+", url)
        return f"git fetch {url if is_plain else shlex.quote(url)} {branch}"

    def git_url(self, login: str, folder: str) -> str:
        """Returns the git URL of a folder in a box. `folder` is absolute, or relative to the box's home.

        Git's short form cannot name a port, so it is used only for port 22.
        """
        if self.port == 22:
            return f"{login}@{self.public_name}:{folder}"
        if folder.startswith("/"):
            path = folder
        elif folder == "~":
            path = "/~"
        else:
            path = f"/~/{folder}"
        return f"ssh://{login}@{self.public_name}:{self.port}{path}"


def _xdg(variable: str, fallback: str) -> Path:
    """Returns hopd's folder under the one that an XDG variable names, or else under `fallback` in the user's home."""
    return Path(os.environ.get(variable) or Path.home() / fallback) / "hopd"


def _default_state_dir() -> Path:
    # systemd sets this for a unit with StateDirectory=hopd.
    return Path(os.environ.get("STATE_DIRECTORY") or _xdg("XDG_STATE_HOME", ".local/state"))


def _check_address(text: str) -> str:
    Address.parse(text)
    return text


def _check_duration(text: str) -> str:
    parse_duration(text)
    return text


def _check_url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it should be a URL that starts with http:// or https://")
    return text


def _as_list(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _check_private(entries: tuple[str, ...]) -> tuple[str, ...]:
    PrivateAllowlist(entries)
    return entries


def _normal_policy(text: str) -> str:
    return str(Policy.parse(text))


def _check_domain(text: str) -> str:
    with suppress(ValueError):
        domain = normal_host(text.removeprefix("*").removeprefix("."))
        if not as_address(domain):
            return domain
    raise ValueError("it should be a domain whose wildcard leads to this daemon, such as apps.example.org")


def _check_path(value: object) -> object:
    """Refuses a path that has a NUL or is empty. An empty path would mean whatever folder the command was run in."""
    if isinstance(value, str) and (not value.strip() or "\0" in value):
        raise ValueError("it should be a path")
    return value


def _as_absolute(path: Path) -> Path:
    try:
        return path.expanduser().absolute()
    except RuntimeError:
        raise ValueError(f"{path.parts[0]} is nobody's home on this host") from None


def _checked_by(parse: Callable[[T], T]) -> AfterValidator:
    """Makes a validator from a parser that commands use too, and that therefore raises UsageError.

    The error becomes a ValueError, since only for that does pydantic say which setting was at fault.
    """

    def validate(value: T) -> T:
        try:
            return parse(value)
        except UsageError as error:
            raise ValueError(f"{error.message}; {error.hint}") from None

    return AfterValidator(validate)


Domain = Annotated[str, AfterValidator(_check_domain)]
PolicyText = Annotated[str, _checked_by(_normal_policy)]
Private = Annotated[tuple[str, ...], BeforeValidator(_as_list), _checked_by(_check_private)]
Folder = Annotated[Path, BeforeValidator(_check_path), AfterValidator(_as_absolute)]
Listen = Annotated[str, AfterValidator(_check_address)]
Duration = Annotated[str, AfterValidator(_check_duration)]
Url = Annotated[str, AfterValidator(_check_url)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True, coerce_numbers_to_str=True)

    state_dir: Folder = Field(default_factory=_default_state_dir, description="Where records, keys and disks are kept.")
    image_dir: Folder = Field(
        default_factory=lambda: _xdg("XDG_DATA_HOME", ".local/share") / "images",
        description="Where built images are kept. Daemons may share it.",
    )
    ssh_listen: Listen = Field("127.0.0.1:2222", description="The address that ssh connects to.")
    http_listen: Listen = Field("127.0.0.1:8422", description="The address of the dashboard, apps and MCP.")
    public_url: Url | None = Field(None, description="How clients reach the HTTP door. By default, from --http-listen.")
    app_domain: Domain = Field("localhost", description="Exposed ports get host names directly below this one.")
    tls_cert: Folder | None = Field(None, description="A PEM certificate chain, with which the HTTP door speaks TLS.")
    tls_key: Folder | None = Field(None, description="The private key for --tls-cert, if it is in a separate file.")
    driver: str = Field("vm", description="What runs the boxes: vm, container, or nomad.")
    node_driver: Literal["vm", "container"] = Field("vm", description="With nomad: what runs the boxes on its nodes.")
    node_listen: Listen = Field("127.0.0.1:8423", description="With nomad: where the daemon listens for its nodes.")
    node_address: Listen | None = Field(None, description="What the nodes dial. By default, --node-listen.")
    accel: Literal["auto", "kvm", "tcg"] = Field("auto", description="KVM, emulation (tcg), or KVM where it works.")
    boot_timeout: Duration = Field(
        "3m", description="How long a box may take to start. Steps that copy data get at least 30m."
    )
    idle_suspend: Duration = Field("5m", description="How long a box is idle before it is suspended; 0 is never.")
    trash_for: Duration = Field("7d", description="How long the trash keeps a removed box.")
    warm: int = Field(1, ge=0, le=64, description="Ready boxes to keep for each image and size in use.")
    overcommit: float = Field(
        2, gt=0, le=100, description="Running boxes' sizes may add up to this times the host's memory."
    )
    model_url: Url = Field("https://api.anthropic.com", description="Claude's API, or a compatible gateway.")
    openai_url: Url = Field("https://api.openai.com", description="OpenAI's API, or a compatible gateway.")
    prices_file: Folder | None = Field(
        None, description="A TOML file of prices, which add to and override the built-in ones."
    )
    agent_run_max_mb: float = Field(4, ge=0.01, le=1024, description="How much of each run's transcript is kept.")
    egress: PolicyText = Field("open", description="The policy of a box that names none: open, none, ask, or hosts.")
    egress_allow_private: Private = Field(
        (), description="Names or ranges, with commas, that boxes may reach though private."
    )
    box_ca_file: Folder | None = Field(None, description="Extra certificate authorities for boxes to trust.")
    log_format: Literal["text", "json"] = Field("text", description="The format of the daemon's log: text, or json.")
    recipes: Folder | None = Field(None, description="A folder of your own NAME/recipe.toml, beside the built-in ones.")
    debian_mirror: Url | None = Field(None, description="For building images. By default, the one this host uses.")
    conda_mirror: Url | None = Field(None, description="A mirror of conda-forge, for building images.")

    _sources: dict[str, str] = PrivateAttr(default_factory=dict)
    """The flag, variable or file that each setting came from. Settings that have their defaults are absent."""
    _file: Path | None = PrivateAttr(None)
    _from_the_file: set[str] = PrivateAttr(default_factory=set)

    @property
    def file(self) -> Path | None:
        """The hopd.toml that was read, if any."""
        return self._file

    @property
    def from_the_file(self) -> set[str]:
        """The names of the settings that have their values from that file."""
        return self._from_the_file

    @contextmanager
    def blaming(self, *keys: str) -> Iterator[None]:
        """Makes an error that is raised in the block say where each of these settings was set.

        This is for values that prove bad only in use, such as a file's path.
        """
        sources = " and ".join(self._sources[key] for key in keys if key in self._sources)
        try:
            yield
        except HopdError as error:
            if sources:
                error.message += f" (from {sources})"
            raise
        except OSError as error:
            if not sources:
                raise
            subject = f"{error.filename}: " if error.filename else ""
            raise HopdError(f"{subject}{error.strerror} (from {sources})", "check the path and its owner") from error


def can_be_overheard(url: str) -> bool:
    """Returns whether the URL is plain HTTP to a host other than loopback, so that its traffic can be overheard."""
    parts = urlsplit(url)
    if parts.scheme != "http":
        return False
    is_loopback = f".{parts.hostname}".endswith((".localhost", ".127.0.0.1", ".::1"))
    return not is_loopback


def config_file(environ: Mapping[str, str]) -> Path | None:
    """Returns the file that HOPD_CONFIG names, or else the user's or the system's hopd.toml, if either exists."""
    if named := environ.get("HOPD_CONFIG"):
        return Path(named)
    usual_paths = (_xdg("XDG_CONFIG_HOME", ".config") / "hopd.toml", SYSTEM_CONFIG)
    return next((path for path in usual_paths if path.exists()), None)


def load_settings(flags: Mapping[str, object], file: Path | None, environ: Mapping[str, str]) -> Settings:
    """Merges the file, the variables and the flags. Raises UsageError, which names the source of a bad value."""
    values: dict[str, object] = {}
    sources: dict[str, str] = {}
    if file:
        for key, value in read_toml(file).items():
            name = _setting_name(key, f"{key!r} in {file}")
            values[name] = value
            sources[name] = f"{key} in {file}"
    in_the_file = dict(sources)
    for variable, value in environ.items():
        if variable.startswith("HOPD_") and variable not in _NOT_SETTINGS and value:
            name = _setting_name(variable.removeprefix("HOPD_"), variable, is_variable=True)
            values[name] = value
            sources[name] = variable
    for name, value in flags.items():
        values[name] = value
        sources[name] = f"--{name.replace('_', '-')}"
    try:
        settings = Settings.model_validate(values)
    except ValidationError as failure:
        error = failure.errors()[0]
        name = str(error["loc"][0])
        reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        raise UsageError(f"{sources[name]} cannot be {values[name]!r}", reason) from None
    settings._sources.update(sources)
    settings._file = file.absolute() if file else None
    settings._from_the_file = {name for name, source in in_the_file.items() if sources[name] == source}
    return settings


def _setting_name(key: str, source: str, *, is_variable: bool = False) -> str:
    """Returns the field of `Settings` that a key names, or raises UsageError with the nearest name.

    `key` is from the file, or is a variable's name without its prefix. `source` is what the error calls it.
    """
    name = key.strip().lower().replace("-", "_")
    if name in Settings.model_fields:
        return name
    if is_variable:
        typed = f"HOPD_{key}"
        choices = [f"HOPD_{field.upper()}" for field in Settings.model_fields]
    else:
        typed = key
        choices = list(Settings.model_fields)
    raise UsageError(f"{source} is not a setting", suggest(typed, choices, "hopd serve --help lists them"))


def read_toml(path: Path) -> dict[str, object]:
    try:
        data = path.read_bytes()
        text = decode(data, "strict")
        return tomllib.loads("\n".join(line.strip() for line in text.splitlines()))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}", "check the path") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text", "save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}", 'each line should look like: accel = "auto"') from None
