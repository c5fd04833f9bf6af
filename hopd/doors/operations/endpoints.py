"""Handles the operations on endpoints. No reply ever holds a key."""

from hopd.api import endpoints
from hopd.api.fields import Removed
from hopd.doors.operations.call import Call, handler
from hopd.store.endpoint_records import Endpoint


def _view(endpoint: Endpoint) -> endpoints.EndpointView:
    return endpoints.EndpointView(
        **endpoint.model_dump(include={"name", "url", "api", "auth", "has_key", "model", "small_model", "context"}),
        free=endpoint.is_free,
        default=endpoint.is_default,
        shared=endpoint.is_shared,
        workspace=endpoint.workspace or None,
    )


@handler
async def set_endpoint(call: Call, request: endpoints.SetEndpoint) -> endpoints.EndpointView:
    endpoint = await call.fleet.endpoints.set(call.who, request)
    call.subject.append(endpoint.name)
    return _view(endpoint)


@handler
async def list_endpoints(call: Call, request: endpoints.ListEndpoints) -> list[endpoints.EndpointView]:
    return [_view(endpoint) for endpoint in call.fleet.endpoints.all(call.who)]


@handler
async def remove_endpoint(call: Call, request: endpoints.RemoveEndpoint) -> Removed:
    endpoint = await call.fleet.endpoints.remove(call.who, request.name, request.workspace)
    call.subject.append(endpoint.name)
    return Removed(removed=[endpoint.name])


@handler
async def try_endpoint(call: Call, request: endpoints.TryEndpoint) -> endpoints.EndpointTrial:
    trial = await call.fleet.endpoints.try_out(call.who, request)
    call.subject.append(request.name)
    return trial
