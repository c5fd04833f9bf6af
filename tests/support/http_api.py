"""Calls the HTTP API of a real daemon, as a program would."""

import json
from contextlib import contextmanager
from urllib.parse import quote

import httpx2

from hopd.api.fields import Door
from hopd.api.parameters import parameters_of
from hopd.doors.cli import dispatch
from hopd.doors.http_api.routes import PREFIX, ROUTES
from hopd.doors.operations import read_request
from tests.support.waiting import PATIENCE


def client_for(daemon, token):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    url = f"http://127.0.0.1:{daemon.http_port}{PREFIX}"
    return httpx2.Client(base_url=url, headers=headers, trust_env=False, timeout=PATIENCE)


@contextmanager
def events_of(client, path, **options):
    """Gives an iterator of each event's name, id and data."""
    with client.stream("GET", path, **options) as reply:
        assert (reply.status_code, reply.headers["content-type"]) == (200, "text/event-stream"), reply.read()
        yield _events(reply.iter_lines())


def _events(lines):
    fields = {}
    for line in lines:
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        elif "data" in fields:
            yield fields.get("event", "message"), fields.get("id"), json.loads(fields["data"])
            fields = {}


def as_http(command, stdin=b""):
    """Returns the arguments for `Client.request` that do what the control command does."""
    operation, command_line = dispatch.parse(command)
    parameters = parameters_of(operation.request, Door.HTTP)
    values = command_line.values | {field.key: stdin for field in parameters if field.is_always_on_stdin}
    request = read_request(operation.request, values, Door.CLI)
    fields = {field.key: getattr(request, field.field_name) for field in parameters if values.get(field.key)}
    fields = {key: value.decode() if isinstance(value, bytes) else value for key, value in fields.items()}
    routes = [route for route in ROUTES if route.operation is operation]
    route = next(route for route in routes if all(key in fields for key in route.in_path))
    in_path = {key: fields.pop(key) for key in route.in_path}
    texts = {key: value[0] if isinstance(value, list) else str(value) for key, value in in_path.items()}
    path = route.path.format(**{key: quote(text, safe="") for key, text in texts.items()})
    if route.takes_json:
        return {"method": route.method, "url": path, "json": fields}
    return {"method": route.method, "url": path, "params": fields, "content": stdin if operation.takes_a_tar else None}
