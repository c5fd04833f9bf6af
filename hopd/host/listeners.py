"""The sockets that the daemon listens on. They stay open through a restart in place, so clients only wait."""

import json
import os
import socket

from hopd.errors import UnavailableError
from hopd.settings import Address

_HANDED_ON = "_HOPD_LISTENERS"


class Listeners:
    def __init__(self) -> None:
        handed_on = json.loads(os.environ.pop(_HANDED_ON, "{}"))
        self._inherited = {key: socket.socket(fileno=number) for key, number in handed_on.items()}
        self._open: dict[str, socket.socket] = {}
        for listener in self._inherited.values():
            listener.set_inheritable(False)

    def listen(self, wanted: dict[str, str]) -> list[socket.socket]:
        """Takes each flag's value. The sockets are the caller's to close."""
        keys = {f"{flag} {text}": flag for flag, text in wanted.items()}
        for key in self._inherited.keys() - keys:
            self._inherited[key].close()
        for key, flag in keys.items():
            self._open[key] = self._inherited.get(key) or _bind(Address.parse(wanted[flag]), flag)
        return [listener.dup() for listener in self._open.values()]

    def hand_on(self) -> None:
        for listener in self._open.values():
            listener.set_inheritable(True)
        os.environ[_HANDED_ON] = json.dumps({key: listener.fileno() for key, listener in self._open.items()})


def _bind(address: Address, flag: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        return socket.create_server(address, family=family, backlog=1024, dualstack_ipv6=address.host == "::")
    except OSError as error:
        raise UnavailableError(
            f"cannot listen on {address.host}:{address.port}: {str(error.strerror).partition(' (while')[0]}",
            f"choose another address with {flag}",
        ) from None
