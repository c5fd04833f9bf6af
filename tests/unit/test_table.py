"""The table of operations is whole, and agrees with what is made from it."""

import dataclasses
from pathlib import Path
from typing import get_type_hints

import pytest

import hopd
from hopd import client
from hopd.api import account, batches, boxes, caps, copies, forges, receipts, runs
from hopd.api.fields import Door, Removed
from hopd.api.parameters import parameters_of
from hopd.api.schemas import schema_of
from hopd.api.table import OPERATIONS
from hopd.doors.cli.help import COMMANDS
from hopd.doors.cli.text.screen import NARRATORS, PRESENTERS
from hopd.doors.http_api.routes import ROUTES
from hopd.doors.mcp.tools import TOOLS
from hopd.doors.operations.call import HANDLERS
from hopd.store.records import Options
from hopd.store.task_records import Plan

SERVED = {name: operation for name, operation in OPERATIONS.items() if name not in ("mcp", "top")}


@pytest.mark.parametrize("operation", SERVED.values(), ids=SERVED)
def test_each_operation_has_a_route_a_handler_and_its_text(operation):
    assert operation.route and operation.help
    assert get_type_hints(HANDLERS[operation.request])["return"] in (operation.reply, type(None))
    if operation.name in COMMANDS:
        assert operation.request in PRESENTERS | NARRATORS or operation.reply is Removed
    for door in Door:
        assert all(parameter.help for parameter in parameters_of(operation.request, door))


def test_no_two_routes_are_the_same():
    assert len({(route.method, route.path) for route in ROUTES}) == len(ROUTES)


def test_every_list_in_a_request_has_a_limit():
    for operation in OPERATIONS.values():
        for name, field in schema_of(operation.request, Door.HTTP, "serialization")["properties"].items():
            assert field.get("type") != "array" or field["maxItems"] <= 2500, (operation.name, name)


def test_mcp_cannot_purge_override_or_share():
    offered = {name for tool in TOOLS.describe().tools for name in tool.input_schema["properties"]}
    assert "labels" in offered and offered.isdisjoint({"purge", "no_verify", "shared"})


@pytest.mark.parametrize("stored", [Plan, Options])
def test_what_is_stored_has_none_of_a_requests_limits(stored):
    assert [name for name, field in stored.model_fields.items() if field.metadata] == []
    long_values = {name: "x" * 2**21 for name, field in stored.model_fields.items() if "str" in str(field.annotation)}
    for list_field in ("tools", "from_project", "own_variables", "pr_reviewer"):
        long_values.pop(list_field, None)
    assert dict(stored.model_validate(long_values | {"dropped since": 1})).items() >= long_values.items()


@pytest.mark.parametrize(
    ("record", "reply"),
    [
        (client.BoxInfo, boxes.BoxView),
        (client.BoxDetail, receipts.BoxDetail),
        (client.Applied, batches.AppliedView),
        (client.TrashedBox, boxes.TrashedBox),
        (client.ImageInfo, copies.OwnImage),
        (client.ScheduleInfo, batches.ScheduleView),
        (client.CapInfo, caps.CapView),
        (client.SnapshotInfo, copies.SnapshotView),
        (client.SecretInfo, account.SecretView),
        (client.ForgeInfo, forges.ForgeView),
        (client.HomeInfo, account.HomeView),
        (client.SessionInfo, runs.SessionView),
        (client.Ask, runs.AskView),
        (client.Event, runs.Event),
    ],
)
def test_the_records_of_the_sdk_have_only_fields_that_the_daemon_sends(record, reply):
    assert {field.name for field in dataclasses.fields(record)} <= set(reply.model_fields)


def test_no_package_has_become_a_drawer():
    def modules_in(folder):
        return [path for path in folder.glob("*.py") if not path.name.startswith("__")]

    top = Path(hopd.__file__).parent
    assert len(modules_in(top)) <= 5
    assert [folder.name for folder in top.glob("fleet/*/") if len(modules_in(folder)) > 20] == []
