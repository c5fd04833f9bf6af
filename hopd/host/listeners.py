"""The sockets that the daemon listens on. They stay open through a restart in place, so clients only wait."""

import json
import os
import socket
from contextlib import ExitStack

from hopd.core.errors import UnavailableError
from hopd.settings import Address, Settings

_HANDED_ON = "_HOPD_LISTENERS"
"""The environment variable in which a restarting daemon passes its sockets' file descriptors to its successor."""
_LISTEN_SETTINGS = ("ssh_listen", "http_listen")


class Listeners:
    def __init__(self) -> None:
        handed_on = json.loads(os.environ.pop(_HANDED_ON, "{}"))
        self._inherited = {key: socket.socket(fileno=number) for key, number in handed_on.items()}
        self._open: dict[str, socket.socket] = {}
        for listener in self._inherited.values():
            listener.set_inheritable(False)

    def listen(self, settings: Settings) -> list[socket.socket]:
        """Returns the SSH door's socket and the HTTP door's, which the caller must close.

        An inherited socket is used again if its setting has not changed, and is closed otherwise.
        """
        setting_by_key = {f"{_flag(name)} {getattr(settings, name)}": name for name in _LISTEN_SETTINGS}
        for key in self._inherited.keys() - setting_by_key:
            self._inherited[key].close()
        for key, name in setting_by_key.items():
            with settings.blaming(name):
                self._open[key] = self._inherited.get(key) or _bind(settings, name)
        return [listener.dup() for listener in self._open.values()]

    def hand_on(self) -> None:
        """Lets the sockets survive the coming exec, and tells the new program where to find them."""
        for listener in self._open.values():
            listener.set_inheritable(True)
        os.environ[_HANDED_ON] = json.dumps({key: listener.fileno() for key, listener in self._open.items()})


def check_addresses_are_free(settings: Settings) -> None:
    if _HANDED_ON in os.environ:  # After a restart in place, this process holds the addresses itself.
        return
    with ExitStack() as stack:
        for name in _LISTEN_SETTINGS:
            with settings.blaming(name):
                stack.enter_context(_bind(settings, name))


def _flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def _bind(settings: Settings, name: str) -> socket.socket:
    """Returns a socket that listens on the address in the named setting."""
    address = Address.parse(getattr(settings, name))
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        return socket.create_server(address, family=family, backlog=1024, dualstack_ipv6=address.host == "::")
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]  # Python appends the address, which the message has.
        raise UnavailableError(
            f"cannot listen on {address.host}:{address.port}: {reason}", f"choose another address with {_flag(name)}"
        ) from None
