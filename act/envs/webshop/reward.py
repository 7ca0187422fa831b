"""The official reward: type × (attributes + options + price met) / (those asked for)."""

from collections.abc import Iterable

from thefuzz.fuzz import token_set_ratio

from act.envs.webshop.colours import COLOURS
from act.envs.webshop.goals import Goal
from act.envs.webshop.nouns import title_nouns
from act.envs.webshop.products import Product

_ALIKE_ABOVE = 85


def reward(
    goal: Goal, target: Product, bought: Product, chosen: Iterable[str], price: float
) -> float:
    """`target` is the product that the goal was written for, and `chosen` the options' values."""
    values = list(chosen)
    met = [_has_attribute(bought, attribute) for attribute in goal.attributes]
    met += [any(satisfies(value, wanted) for value in values) for wanted in _wanted_options(goal)]
    met.append(price <= goal.price_limit)
    return sum(met) / len(met) * _type_factor(target, bought)


def satisfies(value: str, wanted: str) -> bool:
    """Whether a chosen value counts as `wanted`, whose colour is already reduced."""
    return token_set_ratio(reduce_colour(value), wanted) > _ALIKE_ABOVE


def reduce_colour(value: str) -> str:
    return next((colour for colour in COLOURS if colour in value), value)


def _wanted_options(goal: Goal) -> list[str]:
    if isinstance(goal.options, list):
        return [reduce_colour(value) for value in goal.options]
    # The official reward treats a (name, value) pair as if it were a text. That puts full reward
    # out of reach for some goals, and is kept so that scores stay comparable.
    return [
        next((colour for colour in COLOURS if colour in pair), str(pair))
        for pair in goal.options.items()
    ]


def _has_attribute(product: Product, attribute: str) -> bool:
    if any(token_set_ratio(own, attribute) > _ALIKE_ABOVE for own in product.attributes):
        return True
    prose = (product.title, " ".join(product.bullets), product.description)
    return any(attribute in text.lower() for text in prose)


def _type_factor(target: Product, bought: Product) -> float:
    nouns = title_nouns(target)
    overlap = len(set(nouns) & set(title_nouns(bought))) / len(nouns) if nouns else 0.2
    if overlap < 0.1:
        return 0.1 if overlap else 0.0
    shared = _categories(target) & _categories(bought)
    return 1.0 if target.query == bought.query or len(shared) >= 2 or overlap > 0.2 else 0.5


def _categories(product: Product) -> set[str]:
    return {name.strip() for name in product.category_path.split("›")}
