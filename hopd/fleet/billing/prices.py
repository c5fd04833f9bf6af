"""What tokens cost."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from hopd.egress.meter import Tokens
from hopd.errors import UsageError
from hopd.settings import read_toml

Dollars = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Price(BaseModel):
    model_config = ConfigDict(extra="forbid")
    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None


class Prices:
    def __init__(self, overrides: Path | None) -> None:
        self._table: dict[str, _Price] = {}
        for path in filter(None, (Path(__file__).with_suffix(".toml"), overrides)):
            try:
                self._table |= TypeAdapter(dict[str, _Price]).validate_python(read_toml(path))
            except ValidationError as failure:
                error = failure.errors()[0]
                raise UsageError(
                    f"{'.'.join(map(str, error['loc']))} in {path}: {error['msg'].lower()}",
                    'write each model, in quotes, as: "name" = { input = 1.5, output = 6 }',
                ) from None

    def cost(self, model: str, tokens: Tokens) -> float | None:
        """None if the model's price is not known."""
        price = self._table.get(model) or self._table.get(re.sub(r"-\d{4}-?\d\d-?\d\d$", "", model))
        if price is None:
            return None
        cached = (price.input if rate is None else rate for rate in (price.cache_read, price.cache_write))
        return sum(count * rate for count, rate in zip(tokens, (price.input, price.output, *cached), strict=True)) / 1e6
