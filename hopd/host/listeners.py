"""The sockets that the daemon listens on. They stay open through a restart in place, so clients only wait."""

import json
import os
import socket
from contextlib import ExitStack

from hopd.core.errors import UnavailableError
from hopd.settings import Address, Settings

_HANDED_ON = "_HOPD_LISTENERS"


class Listeners:
    def __init__(self) -> None:
        handed_on = json.loads(os.environ.pop(_HANDED_ON, "{}"))
        self._inherited = {key: socket.socket(fileno=number) for key, number in handed_on.items()}
        self._open: dict[str, socket.socket] = {}
        for listener in self._inherited.values():
            listener.set_inheritable(False)

    def listen(self, settings: Settings) -> list[socket.socket]:
        """The SSH door's socket and the HTTP door's, which are the caller's to close."""
        names = {f"{_flag(name)} {getattr(settings, name)}": name for name in ("ssh_listen", "http_listen")}
        for key in self._inherited.keys() - names:
            self._inherited[key].close()
        for key, name in names.items():
            with settings.blaming(name):
                self._open[key] = self._inherited.get(key) or _bind(Address.parse(getattr(settings, name)), _flag(name))
        return [listener.dup() for listener in self._open.values()]

    def hand_on(self) -> None:
        for listener in self._open.values():
            listener.set_inheritable(True)
        os.environ[_HANDED_ON] = json.dumps({key: listener.fileno() for key, listener in self._open.items()})


def check_addresses_are_free(settings: Settings) -> None:
    if _HANDED_ON not in os.environ:
        with ExitStack() as stack:
            for name in ("ssh_listen", "http_listen"):
                with settings.blaming(name):
                    stack.enter_context(_bind(Address.parse(getattr(settings, name)), _flag(name)))


def _flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def _bind(address: Address, flag: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        return socket.create_server(address, family=family, backlog=1024, dualstack_ipv6=address.host == "::")
    except OSError as error:
        raise UnavailableError(
            f"cannot listen on {address.host}:{address.port}: {str(error.strerror).partition(' (while')[0]}",
            f"choose another address with {flag}",
        ) from None
