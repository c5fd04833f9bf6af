"""Names, ids, sizes and the login grammar."""

import re
import secrets
from dataclasses import dataclass

from hopd.core.errors import UsageError, suggest

CONTROL_LOGIN = "cli"
DEFAULT_WORKSPACE = "default"
DEFAULT_IMAGE = "base"
DEFAULT_SIZE = "medium"

_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}", re.ASCII | re.IGNORECASE)
SANDBOX_NAME = re.compile(r"e2b[0-9a-f]{18}")
_BOX_ID = re.compile(r"_[0-9a-f]{12}")


@dataclass(frozen=True)
class Size:
    cpus: int
    memory_mb: int


SIZES = {"small": Size(1, 1024), "medium": Size(2, 2048), "large": Size(4, 8192)}


@dataclass(frozen=True)
class Login:
    """The parts of an SSH user name of the form NAME[.WORKSPACE][:IMAGE[:SIZE]]. A part that was left out is None."""

    name: str
    workspace: str | None = None
    image: str | None = None
    size: str | None = None


def new_box_id() -> str:
    """Returns a random id. It starts with an underscore, which no name does, so the two cannot be confused."""
    return f"_{secrets.token_hex(6)}"


def is_box_id(text: str) -> bool:
    return bool(_BOX_ID.fullmatch(text))


def check_name(text: str, what: str) -> str:
    """Returns the name in lower case, or raises an error if it is not valid. `what` is the kind of thing named."""
    if not _NAME.fullmatch(text):
        raise UsageError(
            f"{text[:60]!r} is not a valid {what} name",
            "use 1 to 40 of a-z, 0-9, _ and -, starting with a letter or digit",
            field="workspace" if what == "workspace" else "name",
        )
    return text.lower()


def check_box_name(text: str) -> str:
    name = check_name(text, "box")
    if name == CONTROL_LOGIN:
        raise UsageError("a box cannot be called cli", "choose another name, or log in as plain cli@HOST for commands")
    return name


def check_size(text: str) -> str:
    if text.lower() not in SIZES:
        hint = suggest(text, SIZES, f"the sizes are {', '.join(SIZES)}")
        raise UsageError(f"there is no size {text[:60]!r}", hint, field="size")
    return text.lower()


def spell_login(name: str, workspace: str | None, image: str | None, size: str | None) -> Login:
    """Checks the parts of a login that were given as separate options, and returns them as a Login."""
    checked_workspace = None if workspace is None else check_name(workspace, "workspace")
    return Login(
        name=check_box_name(name),
        workspace=checked_workspace,
        image=None if image is None else image.lower(),
        size=None if size is None else check_size(size),
    )


def parse_login(text: str) -> Login:
    name_and_workspace, *rest = re.split("[:+]", text)
    if len(rest) > 2:
        raise UsageError(f"the login {text[:100]!r} has too many parts", "write NAME[.WORKSPACE][:IMAGE[:SIZE]]")
    name, dot, workspace = name_and_workspace.partition(".")
    image = rest[0] if rest else ""
    size = rest[1] if len(rest) == 2 else ""
    return Login(
        name=name if is_box_id(name) else check_box_name(name),
        workspace=check_name(workspace, "workspace") if dot else None,
        image=image.lower() or None,
        size=check_size(size) if size else None,
    )
