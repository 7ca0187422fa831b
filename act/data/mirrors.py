"""Augments demonstrations with *twins*: copies in which two values are swapped throughout.

If the goal says "mug" and the expert takes the mug and not the pen, then in the twin the goal says
"pen", the two have changed places in every observation, and taking the pen is right. A model can
act well in both only by reading the goal.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from random import Random
from typing import Any, NamedTuple

from act.data.exchange import WORD, Exchange, whole_words, words_of
from act.data.records import Episode, normalise
from act.data.tool_calls import parse_calls

MIRRORED = "mirrored"
"""The `origin` of a pair whose alternative would be right if two values were swapped."""

# A slot with fewer values is a choice between meanings, such as heat and cool.
_FEWEST_VALUES = 4
# A word in this share of a verb's actions is part of the command, as in "cool X with fridge". A
# value that this share of the tasks use without copying it is part of the routine.
_FIXED_SHARE = 0.8
# A parameter that any tool takes copied less often than this is worked out, as airports' codes are.
_COPIED_SHARE = 0.9
# A value is not swapped if it predicts another choice with a p-value below this.
_COINCIDENCE = 1e-3
_EXCHANGED_SHARE = 0.8
_MOST_WORDS = 4
_DRAWS = 16
# A model learns a parameter with fewer values by heart, and then fails to copy a new one.
_ENOUGH_VALUES = 8
_JSON_LITERALS = ("null", "true", "false")
_DIGIT = re.compile(r"\d")
_PLAIN = re.compile(r'[^"\\\x00-\x1f]+')
_IDENTIFIER = re.compile(r"\S*\d\S*")
_NAME = re.compile(r".*[^\W\d_]|\d{5,}$")
_DATE_OR_VERSION = re.compile(r"\d[.:/]\d|\d{4}-\d\d-\d\d")

Slot = tuple[str, str]
"""An argument position: a text action's verb and preceding fixed word, or a tool and parameter."""


class _Use(NamedTuple):
    step: int
    slot: Slot
    value: str


class Mirrors:
    """Learns from training episodes which values can be swapped to make new, valid episodes.

    A swappable value is one that the expert copies into an action: words from the goal, a tool
    argument that the user supplied, or an identifier from a tool result. It can be replaced by
    other values seen in the same argument position (`Slot`).
    """

    def __init__(self, episodes: Sequence[Episode]) -> None:
        self._fixed = _fixed_words(episodes)
        self._described = {words_of(f"{one.system} {one.tools or ''}") for one in episodes}
        values: dict[Slot, dict[str, str]] = defaultdict(dict)
        self._usage: Counter[Slot] = Counter()
        copies: dict[str, list[tuple[str, bool]]] = defaultdict(list)
        ranks: dict[str, Counter[str]] = defaultdict(Counter)
        tasks: dict[str, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
        for episode in episodes:
            copied, chosen = tasks[episode.group or episode.id]
            for use in self._uses(episode):
                is_copy = _is_copied(episode, use)
                values[use.slot].setdefault(words_of(use.value), use.value)
                (copied if is_copy else chosen).add(words_of(use.value))
                self._usage[use.slot] += 1
                if episode.tools is not None:
                    is_shown = is_copy or _is_in(use.value, _seen(episode, use))
                    copies[use.slot[1]].append((words_of(use.value), is_shown))
                    ranks[use.slot[1]].update(_rank(episode, use))
            chosen.update(*(_verbs(episode, step.action) for step in episode.steps))
        listed = {
            (action, episode.tools is not None): None
            for episode in episodes
            for step in episode.steps
            for action in step.admissible or ()
        }
        for slot, value in (one for action in listed for one in self._values(*action)):
            if slot in values:
                values[slot].setdefault(words_of(value), value)
        verbs = {part for verb, _ in values for part in (verb, *re.split(r"[\W_]+", verb.lower()))}
        chosen_in = Counter(choice for _, chosen in tasks.values() for choice in chosen)
        self._routine = {key for key, n in chosen_in.items() if n >= _FIXED_SHARE * len(tasks)}
        self._meaningful = {*verbs, *self._fixed, *_telling([*tasks.values()]), *_JSON_LITERALS}
        self._partners: dict[Slot, dict[str, str]] = {}
        for slot, found in values.items():
            plain = {key: value for key, value in found.items() if self._is_plain(value)}
            seen = [is_shown for key, is_shown in copies[slot[1]] if key not in self._routine]
            is_copied = sum(seen) >= _COPIED_SHARE * len(seen)
            rank = ranks[slot[1]]
            is_ranked = max(rank["least"], rank["greatest"]) > _COPIED_SHARE * max(rank.total(), 2)
            if is_copied and not is_ranked and len(plain) >= _FEWEST_VALUES:
                self._partners[slot] = plain
        self._listed = {slot: list(found.values()) for slot, found in self._partners.items()}
        # A name that a user gave may be what picks its tool, so only other names can be borrowed.
        given = {key for copied, _ in tasks.values() for key in copied}
        names = {key: name for found in self._partners.values() for key, name in found.items()}
        self._unasked = [
            name for key, name in names.items() if key not in given and not _DIGIT.search(name)
        ]

    def exchangeable(self, episode: Episode) -> dict[str, Slot]:
        """Maps each value that can be swapped in `episode` to its commonest argument position."""
        first: dict[str, _Use] = {}
        slots: dict[str, list[Slot]] = defaultdict(list)
        for use in self._uses(episode):
            value = first.setdefault(words_of(use.value), use).value
            if use.slot in self._partners:
                slots[value].append(use.slot)
        verbs = {verb for step in episode.steps for verb in _verbs(episode, step.action)}
        fixed = {word for verb in verbs for word in self._fixed.get(verb, ())}
        chosen = first.keys() - self._routine
        copied = {key for key in chosen if _is_copied(episode, first[key])}
        # An expert that is asked for "green paint" may have picked "blue paint" because of that.
        picked = {word for key in chosen - copied for word in key.split()}
        text = _text_of(episode)
        return {
            value: max(filled, key=self._usage.__getitem__)
            for value, filled in slots.items()
            if self._is_plain(value)
            and words_of(value) in copied
            and not fixed.issuperset(words_of(value).split())
            and (fixed & picked).isdisjoint(words_of(value).split())
            and not _has_other_names(text, value)
        }

    def draw(self, episode: Episode, draws: Random) -> Exchange:
        """Draws random value swaps that turn `episode` into another valid demonstration.

        Half of the time, a replacement that already occurs in the episode is preferred.
        """
        couples: list[tuple[str, str]] = []
        for value, near, far in self._choices(episode, draws, borrow=episode.tools is not None):
            taken = words_of(" ".join(one for couple in couples for one in couple))
            pool = [*near, *far] if draws.random() < 0.5 else [*far, *near]
            free = [one for one in pool if f" {words_of(one)} " not in f" {taken} "]
            if free and draws.random() < _EXCHANGED_SHARE:
                couples.append((value, free[0]))
        return Exchange(couples)

    def alternatives(self, episode: Episode, draws: Random) -> list[list[str]]:
        """Returns wrong actions for each step, made by replacing a value in the right action.

        Where a step lists its valid actions, only those are offered.
        """
        choices = [
            (whole_words(value), value, [*near, *far])
            for value, near, far in self._choices(episode, draws)
        ]
        found = []
        for step in episode.steps:
            used = [choice for choice in choices if choice[0].search(step.action)]
            if episode.tools is not None and not parse_calls(step.action):
                used = []
            draws.shuffle(used)
            others = [Exchange([(v, one)])(step.action) for _, v, some in used for one in some]
            if step.admissible is not None:
                valid = set(map(normalise, step.admissible))
                others = [action for action in others if normalise(action) in valid]
            found.append(others)
        return found

    def _choices(
        self, episode: Episode, draws: Random, borrow: bool = False
    ) -> Iterator[tuple[str, list[str], list[str]]]:
        """Yields (swappable value, replacements found in the episode, randomly drawn replacements).

        Values that occur in the expert's actions are never offered as replacements, because they
        may matter to the solution. With `borrow`, a name in a slot with few values is also offered
        up to as many names that no user ever gave.
        """
        values = self.exchangeable(episode)
        if not values:
            return
        text = _text_of(episode)
        words = words_of(text).split()
        sizes = range(1, _MOST_WORDS + 1)
        shown = {" ".join(words[at : at + size]) for size in sizes for at in range(len(words))}
        acted = f" {words_of(' '.join(step.action for step in episode.steps))} "
        for value, slot in values.items():
            near = sorted(self._partners[slot][key] for key in shown if key in self._partners[slot])
            draws.shuffle(near)
            listed = self._listed[slot]
            if borrow and len(listed) < _ENOUGH_VALUES and not _DIGIT.search(value):
                listed = listed + draws.sample(self._unasked, min(len(self._unasked), len(listed)))
            far = draws.choices(listed, k=_DRAWS)
            # An identifier can be made up, and a model must copy one that it has never seen.
            far = [_DIGIT.sub(lambda _: draws.choice("0123456789"), one) for one in far]
            near, far = (
                [
                    one
                    for one in pool
                    if f" {words_of(one)} " not in acted and not _has_other_names(text, one)
                ]
                for pool in (near[:_DRAWS], far)
            )
            yield value, near, far

    def _is_plain(self, value: str) -> bool:
        """Tells whether a value is an arbitrary name, and so is safe to swap.

        Numbers, dates and versions are not, nor are words in the system prompt or tool schemas.
        """
        key = words_of(value)
        return bool(
            _PLAIN.fullmatch(value)
            and _NAME.match(value)
            and not _DATE_OR_VERSION.search(value)
            and len(key) > 1
            and len(key.split()) <= _MOST_WORDS
            and key not in self._meaningful
            and not any(f" {key} " in f" {text} " for text in self._described)
        )

    def _uses(self, episode: Episode) -> Iterator[_Use]:
        for index, step in enumerate(episode.steps):
            for slot, value in self._values(step.action, episode.tools is not None):
                yield _Use(index, slot, value)

    def _values(self, action: str, has_tools: bool) -> Iterator[tuple[Slot, str]]:
        if has_tools:
            for name, arguments in parse_calls(action) or ():
                yield from (((name, key), value) for key, value in _strings("", arguments))
            return
        words = list(WORD.finditer(action))
        verb = before = words[0][0].lower() if words else ""
        runs: list[tuple[Slot, int, int]] = []
        for word in words[1:]:
            if word[0].lower() in self._fixed.get(verb, ()):
                before = word[0].lower()
            elif word[0].isdigit():
                continue
            elif runs and action[runs[-1][2] : word.start()] in (" ", "-", "'"):
                runs[-1] = *runs[-1][:2], word.end()
            else:
                runs.append(((verb, before), *word.span()))
        yield from ((slot, action[start:stop]) for slot, start, stop in runs)


def _strings(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yields (parameter name, string) for every string in a tool call's nested arguments.

    A trailing number is removed, because a user asks for a "mug" and not for "mug 2".
    """
    if isinstance(value, str):
        yield key, re.sub(r" \d+$", "", value)
    elif isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _strings(name, inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _strings(key, inner)


def _verbs(episode: Episode, action: str) -> list[str]:
    if episode.tools is not None:
        return [name for name, _ in parse_calls(action) or ()]
    return words_of(action).split()[:1]


def _fixed_words(episodes: Iterable[Episode]) -> dict[str, set[str]]:
    """For each verb or tool, the words that nearly all of its uses have."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for episode in episodes:
        for action in {step.action for step in episode.steps}:
            if episode.tools is None and (words := words_of(action).split()):
                counts[words[0]].update(set(words))
            elif episode.tools is not None:
                for name, arguments in parse_calls(action) or ():
                    given = words_of(" ".join(value for _, value in _strings("", arguments)))
                    counts[name].update({name, *filter(str.isalpha, given.split())})
    return {
        verb: {w for w, n in words.items() if n >= _FIXED_SHARE * words[verb] and not w.isdigit()}
        for verb, words in counts.items()
    }


def _telling(tasks: Sequence[tuple[set[str], set[str]]]) -> set[str]:
    """Returns the values that are unsafe to swap because other actions depend on their meaning.

    For example, "green" in a goal always goes with mixing blue and yellow. `tasks` has two sets per
    task: the values that its actions copy from the prompt, and its other verbs and values.
    """
    frequency = Counter(choice for _, chosen in tasks for choice in chosen)
    uses: Counter[str] = Counter()
    always: dict[str, set[str]] = {}
    for copied, chosen in tasks:
        for value in copied:
            uses[value] += 1
            always[value] = always.get(value, chosen) & chosen
    return {
        value
        for value, choices in always.items()
        for choice in choices - {value}
        if (frequency[choice] / len(tasks)) ** (uses[value] - 1) < _COINCIDENCE
    }


def _is_copied(episode: Episode, use: _Use) -> bool:
    """Whether an action's value was copied from the goal or user, or is an id from a tool result.

    Other words from observations do not count, since the expert may have chosen them for their
    meaning, which a swap would not preserve.
    """
    texts = [episode.goal]
    if episode.tools is not None and _IDENTIFIER.fullmatch(use.value):
        texts = _seen(episode, use)
    elif episode.tools is not None:
        later = episode.steps[1 : use.step + 1]
        texts += [step.observation[len("\n".join(step.results)) :] for step in later]
    return _is_in(use.value, texts)


def _rank(episode: Episode, use: _Use) -> list[str]:
    """Ranks an identifier in an action among those of the same format in the step's observation.

    Returns ["least"], ["greatest"], ["between"], or [] if there is nothing to compare. An expert
    that always picks one extreme, such as the newest build, chooses by order, which a swap would
    break.
    """
    if not _IDENTIFIER.fullmatch(use.value) or _is_in(use.value, [episode.goal]):
        return []
    shape = re.compile(r"\b" + re.sub(r"\d+", r"\\d+", re.escape(use.value)) + r"\b")
    alike = {*shape.findall(episode.steps[use.step].observation)}
    if len(alike) < 2 or use.value not in alike:
        return []
    first, *_, last = sorted(alike, key=lambda one: (len(one), one))
    return [{first: "least", last: "greatest"}.get(use.value, "between")]


def _seen(episode: Episode, use: _Use) -> list[str]:
    return [episode.goal, *(step.observation for step in episode.steps[use.step :: -1])]


def _is_in(value: str, texts: Iterable[str]) -> bool:
    lower = value.lower()
    return any(lower in text.lower() and whole_words(value).search(text) for text in texts)


def _text_of(episode: Episode) -> str:
    steps = (f"{step.observation}\n{step.action}" for step in episode.steps)
    return "\n".join([episode.goal, *steps]).lower()


def _has_other_names(text: str, value: str) -> bool:
    """Tells whether `text` has the value's plural or last four digits, which a swap would miss."""
    value = value.lower()
    if value[-4:].isdigit() and text.count(value[-4:]) > text.count(value):
        return True
    return _is_in(f"{value}s", [text]) or _is_in(f"{value}es", [text])
