"""Text that must reach a box exactly as it was typed, but is shown with its secrets masked.

Masking cannot be undone: one mask stands for a secret and for each of its lines. So where masking changes a text, the
original is sealed and stored beside it.
"""

from dataclasses import dataclass
from typing import NamedTuple

from hopd.errors import HopdError
from hopd.fleet.accounts.redaction import MASK_START, mask
from hopd.fleet.accounts.secrets import SecretStore
from hopd.store.records import Box
from hopd.store.sealing import Sealer, text_place


class StoredText(NamedTuple):
    masked: str
    sealed: bytes | None


@dataclass
class TypedText:
    _secrets: SecretStore
    _sealer: Sealer

    def store(self, box: Box, text: str) -> StoredText:
        masked = self._secrets.mask(box.user_id, text)
        # A text that only looks masked is sealed too, or `exact` would take it for an older release's.
        return StoredText(masked, self.seal(box, text) if MASK_START in masked else None)

    def seal(self, box: Box, text: str) -> bytes:
        return self._sealer.seal(text.encode(), text_place(box.user_id, box.id))

    def exact(self, box: Box, masked: str, sealed: bytes | None) -> str:
        if sealed == b"":  # As `hopd rotate-key --lost` leaves it.
            raise HopdError("its text was sealed with a key that has been lost", "send it again")
        if sealed:
            return self._sealer.open(sealed, text_place(box.user_id, box.id)).decode()
        return self._unmask(box, masked) if MASK_START in masked else masked

    def _unmask(self, box: Box, text: str) -> str:
        """For a text that release 270d932 or an earlier one stored, with no original.

        Only one-line values that the box has anyway are put back. A longer one's mask may stand for just one line.
        """
        for name, value in self._secrets.in_box_values(box).items():
            if len(value.strip().splitlines()) == 1:
                text = text.replace(mask(name), value.decode(errors="replace"))
        return text
