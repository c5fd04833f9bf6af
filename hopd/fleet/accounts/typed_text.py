"""Text that must reach a box exactly as it was typed, but is shown with its secrets masked.

Masking cannot be undone: one mask stands for a secret and for each of its lines. So where masking changes a text, the
original is sealed and stored beside it.
"""

from dataclasses import dataclass
from typing import NamedTuple

from hopd.core.errors import HopdError
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.repo_urls import without_login
from hopd.store.records import Box
from hopd.store.sealing import Sealer, text_place
from hopd.store.task_records import Plan, Task


class StoredText(NamedTuple):
    masked: str
    sealed: bytes | None
    """The original text, sealed, or None if masking did not change it."""


@dataclass
class TypedText:
    _secrets: SecretStore
    _sealer: Sealer

    def store(self, box: Box, text: str) -> StoredText:
        """Returns the text in the forms that the caller should store. This writes nothing itself."""
        masked = self._secrets.mask(box.user_id, text)
        return StoredText(masked, None if masked == text else self.seal(box, text))

    def seal(self, box: Box, text: str) -> bytes:
        return self._sealer.seal(text.encode(), text_place(box.user_id, box.id))

    def exact(self, box: Box, masked: str, sealed: bytes | None) -> str:
        """Returns the text as it was typed, given the forms in which it was stored."""
        if sealed == b"":  # `hopd rotate-key --lost` empties each sealed text that it cannot open.
            raise HopdError("the stored text was sealed with a key that has been lost", "send it again")
        if sealed:
            return self._sealer.open(sealed, text_place(box.user_id, box.id)).decode()
        return masked

    def store_plan(self, box: Box, plan: Plan) -> tuple[Plan, bytes | None]:
        """Returns the plan as it is shown, with no secret and no login in its URL, and its sealed original if any."""
        texts = {"repo": plan.repo and without_login(plan.repo), "setup": plan.setup, "then": plan.then}
        masked_texts = {name: text and self._secrets.mask(box.user_id, text) for name, text in texts.items()}
        masked = plan.model_copy(update=masked_texts)
        return masked, None if masked == plan else self.seal(box, plan.model_dump_json())

    def exact_plan(self, box: Box, task: Task) -> Plan:
        sealed = task.sealed_plan
        if sealed is None:
            return task.plan
        original = Plan.model_validate_json(self.exact(box, "", sealed))
        return task.plan.model_copy(update=original.model_dump(include={"repo", "setup", "then"}))
