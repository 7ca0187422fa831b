"""The marks by which a task is known again: short hashes of its name and of its text.

A simulator's tasks read alike by design, so they go by id and goal. A log's ids may be mere
positions, so its episodes go by their text, and a task's name counts only beside some of that text.
Runs store these marks, so how one is made must not change.
"""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property

from act.data.pairs import PairSet
from act.data.questions.question import Question
from act.data.records import Episode, normalise

# An opening that more than this share of a folder's episodes have is a greeting, unless
# they are all of one task.
_COMMON = 0.1
# A field with fewer values than this names no tasks, unless the folder was split by it.
_FEWEST_NAMES = 3
ORIGINS = ("logged", "simulated")


def mark(*parts: object) -> str:
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def opening_of(episode: Episode) -> str:
    return mark(episode.goal, [step.observation for step in episode.steps[:1]])


def starts_of(episode: Episode) -> list[str]:
    """A hash of the episode's first step, one of its first two, and so on."""
    found = [mark(episode.goal)]
    for step in episode.steps:
        found.append(mark(found[-1], step.observation, normalise(step.action)))
    return found[1:]


def question_marks(question: Question, generated: bool) -> set[str]:
    """A generated list is the same question in whatever order it is given."""
    asked = mark("question", question.text.casefold().split(), sorted(question.choices))
    return {asked, mark("generated", question.answer)} if generated else {asked}


def chat_marks(question: Question) -> set[str]:
    """What is left by a conversation in which the question was put."""
    return {_said("said", question.asked(checker)) for checker in ("exact", "math")}


def _said(kind: str, text: str) -> str:
    return mark(kind, text.casefold().split(), [])


def _turns_of(episode: Episode, logged: bool) -> set[str]:
    """What may be a question. The first turn may hold one beside instructions."""
    goal = episode.goal
    turns = {step.observation for step in episode.steps if logged and not step.results}
    return turns | {goal, *goal.split("\n\n"), *goal.splitlines()}


def opens_mark(name: str, episode: Episode) -> str:
    """Says that the task `name` opened as `episode` does."""
    return mark("id opens", name, opening_of(episode))


def group_marks(env: str | None, episode: Episode) -> set[str]:
    """What a simulator's task leaves of the problem that it is a variant of."""
    return {mark("group", env, episode.group)} if episode.group else set()


def task_marks(env: str | None, episode: Episode) -> set[str]:
    """What a simulator's task leaves, however it was played."""
    return {
        mark("task", episode.id, episode.goal),
        mark("id", env, episode.id),
        opens_mark(episode.id, episode),
        *group_marks(env, episode),
    }


def by_text(
    env: str | None, ids: Iterable[str], episodes: Iterable[Episode], marks: set[str]
) -> list[str]:
    """The kinds of training episode that a simulator's `ids` cannot be matched with.

    Those are logs that do not all name them, and its own episodes if one of `episodes` shows that
    an id now stands for another task, as after a new shuffle.
    """
    renumbered = any(
        mark("id", env, one.id) in marks and opens_mark(one.id, one) not in marks
        for one in episodes
    )
    return ["logged"] * has_unnamed(env, ids, marks) + ["simulated"] * renumbered


def has_unnamed(env: str | None, ids: Iterable[str], marks: set[str]) -> bool:
    """Whether a log was learnt from that may hold tasks of `env` without their ids."""
    logged = not marks.isdisjoint([mark("logs", env), mark("logs", None)])
    named = any(is_named(env, name, marks) for name in ids)
    return mark("unnamed logs", env) in marks or (logged and not named)


def is_named(env: str | None, name: str, marks: set[str]) -> bool:
    """Whether a log named this task of a simulator. A bare number could be any simulator's."""
    anywhere = not name.isdecimal() and mark("named", None, name) in marks
    return anywhere or (env is not None and mark("named", env, name) in marks)


class EpisodeMarks:
    """The marks of a folder's episodes. Which texts tell its tasks apart depends on them all."""

    def __init__(self, data: PairSet) -> None:
        self._data, self._episodes = data, list(data.episodes.values())
        from_logs = data.manifest.get("settings", {}).get("sources")
        self.simulated = bool(data.manifest.get("simulated", data.env and not from_logs))
        names = {one.group for one in self._episodes} - {""}
        self._named = len(names) >= _FEWEST_NAMES or bool(data.manifest.get("group_field"))
        self._starts = {one.id: starts_of(one) for one in self._episodes}

    def name(self, episode: Episode) -> str:
        """The name of the episode's task, if it has one."""
        return episode.id if self.simulated else episode.group if self._named else ""

    def left_by(self, episode: Episode) -> set[str]:
        """What a run keeps of an episode that it learns from."""
        starts, name, env = self._starts[episode.id], self.name(episode), self._data.env
        origin = "simulated" if self.simulated else "logged"
        found = {mark(origin, "whole", starts[-1])}
        found |= {_said("said", text) for text in _turns_of(episode, not self.simulated)}
        if self._is_rare(opening_of(episode)):
            found.add(mark(origin, "opening", opening_of(episode)))
        if self.simulated:
            return found | task_marks(env, episode) | {self._under_options(starts[-1])}
        found |= {mark(origin, "start", start) for start in starts[:-1]}
        found |= {mark("task", name or episode.id, episode.goal), mark("logs", env)}
        if self._data.manifest.get("noted", {}).get("episodes_of_no_simulator_task"):
            found.add(mark("unnamed logs", env))
        if name:
            found |= {
                mark("named", None, name),
                mark("named", env, name),
                opens_mark(name, episode),
            }
        return found | self._clues(episode)

    def seen(self, marks: set[str]) -> set[str]:
        """The ids of the episodes that have left `marks`, and of all other tries at their tasks."""
        env, episodes = self._data.env, self._episodes
        origins, found = [*ORIGINS], set()
        if self.simulated:
            origins = by_text(env, [one.id for one in episodes], episodes, marks)
            found = {one.id for one in episodes if is_named(env, one.id, marks)}
            found |= self._moved(marks)
        # Tasks that go by a simulator's names may open alike, and yet differ in what is hidden.
        owned = env and any(mark("named", env, self.name(one)) in marks for one in episodes)
        found |= {one.id for one in episodes if self._is_in(one, marks, origins, bool(owned))}
        names = {self.name(one) for one in episodes if one.id in found} - {""}
        return found | {one.id for one in episodes if self.name(one) in names}

    def _moved(self, marks: set[str]) -> set[str]:
        """A simulator's episodes that were learnt word for word, under other options and ids."""
        wholes = {one.id: self._starts[one.id][-1] for one in self._episodes}
        stayed = {wholes[one.id] for one in self._episodes if opens_mark(one.id, one) in marks}
        stayed |= {whole for whole in wholes.values() if self._under_options(whole) in marks}
        return {
            name
            for name, whole in wholes.items()
            if whole not in stayed and any(mark(one, "whole", whole) in marks for one in ORIGINS)
        }

    def _under_options(self, whole: str) -> str:
        return mark("under", self._data.env, self._data.env_options, whole)

    def _is_in(self, episode: Episode, marks: set[str], origins: list[str], owned: bool) -> bool:
        starts, opening, name = self._starts[episode.id], opening_of(episode), self.name(episode)
        signs = self._clues(episode) | {_said("question", t) for t in _turns_of(episode, False)}
        if self.simulated:
            signs |= group_marks(self._data.env, episode)
        if name and (self.simulated or self._is_its_own(episode.goal)):
            signs.add(mark("task", name, episode.goal))
        if name and self._data.env and not self.simulated:
            signs.add(mark("id", self._data.env, name))
        for origin in origins:
            signs |= {mark(origin, "whole", starts[-1]), mark(origin, "start", starts[-1])}
            signs |= {mark(origin, "whole", one) for one in starts[:-1] if self._is_rare(one)}
            if self._is_rare(opening) and not (owned and name and not self.simulated):
                signs.add(mark(origin, "opening", opening))
        return not signs.isdisjoint(marks)

    def _clues(self, episode: Episode) -> set[str]:
        """Its task's name, beside each text that no other task of the folder has."""
        if not (name := self.name(episode)):
            return set()
        return {mark("clue", name, text) for text in _texts(episode) if self._is_its_own(text)}

    def _is_its_own(self, text: str) -> bool:
        return len(self._tasks_with[text]) == 1

    def _is_rare(self, start: str) -> bool:
        return self._is_its_own(start) or self._shares[start] <= _COMMON

    @cached_property
    def _shares(self) -> dict[str, float]:
        """The share of the distinct episodes that have each opening and start."""
        distinct = {self._starts[one.id][-1]: one for one in self._episodes}.values()
        counts = Counter(key for e in distinct for key in (opening_of(e), *self._starts[e.id]))
        return {key: count / len(distinct) for key, count in counts.items()}

    @cached_property
    def _tasks_with(self) -> dict[str, set[str]]:
        """The tasks that have each text, opening and start."""
        found: dict[str, set[str]] = defaultdict(set)
        for one in self._episodes:
            starts = self._starts[one.id]
            for key in (opening_of(one), *starts, *_texts(one)):
                found[key].add(self.name(one) or starts[-1])
        return found


def _texts(episode: Episode) -> set[str]:
    steps = episode.steps
    return {episode.goal, *(s.observation for s in steps), *(s.action for s in steps)} - {""}
