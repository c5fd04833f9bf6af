"""The two MCP servers. They know nothing of the transport, which says who is calling."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from itertools import count
from typing import Any

import anyio
import mcp_types as types
from mcp.server import Server, ServerRequestContext
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ResourceUpdated
from mcp.shared.exceptions import MCPError

from hopd.core.concurrency import Background, background, task_group
from hopd.core.errors import HopdError
from hopd.doors.mcp import attached, resources
from hopd.doors.mcp.toolbox import UNTRUSTED, Toolbox
from hopd.doors.mcp.tools import TOOLS
from hopd.doors.operations import Call

Context = ServerRequestContext[Any, Any]
Identify = Callable[[Context], Awaitable[Call]]
"""Says who is calling, or raises HopdError. It is asked at every step, so that a revocation ends a subscription."""

MAX_SUBSCRIPTIONS = 100
HEARTBEAT = 15
_NOTICE_PAUSE = 0.25


def _server(toolbox: Toolbox, identify: Identify, instructions: str, **handlers: Any) -> Server[Any]:
    async def list_tools(*_: object) -> types.ListToolsResult:
        return toolbox.describe()

    async def call_tool(context: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        call = await _or_refuse(identify(context))
        async with task_group() as group:
            group.start_soon(_report_progress, context)
            result = await toolbox.call(call, params.name, params.arguments)
            group.cancel_scope.cancel()
        return result

    return Server(
        "hopd",
        version=version("hopd"),
        instructions=instructions,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        **handlers,
    )


async def _report_progress(context: Context) -> None:
    """Sends a heartbeat, since Claude Code abandons a call that is silent for 300 seconds."""
    with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
        for beat in count(1):
            await anyio.sleep(HEARTBEAT)
            await context.session.report_progress(beat * HEARTBEAT, message="still at work")


async def _or_refuse(work: Awaitable[Any]) -> Any:
    try:
        return await work
    except HopdError as error:
        raise MCPError(types.INVALID_PARAMS, str(error), error.as_json()) from None


def box_server(identify: Identify) -> Server[Any]:
    return _server(attached.TOOLS, identify, "A Debian machine of your own. You are dev, with passwordless sudo.")


def fleet_server(identify: Identify) -> Server[Any]:
    """Returns the server for a whole fleet. Its lifespan holds the subscriptions of clients on the older protocol."""
    subscribed: dict[tuple[object, str], anyio.CancelScope] = {}

    async def list_resources(*_: object) -> types.ListResourcesResult:
        return types.ListResourcesResult(resources=resources.FIXED)

    async def list_templates(*_: object) -> types.ListResourceTemplatesResult:
        return types.ListResourceTemplatesResult(resource_templates=resources.TEMPLATES)

    async def read(context: Context, params: types.ReadResourceRequestParams) -> types.ReadResourceResult:
        call = await _or_refuse(identify(context))
        text = await _or_refuse(resources.read(call, params.uri))
        is_guide = params.uri == resources.GUIDE_URI
        content = types.TextResourceContents(
            uri=params.uri,
            text=text,
            mime_type="text/markdown" if is_guide else "application/json",
            _meta=None if is_guide else {"hopd/untrusted": UNTRUSTED},
        )
        return types.ReadResourceResult(contents=[content])

    async def position(context: Context, uri: str) -> str:
        return await resources.read(await identify(context), uri, only_position=True)

    async def watch(context: Context, uri: str, seen: str, tell: Callable[[], Awaitable[None]]) -> None:
        try:
            call = await identify(context)
            box = await resources.box_of(call, uri)
            async for _ in call.fleet.reports.changes(call.who, box, _NOTICE_PAUSE):
                latest = await position(context, uri)
                if latest != seen:
                    seen = latest
                    await tell()
        except HopdError:  # The resource has gone, which is its last change.
            await tell()

    async def listen(
        context: Context, params: types.SubscriptionsListenRequestParams
    ) -> types.SubscriptionsListenResult:
        uris = set(params.notifications.resource_subscriptions or ())
        bus = InMemorySubscriptionBus()
        if len(uris) > MAX_SUBSCRIPTIONS:
            raise MCPError(types.INVALID_PARAMS, f"at most {MAX_SUBSCRIPTIONS} resources can be watched at once")
        positions = {uri: await _or_refuse(position(context, uri)) for uri in uris}
        async with task_group() as group:
            for uri, seen in positions.items():
                group.start_soon(watch, context, uri, seen, partial(bus.publish, ResourceUpdated(uri=uri)))
            result = await ListenHandler(bus)(context, params)
            group.cancel_scope.cancel()
        return result

    def subscription(context: Context, uri: str) -> tuple[object, str]:
        return context.request and context.request.headers.get("mcp-session-id"), uri

    async def subscribe(context: Context, params: types.SubscribeRequestParams) -> types.EmptyResult:
        key = subscription(context, params.uri)
        seen = await _or_refuse(position(context, params.uri))
        if sum(client == key[0] for client, _ in subscribed) >= MAX_SUBSCRIPTIONS:
            raise MCPError(types.INVALID_PARAMS, f"at most {MAX_SUBSCRIPTIONS} resources can be watched at once")

        async def keep_watching(scope: anyio.CancelScope) -> None:
            try:
                with scope, suppress(anyio.ClosedResourceError, anyio.BrokenResourceError, MCPError):
                    await watch(context, params.uri, seen, partial(context.session.send_resource_updated, params.uri))
            finally:
                if subscribed.get(key) is scope:
                    del subscribed[key]

        if key not in subscribed:
            subscribed[key] = anyio.CancelScope()
            tasks: Background = context.lifespan_context
            tasks.start(partial(keep_watching, subscribed[key]))
        return types.EmptyResult()

    async def unsubscribe(context: Context, params: types.UnsubscribeRequestParams) -> types.EmptyResult:
        if scope := subscribed.pop(subscription(context, params.uri), None):
            scope.cancel()
        return types.EmptyResult()

    return _server(
        TOOLS,
        identify,
        f"Runs tasks and coding agents in Linux boxes. Read {resources.GUIDE_URI} first. {UNTRUSTED}",
        lifespan=lambda _: background(),
        on_list_resources=list_resources,
        on_list_resource_templates=list_templates,
        on_read_resource=read,
        on_subscriptions_listen=listen,
        on_subscribe_resource=subscribe,
        on_unsubscribe_resource=unsubscribe,
    )
