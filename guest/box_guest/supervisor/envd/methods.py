"""Hands each call to its method. A method returns its one reply, or None if it sends any replies itself."""

from collections.abc import Awaitable, Callable

from box_guest.protocol.requests import CallEnvd
from box_guest.protocol.streams import Message, ProtocolError, Stream
from box_guest.supervisor.envd import files, sandbox
from box_guest.supervisor.envd.calls import Call, CallError
from box_guest.supervisor.envd.metrics import Metrics
from box_guest.supervisor.envd.processes import Processes
from box_guest.supervisor.envd.watches import Watchers


class Envd:
    def __init__(self) -> None:
        processes = Processes()
        watchers = Watchers()
        self._metrics = Metrics()
        self._methods: dict[str, Callable[[Call], Awaitable[Message | None]]] = {
            "set up": self._set_up,
            "metrics": self._metrics.read,
            "download": files.download,
            "upload": files.upload,
            "Start": processes.start,
            "Connect": processes.connect,
            "List": processes.list,
            "Update": processes.update,
            "SendSignal": processes.send_signal,
            "SendInput": processes.send_input,
            "StreamInput": processes.stream_input,
            "CloseStdin": processes.close_stdin,
            "Stat": files.get_info,
            "MakeDir": files.make_dir,
            "Move": files.move,
            "ListDir": files.list_dir,
            "Remove": files.remove,
            "WatchDir": watchers.follow,
            "CreateWatcher": watchers.create,
            "GetWatcherEvents": watchers.new_events,
            "RemoveWatcher": watchers.remove,
        }

    async def _set_up(self, call: Call) -> None:
        sandbox.set_up(call.env)
        self._metrics.start()

    async def serve(self, stream: Stream, request: CallEnvd) -> Message:
        call = Call(stream, request.get("user", ""), request.get("env", {}), request.get("timeout"))
        try:
            method = self._methods[request["method"]]
            reply = await method(call)
            if reply is not None:
                await stream.send(reply)
            return {}
        except CallError as error:
            failure = error
        except OSError as error:
            failure = CallError.of(error)
        except (ProtocolError, KeyError, TypeError, ValueError, AttributeError) as error:
            failure = CallError("invalid_argument", f"the request is not valid: {error!r}")
        return {"error": {"code": failure.code, "message": str(failure)[:2000]}}
