"""Reads every source into episodes with ids and splits, and counts all that is left out."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from act.data.conversations.draft import Draft, Record, first_of
from act.data.conversations.marks import is_mark, is_to_be_learnt
from act.data.conversations.outcomes import judge, kind_of, verdicts, with_metadata
from act.data.records import Episode, Pair, Split
from act.data.sources.decoding import BrokenRecord
from act.data.sources.fields import UnknownValue, folded, nested
from act.data.sources.split_names import named_split
from act.errors import InputError
from act.runtime.console import notice
from act_data_builders.logs.formats import ALFRED, CHATS, read_record
from act_data_builders.logs.origins import IDS, Origin, Origins, field_value, is_origin
from act_data_builders.logs.records import records_in, tools_in
from act_data_builders.logs.requests import Requests
from act_data_builders.logs.splits import (
    assign,
    held_out_values,
    identify,
    join_prefixes,
    opening_of,
)
from act_data_builders.settings import PairSettings

_PLACES_LISTED = 20
_USED = {"tools", "functions", "system", "system_prompt", "split", "fold", "task_type", "metadata"}
_USED |= {"steps", "goal", "instruction", "prompt", "chosen", "rejected", "request", "response"}
_USED |= {"transcript", "text", "input", "output", "contents", "content", "attributes", "choices"}
_USED |= set(CHATS)
_SURROGATE = re.compile("[\ud800-\udfff]")
_ABOUT_ALFRED = (
    "ALFRED's traj_data.json files are plans for a 3-D simulator, with no text observations or "
    "text commands, so they cannot make pairs. Play their text games with --env alfworld."
)
_ALL_HELD_OUT = (
    "Every task that could be trained on is also held out. If different tasks share an id, name "
    "the fields that tell them apart, as in --group-field split,task_id. Otherwise choose another "
    "--ood-field, or let act divide the tasks, as with --set split_values.test=train."
)


@dataclass
class Logs:
    episodes: list[Episode] = field(default_factory=list)
    rejected: dict[str, tuple[int, str]] = field(default_factory=dict)
    """The step and alternative of each ready-made pair, by its episode's id."""
    formats: dict[str, Counter[str]] = field(default_factory=dict)
    """The records recognised in each source."""
    dropped_episodes: Counter[str] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)
    noted: Counter[str] = field(default_factory=Counter)
    """What was kept, but deserves a mention."""
    broken: list[str] = field(default_factory=list)
    too_long: list[str] = field(default_factory=list)
    ood_values: list[str] = field(default_factory=list)
    group_field: str | None = None
    """The field that named each episode's task, if any did."""
    failed_pairs: list[Pair] = field(default_factory=list)
    unused_fields: set[str] = field(default_factory=set)


def read_logs(settings: PairSettings, simulated: Mapping[str, Split] | None = None) -> Logs:
    """Every usable episode of `settings.sources`. Raises `InputError` if there is none.

    `simulated` has the split of each of the simulator's tasks.
    """
    reader = _Reader(settings, simulated or {})
    for source in dict.fromkeys(settings.sources):
        reader.read(source)
    logs = reader.logs
    reader.require_known_values()
    if reader.unseen_outcomes and reader.records:
        raise InputError(
            f"No record has the field {min(reader.unseen_outcomes)!r}. Correct outcome_fields."
        )
    reader.merge()
    if not logs.episodes:
        raise InputError(_why_empty(logs, settings))
    if logs.dropped_episodes["alfred_plan"]:
        notice(_ABOUT_ALFRED)
    reader.divide()
    return logs


class _Reader:
    def __init__(self, settings: PairSettings, simulated: Mapping[str, Split]) -> None:
        self.settings = settings
        self.logs = Logs()
        self.origins = Origins(settings.group_field, simulated)
        self.origin_of: dict[str, Origin] = {}
        self.absent: set[Origin] = set()
        """The origins of records that are left out, which still tie others together."""
        self.names: Counter[str] = Counter()
        self.records = 0
        self.tools, self.requests = tools_in(settings), Requests()
        self.lost_openings: Counter[bytes] = Counter()
        self.filled: set[str] = set()
        """The flags and scores that some record has a value for."""
        self.blank: dict[str, Iterable[str]] = {}
        """Those that each episode without an outcome leaves null."""
        self.unknown: list[tuple[str, UnknownValue]] = []
        self.unseen_outcomes = set(settings.outcome_fields) - {"none"}

    def read(self, source: str) -> None:
        logs = self.logs
        formats = logs.formats[source] = Counter()
        start, only_talk = len(logs.episodes), []
        keys: set[str] = set()
        for record in records_in(source, self.settings, logs.left_out):
            self.records += 1
            try:
                if isinstance(record.fields, BrokenRecord):
                    raise record.fields
                draft = read_record(record.fields, self.tools, self.settings.role_values)
                kept = self._add(draft, record.where)
            except BrokenRecord as error:
                self._skip(record, error)
                continue
            formats[draft.format + ("" if draft.tools is None else " with tool calls")] += 1
            if (
                draft.outcome is None
                and draft.format != "act episodes"
                and len(keys) < _PLACES_LISTED
            ):
                keys |= {folded(key)[:40] for key in record.fields if not _is_used(key)}
            if kept and draft.only_talk:
                only_talk.append(len(logs.episodes) - 1)
        # An agent with tools sometimes needs none, and must not learn action tags from that.
        if any(episode.tools is not None for episode in logs.episodes[start:]):
            for index in only_talk:
                logs.episodes[index] = replace(logs.episodes[index], tools="[]")
        found = ", ".join(f"{name} ({count:,})" for name, count in formats.most_common())
        notice(f"Recognised in {source}: {found or 'no episodes'}")
        settings = self.settings
        named = (
            *(settings.group_field or "").split(","),
            settings.ood_field,
            *settings.outcome_fields,
        )
        if unused := sorted(keys - {folded(name).partition(".")[0] for name in named}):
            logs.unused_fields.update(unused[:_PLACES_LISTED])
            notice(f"Fields that were not used: {', '.join(unused[:_PLACES_LISTED])}")

    def require_known_values(self) -> None:
        """The whole log is read first, so that one message can list every value."""
        if self.unknown:
            where, first = self.unknown[0]
            values = [error.value for _, error in self.unknown if error.setting == first.setting]
            raise InputError(
                f"{where}: {first}. The values that act does not know are: "
                f"{', '.join(map(repr, values))}. Say what each means, as in --set "
                f"{first.setting}.{first.value}={first.meanings.partition(',')[0]}."
            )

    def merge(self) -> None:
        logs = self.logs
        logs.episodes = self.requests.merge(logs.episodes, self.origin_of, logs.dropped_episodes)
        blank = {name for name, paths in self.blank.items() if not self.filled.isdisjoint(paths)}
        if unscored := self.requests.unscored(logs.episodes, self.origin_of, blank):
            logs.episodes = [one for one in logs.episodes if one.id not in unscored]
            logs.dropped_episodes["unscored"] = len(unscored)
        unsure = self.requests.without_outcome
        logs.noted["episodes_without_outcome"] = sum(e.id in unsure for e in logs.episodes)
        logs.noted["episodes_without_tool_schemas"] = sum(e.tools == "[]" for e in logs.episodes)

    def _skip(self, record: Record, error: BrokenRecord) -> None:
        if isinstance(error, UnknownValue) and not self.settings.skip_broken:
            is_new = all(str(error) != str(other) for _, other in self.unknown)
            self.unknown += [(record.where, error)] * (
                is_new and len(self.unknown) < _PLACES_LISTED
            )
            return
        if not self.settings.skip_broken:
            self.require_known_values()
            raise InputError(
                f"{record.where}: {error}. Correct it, or pass --skip-broken to leave out and "
                "count such records."
            ) from None
        self.logs.dropped_episodes["broken"] += 1
        if len(self.logs.broken) < _PLACES_LISTED:
            self.logs.broken.append(f"{record.where}: {error}")

    def _add(self, draft: Draft, where: str) -> bool:
        logs, settings = self.logs, self.settings
        if draft.format == ALFRED:
            return self._drop("alfred_plan")
        fields = with_metadata(draft.fields)
        named = settings.outcome_fields
        self.unseen_outcomes -= {name for name in named if nested(fields, name) is not None}
        stated = draft.fields if named else draft.outcome or draft.fields
        success, score = judge(stated, settings.min_score, where, settings.outcome_values, named)
        split = named_split(fields, settings.split_values)
        said = verdicts(stated, named)
        self.filled.update(filter(said.get, said))
        if not draft.steps:
            if success is False and not settings.group_field:
                is_final = any(said.values()) and not is_request(draft)
                self.requests.add_failure(Origins(None, {}).read(draft), is_final)
            return self._drop("failed" if success is False else "no_action")
        origin = self.origins.read(draft, split)
        self.requests.note(draft, origin)
        if success is False:
            lost = self._episode(draft, "", "", score, origin)
            self.requests.add_lost(lost, origin)
            self.lost_openings[opening_of(lost)] += 1
            return self._drop("failed", origin)
        if not is_to_be_learnt(fields):
            return self._drop("marked_not_to_learn", origin)
        task = draft.task or str(fields.get("task_type") or "")
        if settings.ood_field:
            task = field_value({"task": task or None, **fields}, settings.ood_field, "--ood-field")
        if self._has_long_step(draft, where) and settings.drop_too_long:
            return self._drop("too_long", origin)
        episode = self._episode(draft, self._name(first_of(fields, *IDS)), task, score, origin)
        logs.left_out.update(draft.left_out)
        logs.episodes.append(episode)
        self.origin_of[episode.id] = origin
        if success is None:
            self.requests.without_outcome.add(episode.id)
            if said:
                self.blank[episode.id] = said
        if draft.rejected:
            logs.rejected[episode.id] = draft.rejected[0], self._mend(draft.rejected[1])
        if draft.rejected or draft.format in ("act episodes", "lists of steps"):
            self.requests.apart.add(episode.id)
        elif (success or split) and not is_request(draft):
            self.requests.whole.add(episode.id)
        return True

    def _episode(self, draft: Draft, name: str, task: str, score: float, origin: Origin) -> Episode:
        episode = mended(draft, name, self._mend)
        return replace(episode, task=self._mend(task), score=score, group=origin.task)

    def _drop(self, reason: str, origin: Origin | None = None) -> bool:
        if origin:
            self.absent.add(origin)
        self.logs.dropped_episodes[reason] += 1
        return False

    def _mend(self, text: str, counted: bool = True) -> str:
        whole = _whole(text)
        if counted and whole is not text:
            self.logs.noted["lone_surrogates_replaced"] += len(_SURROGATE.findall(text))
        return whole

    def _name(self, given: Any) -> str:
        name = stem = f"log-{self.records}" if given in (None, "") else self._mend(str(given))
        self.logs.noted["ids_renamed"] += name in self.origin_of
        while name in self.origin_of:
            self.names[stem] += 1
            name = f"{stem}#{self.names[stem] + 1}"
        return name

    def _has_long_step(self, draft: Draft, where: str) -> bool:
        """Older steps can be left out of a prompt, so only what every prompt needs is measured."""
        always = len(draft.system) + len(draft.tools or "") + len(draft.goal)
        found = False
        for index, step in enumerate(draft.steps):
            size = (
                always + len(step.action) + len(step.observation) * (step.observation != draft.goal)
            )
            if draft.rejected and draft.rejected[0] == index:
                size += len(draft.rejected[1])
            if size > self.settings.max_step_chars:
                found = True
                self.logs.noted["long_steps"] += 1
                if len(self.logs.too_long) < _PLACES_LISTED:
                    self.logs.too_long.append(f"{where}, step {index}: {size:,} characters")
        return found

    def _hold_out_by_field(self) -> None:
        logs = self.logs
        logs.ood_values = held_out_values({e.task for e in logs.episodes}, self.settings)
        held_out = set(logs.ood_values)
        for episode in logs.episodes:
            origin = self.origin_of[episode.id]
            if episode.task in held_out:
                self.origin_of[episode.id] = replace(origin, split="ood", simulated=False)
            elif origin.split == "ood" and not origin.simulated:
                self.origin_of[episode.id] = replace(origin, split=None)

    def divide(self) -> None:
        logs, settings = self.logs, self.settings
        if settings.ood_field:
            self._hold_out_by_field()
        identities = [identify(one, self.origin_of.pop(one.id)) for one in logs.episodes]
        logs.noted["repeated_episodes"] = len(identities) - len({one.whole for one in identities})
        identities, logs.noted["prefixes_of_longer_episodes"] = join_prefixes(identities)
        fields = self.origins.task_fields or self.origins.conversation_fields
        logs.group_field = ", ".join(fields) or None
        absent = sorted({*self.absent, *self.origin_of.values()}, key=repr)
        places = assign(identities, absent, settings, self.lost_openings)
        kept: list[Episode] = []
        groups: list[str] = []
        sizes: Counter[str] = Counter()
        for episode, (split, group, reason) in zip(logs.episodes, places, strict=True):
            if reason:
                self._drop(reason)
            elif sizes[split] == settings.episodes_for(split):
                self._drop("beyond_limit")
            else:
                sizes[split] += 1
                kept.append(replace(episode, split=split))
                groups.append(self.origins.distinct(group))
        if logs.dropped_episodes["task_in_other_split"] and not sizes["train"]:
            raise InputError(_ALL_HELD_OUT)
        # Lost runs are known by the task that they name, so the other groups are filled in after.
        logs.episodes = [replace(e, group=group) for e, group in zip(kept, groups, strict=True)]
        notice(
            f"Splitting by {logs.group_field or 'opening, since no field names the task'}: "
            f"{len(set(groups) - {''}) + groups.count(''):,} tasks. --group-field names another."
        )
        lost = self.requests.lost
        logs.failed_pairs = lost.pairs(kept, settings.failed_pairs)
        if settings.failed_pairs == "same_state" and self.origins.task_fields:
            more = len(lost.pairs(kept, "same_calls")) - len(logs.failed_pairs)
            if more:
                notice(
                    f"--set failed_pairs=same_calls would add {more:,} pairs, where a won and a "
                    "lost try had made the same calls, but in other words."
                )


def is_request(draft: Draft) -> bool:
    return not draft.fields.keys().isdisjoint(("request", "response"))


def _is_used(key: str) -> bool:
    is_outcome = all(kind_of(key))
    return folded(key) in _USED or is_origin(key) or is_mark(key) or is_outcome


def _whole(text: str, counted: bool = True) -> str:
    """Half of a surrogate pair, as a logger leaves when it cuts an emoji, has no UTF-8 form."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def mended(draft: Draft, name: str, mend: Callable[..., str] = _whole) -> Episode:
    steps = tuple(
        replace(
            step,
            observation=mend(step.observation),
            action=mend(step.action),
            admissible=step.admissible and tuple(map(mend, step.admissible)),
            results=tuple(mend(result, counted=False) for result in step.results),
            thought=mend(step.thought),
            said=mend(step.said),
        )
        for step in draft.steps
    )
    goal = mend(draft.goal, counted=draft.goal != draft.steps[0].observation)
    # Every episode of a log repeats its system prompt and tools, which can be long.
    system, tools = sys.intern(mend(draft.system)), draft.tools and sys.intern(mend(draft.tools))
    return Episode(name, "train", goal, steps, system=system, tools=tools)


def _why_empty(logs: Logs, settings: PairSettings) -> str:
    dropped = +logs.dropped_episodes
    remedies = {
        "alfred_plan": _ABOUT_ALFRED,
        "failed": "Add successful episodes, or accept lower scores with --set min_score=N.",
        "unscored": "An episode whose outcome is null is no success, where others have one.",
        "marked_not_to_learn": "Remove the marks from the records to learn.",
        "too_long": "Raise the limit with --set max_step_chars=N.",
        "broken": f"The first broken one is {''.join(logs.broken[:1])}.",
        "nothing_to_learn": "Their replies were all cut off or refused.",
        "no_action": "An episode needs at least one reply or action of the agent.",
    }
    counts = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items()) or "it is empty"
    remedy = (
        " ".join(remedies[reason] for reason in dropped if reason in remedies)
        or "Name a log that has episodes."
    )
    return f"{', '.join(settings.sources)} has no usable episode ({counts}). {remedy}"
