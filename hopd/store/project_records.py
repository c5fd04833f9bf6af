"""The rows that hold projects and their prepared machines."""

from typing import Annotated

from hopd.store.records import FROM_JSON, Record


class Project(Record):
    table = "projects"
    user_id: int
    name: str
    workspace: str
    sealed: bytes
    """The keys of the project's file, as JSON."""
    updated_at: float
    notice: str = ""
    """Why the machine could not be prepared the last time, or why it cannot be shared. It is empty if all is well."""
    image_inputs: str | None = None
    """For a dev container: a hash of the files that its image was built from.

    It is None if the image has to be built, and empty from the build until a task has read those files.
    """
    issue_label: str | None = None
    tokens: Annotated[list[str], FROM_JSON] = []
    """The names of the tokens whose caps cover the tasks that issues become."""


class PreparedMachine(Record):
    table = "prepared_machines"
    user_id: int
    project: str
    recipe: str
    ref: str
    """The ref that a task chose for itself, or "" for the project's own."""
    snapshot_id: str
    head_commit: str | None
    set_up_at: float
    fetched_at: float
    updates: int = 0
    """How many times newer commits have been put into it since its set-up ran."""
