"""All that the daemon's host holds of a box or a saved copy: a record of where its files are."""

import secrets
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from hopd.drivers.protocol import DriverError
from hopd.files import write_atomically

_FILE = "whereabouts.json"
JOB_PREFIX = "job-prefix"
"""A file in the driver's folder, and in a backup, that says how the names of this daemon's jobs begin."""


class Files(BaseModel):
    """One folder on one node. A name is never used twice, so a late removal cannot hit a newer copy."""

    model_config = ConfigDict(frozen=True)
    node: str
    name: str
    driver: str

    @classmethod
    def new(cls, node: str, driver: str) -> "Files":
        return cls(node=node, name=secrets.token_hex(10), driver=driver)

    @property
    def request(self) -> dict[str, str]:
        return {"files": self.name, "driver": self.driver}


class Whereabouts(BaseModel):
    files: Files | None = None
    """Once it is set, the box is never made afresh."""
    spare: Files | None = None
    """A copy that is being written, or has been replaced. One write makes the two change places."""
    memory: bool = False
    job: str = ""
    """Set before Nomad hears of it."""
    allocation: str = ""
    token: str = ""
    """Set before the task is told to run the box."""


def read(folder: Path) -> Whereabouts:
    try:
        return Whereabouts.model_validate_json((folder / _FILE).read_bytes())
    except FileNotFoundError:
        return Whereabouts()
    except ValidationError:
        raise DriverError(f"{folder / _FILE} is damaged", "put it back from a backup") from None


def note(folder: Path, **changes: object) -> None:
    before = read(folder)
    if (after := before.model_copy(update=changes)) != before:
        write_atomically(folder / _FILE, after.model_dump_json().encode())


def erase(folder: Path) -> None:
    (folder / _FILE).unlink(missing_ok=True)


def copy_for_backup(folder: Path, target: Path) -> bool:
    """Returns whether there are any files to speak of.

    The task's token is a secret, and without it a restored daemon ends the job. A spare may since have become the
    files themselves, and must not then be cleared away.
    """
    if (record := read(folder)).files:
        target.mkdir(parents=True)
        note(target, files=record.files, job=record.job)
    return record.files is not None
