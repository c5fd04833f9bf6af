"""The record of which node has a box's or a saved copy's files. The daemon's host stores nothing else of them."""

import secrets
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from hopd.drivers.protocol import DriverError
from hopd.system.files import write_atomically

_FILE = "whereabouts.json"
JOB_PREFIX = "job-prefix"
"""The name of the file, in the driver's folder and in backups, that holds the prefix of this daemon's job names."""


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
        """The fields that name these files in a request to a task."""
        return {"files": self.name, "driver": self.driver}


class Location(BaseModel):
    """Where a box or a saved copy has its files, and which job runs the box."""

    files: Files | None = None
    """The box's current files. Once this is set, an empty folder is never created for the box again."""
    spare: Files | None = None
    """A copy that is being written, or has been replaced. It is swapped with `files` in one atomic write."""
    memory: bool = False
    """Whether the files include saved memory to restore."""
    job: str = ""
    """The name of the box's job. It is recorded before the job is submitted, so that a crash cannot leak the job."""
    allocation: str = ""
    token: str = ""
    """The task's `TaskHandle.token`. It is recorded before the task is told to run the box."""


def read(folder: Path) -> Location:
    try:
        return Location.model_validate_json((folder / _FILE).read_bytes())
    except FileNotFoundError:
        return Location()
    except ValidationError:
        raise DriverError(f"{folder / _FILE} is damaged", "put it back from a backup") from None


def update(folder: Path, **changes: object) -> None:
    before = read(folder)
    after = before.model_copy(update=changes)
    if after != before:
        write_atomically(folder / _FILE, after.model_dump_json().encode())


def erase(folder: Path) -> None:
    (folder / _FILE).unlink(missing_ok=True)


def copy_for_backup(folder: Path, target: Path) -> bool:
    """Copies the record into a backup, and returns False if it names no files.

    The token is left out: it is a secret, and without it a restored daemon stops the job. The spare is left out too: it
    may have become the box's current files since, and a restored daemon would delete it.
    """
    record = read(folder)
    if record.files is None:
        return False
    target.mkdir(parents=True)
    update(target, files=record.files, job=record.job)
    return True
