"""Works out what a request costs, from the operator's prices, or else our own table, or else genai-prices."""

import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from hopd.core.errors import UsageError
from hopd.egress.dialects.dialect import Charge, Tokens
from hopd.settings import read_toml

Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_MAKERS = ("anthropic", "openai")
_DATE_SUFFIX = re.compile(r"-\d{4}-?\d\d-?\d\d$")
_US_ONLY_FACTOR = 1.1
"""Anthropic's surcharge on the tokens of a request that must be served in the United States."""


class _Price(BaseModel):
    """One model's entry in a table of prices. Rates are in US dollars for a million tokens, or for one web search."""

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
        tokens = charge.tokens
        dollars = (
            tokens.input * self.input
            + tokens.output * self.output
            + tokens.cache_read * _rate_or(self.cache_read, self.input)
            + (tokens.cache_write - charge.hour_cache_write) * _rate_or(self.cache_write, self.input)
            + charge.hour_cache_write * _rate_or(self.cache_write_1h, 2 * self.input)
        ) / 1e6
        if _prompt_size(tokens) > self.long_prompt_over:
            dollars *= self.long_prompt_factor
        if charge.terms.get("speed") == "fast":
            dollars *= self.fast_factor
        if charge.terms.get("inference_geo") == "us":
            dollars *= _US_ONLY_FACTOR
        return dollars + charge.web_searches * self.web_search


def _rate_or(rate: float | None, otherwise: float) -> float:
    return otherwise if rate is None else rate


def _prompt_size(tokens: Tokens) -> int:
    return tokens.input + tokens.cache_read + tokens.cache_write


class Prices:
    def __init__(self, overrides: Path | None) -> None:
        self._table: dict[str, _Price] = {}
        paths = [Path(__file__).with_suffix(".toml")]
        if overrides:
            paths.append(overrides)
        for path in paths:
            try:
                self._table |= TypeAdapter(dict[str, _Price]).validate_python(read_toml(path))
            except ValidationError as failure:
                error = failure.errors()[0]
                location = ".".join(map(str, error["loc"]))
                raise UsageError(
                    f"{location} in {path}: {error['msg'].lower()}",
                    'write each model, in quotes, as: "name" = { input = 1.5, output = 6 }',
                ) from None

    def cost(self, maker: str, model: str, charge: Charge, *, is_on_openrouter: bool = False) -> float | None:
        """Returns the cost of the charge in US dollars, or None if the model's price is not known.

        `maker` is whose API the request was in. A name may say otherwise, as in anthropic/claude-sonnet-5.6.
        """
        prefix, _, own_name = model.partition("/")
        if own_name and prefix in _MAKERS:
            maker = prefix
        else:
            own_name = model
        if own_name.startswith("claude"):
            maker, own_name = "anthropic", own_name.replace(".", "-")
        for name in (model, own_name, _DATE_SUFFIX.sub("", own_name)):
            if name in self._table:
                return self._table[name].cost(charge)
        # OpenRouter's prices say nothing of an open model of the same name on another server.
        cost = _packaged_cost("openrouter", model, charge) if is_on_openrouter else None
        return _packaged_cost(maker, own_name, charge) if cost is None else cost


def _packaged_cost(seller: str, model: str, charge: Charge) -> float | None:
    """Returns the cost according to the data that is installed with genai-prices. Nothing is fetched."""
    # The package takes 10 MB, so it is imported only when a box uses a model that is missing from the table.
    from genai_prices import Usage
    from genai_prices.data import providers

    vendor = next(candidate for candidate in providers if candidate.id == seller)
    model_info = vendor.find_model(model.lower())
    if model_info is None:
        return None

    def price(**counts: int) -> float:
        calculation = model_info.calc_price(
            Usage(**counts), vendor, genai_request_timestamp=datetime.now(UTC), price_context=charge.terms
        )
        return float(calculation.total_price)

    if not price(input_tokens=1, output_tokens=1):
        return None  # The model is listed, but is not priced by the token.
    tokens = charge.tokens
    return price(
        input_tokens=_prompt_size(tokens),
        output_tokens=tokens.output,
        cache_read_tokens=tokens.cache_read,
        cache_write_tokens=tokens.cache_write,
        cache_write_1h_tokens=charge.hour_cache_write,
        web_searches=charge.web_searches,
    )
