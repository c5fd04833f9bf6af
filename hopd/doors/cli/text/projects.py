"""The text of the commands for projects."""

from box_guest.protocol.text import block, line
from hopd.api import projects
from hopd.api.projects import ProjectDetail, ProjectView
from hopd.core.sizes import format_size
from hopd.doors import rendering
from hopd.doors.cli.text.screen import Screen, presenter


@presenter
def set_project(screen: Screen, request: projects.SetProject, project: ProjectDetail) -> str:
    return f"stored the project {project.name}; use it with: delegate --project {project.name} TASK\n"


@presenter
def list_projects(screen: Screen, request: projects.ListProjects, views: list[ProjectView]) -> str:
    rows = []
    for project in views:
        age = f"{rendering.age(project.prepared.set_up_at)} ago" if project.prepared else "no"
        rows.append((project.name, project.workspace, age, project.notice or project.options.get("repo", "")))
    return rendering.table(("NAME", "WORKSPACE", "PREPARED", "REPOSITORY OR NOTICE"), rows, screen.width, wrap=True)


@presenter
def show_project(screen: Screen, request: projects.ShowProject, project: ProjectDetail) -> str:
    """The machine's state is in comments, so that all of the output can go back into `project set`."""
    return "".join(f"# {sentence}\n" for sentence in _state_of(project)) + block(project.file)


@presenter
def refresh_project(screen: Screen, request: projects.RefreshProject, project: ProjectDetail) -> str:
    return "".join(f"{sentence}\n" for sentence in _state_of(project))


def _state_of(project: ProjectDetail) -> list[str]:
    prepared = project.prepared
    if prepared is None:
        sentences = [f"The project {project.name} has no prepared machine."]
    else:
        age = rendering.age(prepared.set_up_at)
        sentences = [f"The machine of {project.name} was prepared {age} ago, and takes {format_size(project.bytes)}."]
        if prepared.commit:
            sentences.append(f"It is at {prepared.commit[:12]}, fetched {rendering.age(prepared.fetched_at)} ago.")
    if project.notice:
        sentences.append(f"Notice: {line(project.notice)}")
    return sentences + [f"Notice: {line(notice)}" for notice in project.issue_notices]
