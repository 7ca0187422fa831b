"""An expert that knows the goal's product: it searches, opens it, chooses options and buys."""

from thefuzz.fuzz import ratio

from act.envs.webshop import pages
from act.envs.webshop.actions import click, search
from act.envs.webshop.catalogue import Catalogue
from act.envs.webshop.goals import Goal
from act.envs.webshop.products import Product
from act.envs.webshop.reward import reduce_colour, satisfies

_PAGES_WORTH_TURNING = 3


def plan(catalogue: Catalogue, goal: Goal, results_per_page: int, first_hit: bool) -> list[str]:
    """The actions, or none where no search finds the product.

    With `first_hit`, it must be the first result for the request, which takes no hidden knowledge.
    """
    product = catalogue.product(goal.asin)
    # An agent can see the request but not the title, so the title is the last resort.
    request = search(goal.request.removeprefix("Find me "))
    attempts = [(request, _PAGES_WORTH_TURNING * results_per_page), (search(product.title), None)]
    for action, depth in [(request, 1)] if first_hit else attempts:
        hits = catalogue.search(action.removeprefix("search[").removesuffix("]"))[:depth]
        if goal.asin in hits:
            turns = [pages.NEXT] * (hits.index(goal.asin) // results_per_page)
            labels = [*turns, goal.asin, *wanted_values(goal, product), pages.BUY]
            return [action, *map(click, labels)]
    return []


def wanted_values(goal: Goal, product: Product) -> list[str]:
    """The product's option values that the goal asks for, in the goal's order."""
    if isinstance(goal.options, dict):
        return list(dict.fromkeys(goal.options.values()))
    chosen: dict[str, str] = {}
    for wanted in goal.options:
        fitting = [
            (ratio(value, wanted), name, value)
            for name, values in product.options.items()
            for value in values
            if name not in chosen and satisfies(value, reduce_colour(wanted))
        ]
        if fitting:
            _, name, value = max(fitting)
            chosen[name] = value
    return list(chosen.values())
