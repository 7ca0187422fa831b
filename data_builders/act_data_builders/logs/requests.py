"""Logs with a record for each request, in which one step can be written many times."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from act.data.conversations.draft import Draft
from act.data.records import Episode, Step
from act_data_builders.logs.forks import LostRuns, find_windows, merge_requests
from act_data_builders.logs.origins import Origin


class Requests:
    """Learns each step once, and never one that any record shows to have gone wrong."""

    def __init__(self) -> None:
        self.lost = LostRuns()
        self.without_outcome: set[str] = set()
        self.whole: set[str] = set()
        """Episodes that say how they ended or where they belong, and so do not begin another."""
        self.apart: set[str] = set()
        """Episodes in a format that has no requests."""
        self._spoilt: set[int] = set()
        self._failed: set[str] = set()
        self._unanswered: set[str] = set()
        self._lost_ends: dict[str, set[int]] = defaultdict(set)

    def note(self, draft: Draft, origin: Origin) -> None:
        """Is told of every record that has steps."""
        self._unanswered.discard(origin.conversation)
        self._spoilt.update(_key(draft.steps[index], origin) for index in draft.spoilt)

    def add_lost(self, episode: Episode, origin: Origin) -> None:
        self.lost.add(episode)
        if _speaks_for_its_conversation(origin):
            self._lost_ends[origin.conversation].add(_key(episode.steps[-1], origin))

    def add_failure(self, origin: Origin, is_final: bool) -> None:
        """Of a record without a reply. Unless it `is_final`, a later record may answer it."""
        if _speaks_for_its_conversation(origin):
            (self._failed if is_final else self._unanswered).add(origin.conversation)

    def merge(
        self, episodes: Sequence[Episode], origins: dict[str, Origin], dropped: Counter[str]
    ) -> list[Episode]:
        """The episodes to keep. Adds to `dropped`, and ties the `origins` of a sliding window."""
        failed = self._failed_conversations(episodes, origins)
        going = [
            one
            for one in episodes
            if one.id not in self.without_outcome
            or (failed.isdisjoint(_ids(origins[one.id])) and not self.lost.begin_with(one))
        ]
        # A conversation may name its task in one request only.
        tasks = {o.conversation: o.task for o in origins.values() if o.task and o.conversation}
        going = [
            one if one.group else replace(one, group=tasks.get(origins[one.id].conversation, ""))
            for one in going
        ]
        merged = merge_requests(going, self.whole | self.apart)
        scopes = {
            one.id: origins[one.id].conversation
            for one in merged
            if one.id not in self.apart
            and (one.id not in self.whole or origins[one.id].conversation)
        }
        windows = find_windows(merged, scopes)
        for later, earlier in windows.items():
            for name in (later, earlier):
                links = *origins[name].conversations, ("", later)
                origins[name] = replace(origins[name], conversations=links)
            origins[later] = replace(origins[later], follows=True)
        masked = (self._masked(one, origins[one.id], one.id in windows) for one in merged)
        kept = [episode for episode in masked if episode is not None]
        dropped += Counter(
            start_of_a_failed_episode=len(episodes) - len(going),
            merged_requests=len(going) - len(merged),
            nothing_to_learn=len(merged) - len(kept),
        )
        return kept

    def _failed_conversations(
        self, episodes: Sequence[Episode], origins: dict[str, Origin]
    ) -> set[str]:
        """Those that end in a failure, and all that they spawned.

        One that went on only had a request that was sent again.
        """
        ends = {scope: set(keys) for scope, keys in self._lost_ends.items()}
        for episode in episodes:
            if (origin := origins[episode.id]).conversation in ends:
                ends[origin.conversation] -= {_key(step, origin) for step in episode.steps[:-1]}
        failed = {scope for scope, keys in ends.items() if keys} | self._failed | self._unanswered
        spawned = [origins[name] for name in self.without_outcome if origins[name].parents]
        while more := {o.conversation for o in spawned if failed.intersection(o.parents)} - failed:
            failed |= more
        return failed - {""}

    def unscored(
        self, episodes: Sequence[Episode], origins: dict[str, Origin], blank: set[str]
    ) -> set[str]:
        """Those with a `blank` outcome for which no other part of their conversation speaks."""
        won = {o.conversation for name, o in origins.items() if name not in self.without_outcome}
        won.discard("")
        return {
            one.id
            for one in episodes
            if one.id in blank
            and won.isdisjoint(_ids(origin := origins[one.id]))
            # Without an id, a window cannot be matched with the outcome of its last request.
            and (origin.conversation or all(kind for kind, _ in origin.conversations))
        }

    def _masked(self, episode: Episode, origin: Origin, is_window: bool) -> Episode | None:
        """None if nothing is left to learn. A window's history is learnt in earlier requests."""
        steps = episode.steps
        hidden = {
            i for i, s in enumerate(steps) if self._spoilt and _key(s, origin) in self._spoilt
        }
        hidden.update(range(len(steps) - 1) if is_window else ())
        if not hidden:
            return episode
        steps = tuple(replace(s, masked=s.masked or i in hidden) for i, s in enumerate(steps))
        return None if all(step.masked for step in steps) else replace(episode, steps=steps)


def _speaks_for_its_conversation(origin: Origin) -> bool:
    """A sub-agent that fails does not fail the session that it shares with its parent."""
    has_its_own = bool(origin.parents) and origin.conversation not in origin.parents
    return bool(origin.conversation) and (has_its_own or not origin.follows)


def _ids(origin: Origin) -> tuple[str, ...]:
    return origin.conversation, *origin.parents


def _key(step: Step, origin: Origin) -> int:
    return hash((origin.conversation or origin.task, step.observation, step.action))
