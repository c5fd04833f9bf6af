"""The records of users' model servers."""

from hopd.api.endpoints import Api, Auth
from hopd.store.records import EndpointScope, Record


class Endpoint(Record):
    """A model server. Its key, if it has one, is the row of `secrets` that `secret_name` names."""

    table = "endpoints"
    user_id: int
    workspace: str
    """The workspace that the endpoint is for, or empty if it is for the whole account."""
    name: str
    url: str
    api: Api
    auth: Auth
    has_key: bool
    model: str | None
    small_model: str | None
    context: int | None
    is_free: bool
    is_default: bool
    is_shared: bool

    def scope_for(self, user_id: int) -> EndpointScope:
        if self.user_id != user_id:
            return "shared"
        return "workspace" if self.workspace else "account"

    @property
    def secret_name(self) -> str:
        """A secret that is set by name cannot have a colon."""
        return f"endpoint:{self.name}"
