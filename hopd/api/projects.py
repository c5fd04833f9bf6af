"""Projects: the options that a repository's tasks share, and the machine that is prepared for them."""

from typing import Annotated, Any

from pydantic import Field

from hopd.api.fields import MIB, Argument, Content, FromStdin, Reply, Request, Workspace
from hopd.api.tasks import BatchOptions, TaskOptions
from hopd.api.vocabulary import Moment

MAX_PROJECT_FILE = MIB

ProjectName = Annotated[str, Argument(), Field(description="The project's name.")]


class ProjectOptions(BatchOptions, TaskOptions):
    """The keys of a project's file."""

    devcontainer: bool = False
    """Build the image from the repository's devcontainer.json, and again when that changes."""
    issue_label: Annotated[str, Field(min_length=1, max_length=100, pattern=r"^[^,\x00-\x1f]+$")] | None = None
    """Make a task, with a pull request, of each issue that someone who can write to the repository gives this label."""


class SetProject(Request):
    """Store the options that a project's tasks share"""

    name: ProjectName
    file: Annotated[Content, FromStdin("the project's file", MAX_PROJECT_FILE)]
    """TOML, with any key of a task file's [defaults], `devcontainer` and `issue_label`."""
    workspace: Workspace = None
    """The workspace that the project belongs to."""


class ListProjects(Request):
    """List your projects"""


class ShowProject(Request):
    """Show a project's file, and its prepared machine"""

    name: ProjectName


class RefreshProject(Request):
    """Prepare a project's machine again, now"""

    name: ProjectName


class RemoveProject(Request):
    """Remove a project. Its tasks go on"""

    name: ProjectName


class PreparedMachineView(Reply):
    commit: str | None
    set_up_at: Moment
    """When the set-up ran. Commits that changed only source may have been fetched since."""
    fetched_at: Moment


class ProjectView(Reply):
    name: str
    workspace: str
    options: dict[str, Any]
    """The keys of the project's file, with secrets masked."""
    updated_at: Moment
    prepared: PreparedMachineView | None
    notice: str
    """Why the machine could not be prepared the last time, or why each task has to run the set-up itself."""


class ProjectDetail(ProjectView):
    file: str
    """The options as TOML that `project set` accepts."""
    bytes: int
    """The disk space of the project's prepared machines."""
    issue_notices: list[str]
    """Why labelled issues have not become tasks."""
