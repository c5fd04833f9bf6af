"""Keeps a token that has a spending cap from getting a credential that has none."""

from hopd.core.errors import NotPermittedError
from hopd.fleet.accounts.principal import Principal
from hopd.store.queries import Store


async def check_not_capped(store: Store, who: Principal, deed: str) -> None:
    """Refuses the caller if it is a token with a cap, or was made by one.

    A key or a login acts as the user, and so could spend past the token's cap, or remove it.
    """
    if who.tokens and await store.caps.any_on_tokens(who.user_id, who.tokens):
        raise NotPermittedError(f"a token with a spending cap may not {deed}", "use your SSH key")
