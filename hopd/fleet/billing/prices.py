"""What a request costs: by the operator's prices, else by our own table, else by the genai-prices package."""

import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from hopd.core.errors import UsageError
from hopd.egress.providers.provider import Charge, Provider, Tokens
from hopd.settings import read_toml

Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_US_ONLY_FACTOR = 1.1
"""Anthropic's surcharge on the tokens of a request that must be served in the United States."""


class _Price(BaseModel):
    model_config = ConfigDict(extra="forbid")
    input: Amount
    output: Amount
    cache_read: Amount | None = None
    cache_write: Amount | None = None
    cache_write_1h: Amount | None = None
    web_search: Amount = 0.01
    fast_factor: Amount = 1
    long_prompt_over: Amount = 0
    long_prompt_factor: Amount = 1

    def cost(self, charge: Charge) -> float:
        tokens, for_an_hour = charge.tokens, charge.hour_cache_write
        dollars = (
            tokens.input * self.input
            + tokens.output * self.output
            + tokens.cache_read * _or(self.cache_read, self.input)
            + (tokens.cache_write - for_an_hour) * _or(self.cache_write, self.input)
            + for_an_hour * _or(self.cache_write_1h, 2 * self.input)
        ) / 1e6
        dollars *= self.long_prompt_factor if _prompt_size(tokens) > self.long_prompt_over else 1
        dollars *= self.fast_factor if charge.terms.get("speed") == "fast" else 1
        dollars *= _US_ONLY_FACTOR if charge.terms.get("inference_geo") == "us" else 1
        return dollars + charge.web_searches * self.web_search


def _or(rate: float | None, otherwise: float) -> float:
    return otherwise if rate is None else rate


def _prompt_size(tokens: Tokens) -> int:
    return tokens.input + tokens.cache_read + tokens.cache_write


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

    def cost(self, provider: Provider, model: str, charge: Charge) -> float | None:
        """None if the model's price is not known."""
        price = self._table.get(model) or self._table.get(re.sub(r"-\d{4}-?\d\d-?\d\d$", "", model))
        return price.cost(charge) if price else _packaged_cost(provider, model, charge)


def _packaged_cost(provider: Provider, model: str, charge: Charge) -> float | None:
    """From the data that is installed with the package: nothing is fetched."""
    # Imported here, since it takes 10 MB that a daemon whose boxes use only our own table's models can do without.
    from genai_prices import Usage
    from genai_prices.data import providers

    vendor = next(it for it in providers if it.id == provider.name)
    if (found := vendor.find_model(model.lower())) is None:
        return None

    def price(**counts: int) -> float:
        usage, now = Usage(**counts), datetime.now(UTC)
        return float(
            found.calc_price(usage, vendor, genai_request_timestamp=now, price_context=charge.terms).total_price
        )

    if not price(input_tokens=1, output_tokens=1):
        return None  # It is listed, but is not priced by the token.
    tokens = charge.tokens
    return price(
        input_tokens=_prompt_size(tokens),
        output_tokens=tokens.output,
        cache_read_tokens=tokens.cache_read,
        cache_write_tokens=tokens.cache_write,
        cache_write_1h_tokens=charge.hour_cache_write,
        web_searches=charge.web_searches,
    )
