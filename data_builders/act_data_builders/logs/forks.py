"""Runs that begin alike: the requests of one conversation, and won and lost tries at one task."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from act.data.records import Episode, Pair, Step, normalise
from act.data.tool_calls import canonical_calls
from act_data_builders.logs.splits import COMMON

_RULES = ("same_state", "same_calls")
_MOST_IN_A_STATE = 8


def _path(episode: Episode) -> Iterator[tuple[bytes, bytes]]:
    """For each step, a hash of its whole state, and one of that with its action."""
    digest = hashlib.blake2b(ascii((episode.group, episode.goal)).encode(), digest_size=16)
    for step in episode.steps:
        digest.update(ascii(step.observation).encode())
        state = digest.digest()
        digest.update(ascii(normalise(step.action)).encode())
        yield state, digest.digest()


def merge_requests(episodes: Sequence[Episode], apart: set[str]) -> list[Episode]:
    """Drops an episode that only begins another, which then learns what either of them would.

    Those whose ids are in `apart` take no part.
    """
    paths = {e.id: [after for _, after in _path(e)] for e in episodes if e.id not in apart}
    continued = {after for path in paths.values() for after in path[:-1]}
    merged = {e.id: e for e in episodes if e.id in paths and paths[e.id][-1] in continued}
    learnt = {paths[name][i] for name, episode in merged.items() for i in episode.targets()}
    kept = []
    for episode in episodes:
        if episode.id not in merged:
            if learnt and episode.id in paths and any(step.masked for step in episode.steps):
                places = zip(episode.steps, paths[episode.id], strict=True)
                steps = tuple(replace(s, masked=s.masked and at not in learnt) for s, at in places)
                episode = replace(episode, steps=steps)
            kept.append(episode)
    return kept


def find_windows(episodes: Sequence[Episode], scopes: Mapping[str, str]) -> dict[str, str]:
    """Requests that slide over a conversation: for each, the one that ends with its history.

    `scopes` has the conversation of each episode that takes part, or "" where it is unnamed.
    """
    episodes = [episode for episode in episodes if episode.id in scopes]
    waiting: dict[int, list[str]] = defaultdict(list)
    for one in (one for one in episodes if len(one.steps) > 1):
        *_, history = _endings(one.steps[:-1], one.group, scopes[one.id])
        waiting[history].append(one.id)
    earlier: dict[int, list[str]] = defaultdict(list)
    for one in episodes:
        for ending in filter(waiting.__contains__, _endings(one.steps, one.group, scopes[one.id])):
            earlier[ending].append(one.id)
    return {
        name: before
        for ending, names in earlier.items()
        for name in waiting[ending]
        if scopes[name] or len(names) + len(waiting[ending]) <= max(2, COMMON * len(episodes))
        for before in [other for other in names[:2] if other != name][:1]
    }


def _endings(steps: Sequence[Step], task: str, scope: str) -> Iterator[int]:
    """A hash of the last step, of the last two, and so on.

    A window may cut its first observation, so that counts only where nothing else could tell.
    """
    running = hash((task, scope))
    for number, step in enumerate(reversed(steps)):
        acted = hash((running, step.action))
        running = hash((acted, step.observation))
        yield acted if number or scope else running


def _calls(episode: Episode) -> Iterator[tuple[int, bytes, bytes]]:
    """As `_path`, for the steps that call tools, in states that leave out what was said."""
    digest = hashlib.blake2b(digest_size=16)
    for index, step in enumerate(episode.steps if episode.group else ()):
        digest.update("".join(map(ascii, step.results)).encode())
        if calls := canonical_calls(step.action):
            state = digest.digest()
            digest.update(ascii(calls).encode())
            yield index, state, digest.digest()


def _choices(episode: Episode, rule: str) -> Iterator[tuple[int, object, object]]:
    """Each step at which runs are compared, its state within its task, and that with its action."""
    whole = ((index, *hashes) for index, hashes in enumerate(_path(episode)))
    task = episode.group or episode.system
    for index, state, after in _calls(episode) if rule == "same_calls" else whole:
        yield index, (task, state), (task, after)


class LostRuns:
    """What lost episodes did in each state, under each rule. Their observations are not kept."""

    def __init__(self) -> None:
        self._actions: dict[object, dict[object, str]] = defaultdict(dict)
        self._continued: set[bytes] = set()

    def add(self, episode: Episode) -> None:
        self._continued.update([after for _, after in _path(episode)][:-1])
        for rule in _RULES:
            for index, state, after in _choices(episode, rule):
                self._actions[state].setdefault(after, episode.steps[index].action)

    def begin_with(self, episode: Episode) -> bool:
        """Whether the episode is only the start of a lost one."""
        return bool(self._continued) and [*_path(episode)][-1][1] in self._continued

    def pairs(self, won: Sequence[Episode], rule: str) -> list[Pair]:
        """Where a lost try chose an action that no winner chose. The looser rule adds pairs."""
        found: dict[tuple[str, int, str], Pair] = {}
        for used in _RULES[: _RULES.index(rule) + 1] if self._actions and rule in _RULES else ():
            choices = [(episode, *choice) for episode in won for choice in _choices(episode, used)]
            winning = {after for *_, after in choices}
            for episode, index, state, _ in choices:
                step = episode.steps[index]
                lost = self._actions.get(state, {})
                # So many unnamed runs meet only at an opening that is as common as a greeting.
                if len(lost) > _MOST_IN_A_STATE and not episode.group:
                    continue
                for after, action in islice(lost.items(), _MOST_IN_A_STATE):
                    if after not in winning and not step.masked:
                        pair = Pair(episode.id, index, episode.split, step.action, action, "failed")
                        found.setdefault((episode.id, index, normalise(action)), pair)
        return list(found.values())
