"""Where each field of a request stands in an HTTP request: in its path, its query or its body."""

import re
from dataclasses import dataclass
from functools import cached_property

from hopd.api.fields import Door
from hopd.api.operation import Operation
from hopd.api.parameters import Parameter, parameters_of
from hopd.api.table import OPERATIONS
from hopd.api.tasks import Delegate

PREFIX = "/api/v1"
DESCRIPTION_PATH = f"{PREFIX}/openapi.json"
IDEMPOTENCY_HEADER = "Idempotency-Key"
LONGEST_IDEMPOTENCY_KEY = 200
NOTICE_HEADER = "Hopd-Notice"


@dataclass(frozen=True)
class Route:
    operation: Operation
    method: str
    path: str
    """The path below `PREFIX`."""
    is_for_many: bool

    @cached_property
    def in_path(self) -> list[str]:
        return re.findall(r"\{(\w+)\}", self.path)

    @cached_property
    def parameters(self) -> list[Parameter]:
        """The fields that the path does not hold."""
        return [field for field in parameters_of(self.operation.request, Door.HTTP) if field.key not in self.in_path]

    @property
    def takes_json(self) -> bool:
        """Whether those fields are a JSON body. Otherwise they are the query."""
        return self.method in ("POST", "PUT") and not self.operation.takes_a_tar

    @property
    def takes_an_idempotency_key(self) -> bool:
        return self.operation.request is Delegate

    @property
    def can_follow(self) -> bool:
        return any(field.key == "follow" for field in self.parameters)


def _routes_of(operation: Operation) -> list[Route]:
    routes = []
    for text, is_for_many in ((operation.route, False), (operation.route_for_many, True)):
        if text:
            method, path = text.split()
            routes.append(Route(operation, method, path, is_for_many))
    return routes


ROUTES = [route for operation in OPERATIONS.values() for route in _routes_of(operation)]
