"""A product, read from an entry of the official catalogue."""

import random
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_UNPRICED = 100.0
_NOT_NUMERIC = re.compile(r"[^\d.]")


@dataclass(frozen=True, slots=True)
class Product:
    """`prices` is one price or the ends of a range. `nouns` is None where no file lists them."""

    asin: str
    title: str
    description: str
    bullets: list[str]
    category: str
    category_path: str
    query: str
    prices: list[float]
    options: dict[str, list[str]]
    attributes: list[str]
    nouns: list[str] | None

    @property
    def price_tag(self) -> str:
        return " to ".join(f"${price}" for price in self.prices)

    def price(self, seed: int) -> float:
        """What a buyer pays: a point of the range that the seed and the product determine."""
        return random.Random(f"{seed}/price/{self.asin}").uniform(self.prices[0], self.prices[-1])

    @property
    def indexed_text(self) -> str:
        options = (f"{name}: {', '.join(values)}" for name, values in self.options.items())
        return " ".join([self.title, self.description, *self.bullets[:1], ", and ".join(options)])


def read_product(
    entry: Mapping[str, Any], attributes: list[str] | None, nouns: list[str] | None
) -> Product:
    bullets = entry["small_description"]
    amounts = (entry.get("pricing") or "").split("$")[1:3]
    return Product(
        asin=text(entry["asin"]),
        title=text(entry["name"]),
        description=text(entry["full_description"]),
        bullets=texts(bullets if isinstance(bullets, list) else [bullets]),
        category=text(entry["category"]),
        category_path=text(entry["product_category"]),
        query=entry["query"].lower().strip(),
        prices=[float(_NOT_NUMERIC.sub("", amount)) for amount in amounts] or [_UNPRICED],
        options={
            name.lower(): [item["value"].strip().replace("/", " | ").lower() for item in group]
            for name, group in (entry["customization_options"] or {}).items()
            if group is not None
        },
        attributes=["DUMMY_ATTR"] if attributes is None else attributes,
        nouns=nouns,
    )


def text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r:.60} is not text")
    return value


def texts(values: object) -> list[str]:
    if not isinstance(values, list):
        raise TypeError(f"{values!r:.60} is not a list")
    return [text(value) for value in values]
