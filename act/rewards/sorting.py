"""Generates synthetic sorting questions, with faulty attempts and rule-based critiques of them."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import cycle

from act.data.questions.question import Question
from act.rewards.checkers import words

NAME = "sorting"
WORDS = """
anchor apple arm army art aunt baby bag ball bank basket beach bear bed bell bird boat book bottle
box bread bridge cake camera candle car castle cat chair cheese city clock cloud coat coffee corn
cow cup desk doctor dog door dragon dream dress drum duck eagle ear earth egg elbow engine eye face
farm feather field fire fish flag flower forest fork fox frog game garden gate ghost gift glass goat
gold grass hair hammer hand hat heart hill honey horse house ice ink insect iron island jacket jar
jewel juice jungle key king kitchen kite knee knife ladder lake lamp leaf lemon letter lion lock map
market milk mirror money monkey moon mountain mouse nail needle nest night nose nurse oak ocean oil
onion orange oven owl paper park pear pen piano pig pillow plant pocket queen rabbit rain rice ring
river road rock roof rope rose salt sand school sheep ship shoe snake snow spoon star stone sugar
sun table tea tent tiger tower town train tree truck umbrella uncle valley village violin wagon wall
water whale wheel window wing wolf wood yard year zebra zoo
""".split()  # noqa: SIM905
# Numbers of two digits sort as their text does.
TASKS = {
    NAME: ("Sort alphabetically", WORDS),
    "numbers": ("Sort in ascending order", [str(number) for number in range(10, 100)]),
}
_FAULTS = ("none", "misplaced", "missing", "extra", "substituted", "repeated")


def generate(fewest: int, most: int, seed: int, task: str = NAME) -> Iterator[Question]:
    """Yields endless questions that ask to sort `fewest` to `most` items.

    Some repeat. Each has an attempt with at most one fault, and a critique of it. In `numbers`,
    every third critique gives the whole answer to a wrong attempt, so that not all are as useful.
    """
    draws, (request, items) = random.Random(f"{seed}/{task}"), TASKS[task]
    for spells_out in cycle((False, False, task == "numbers")):
        stranger, *listed = draws.sample(items, draws.randint(fewest, most) + 1)
        answer = " ".join(sorted(listed))
        attempt = " ".join(_corrupted(sorted(listed), stranger, draws))
        whole = spells_out and attempt != answer
        yield Question(
            f"{request}: {' '.join(listed)}",
            answer,
            subject=f"{len(listed)} words",
            attempt=attempt,
            critique=f"Say {answer}." if whole else critique(attempt, answer),
        )


def critique(attempt: str, answer: str) -> str:
    """Returns a sentence that names one fault of the attempt, or says that it is correct."""
    given, right = words(attempt), words(answer)
    extra = [word for word in given if word not in right]
    missing = [word for word in right if word not in given]
    if extra:
        return f"Replace {extra[0]} with {missing[0]}." if missing else f"Remove {extra[0]}."
    if missing:
        return f"Add {missing[0]}."
    if repeated := [word for word, count in Counter(given).items() if count > 1]:
        return f"Write {repeated[0]} once."
    for place, (found, wanted) in enumerate(zip(given, right, strict=True)):
        if found != wanted:
            return f"Put {wanted} after {right[place - 1]}." if place else f"Start with {wanted}."
    return "It is correct."


def _corrupted(right: Sequence[str], stranger: str, draws: random.Random) -> list[str]:
    attempt, fault = list(right), draws.choice(_FAULTS)
    here, there = draws.sample(range(len(right)), 2)
    if fault == "misplaced":
        attempt.insert(there, attempt.pop(here))
    elif fault == "missing":
        del attempt[here]
    elif fault == "substituted":
        attempt[here] = stranger
    elif fault != "none":
        attempt.insert(there, stranger if fault == "extra" else right[here])
    return attempt
