"""Handles the operations on projects."""

from hopd.api import projects
from hopd.api.fields import Removed
from hopd.doors.operations.call import Call, handler


@handler
async def set_project(call: Call, request: projects.SetProject) -> projects.ProjectDetail:
    return await call.fleet.projects.set(call.who, request.name, request.workspace, request.file)


@handler
async def list_projects(call: Call, request: projects.ListProjects) -> list[projects.ProjectView]:
    return await call.fleet.projects.all(call.who)


@handler
async def show_project(call: Call, request: projects.ShowProject) -> projects.ProjectDetail:
    return await call.fleet.projects.show(call.who, request.name)


@handler
async def refresh_project(call: Call, request: projects.RefreshProject) -> projects.ProjectDetail:
    return await call.fleet.projects.refresh(call.who, request.name, call.tell)


@handler
async def remove_project(call: Call, request: projects.RemoveProject) -> Removed:
    await call.fleet.projects.remove(call.who, request.name)
    return Removed(removed=[request.name.lower()])
