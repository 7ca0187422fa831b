"""Reads every source into episodes with ids and splits, and counts all that is left out."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from act.data.conversations.draft import Draft, Record, first_of
from act.data.conversations.outcomes import (
    FLAGS,
    MARKS,
    SCORES,
    STATUSES,
    is_to_be_learnt,
    judge,
    with_metadata,
)
from act.data.records import Episode, Pair
from act.data.sources.decoding import BrokenRecord
from act.data.sources.fields import UnknownValue, folded, nested
from act.errors import InputError
from act.runtime.console import notice
from act_data_builders.logs.adapters.lines import CONVERSATION_KEYS
from act_data_builders.logs.forks import LostRuns, merge_requests
from act_data_builders.logs.formats import ALFRED, CHATS, read_record
from act_data_builders.logs.records import records_in, tools_in
from act_data_builders.logs.splits import assign, held_out_values, identify, join_prefixes
from act_data_builders.logs.steps import named_split
from act_data_builders.settings import PairSettings

_PLACES_LISTED = 20
_IDS = ("id", "episode_id", "item_id", "idx")
_TASK_KEYS = (
    "task_id",
    "taskid",
    "instance_id",
    "problem_id",
    "question_id",
    "scenario_id",
    "task.id",
)
# With fewer tasks than this, a split by task would hold nothing out.
_FEWEST_GROUPS = 3
_USED = {*_IDS, *_TASK_KEYS, *CHATS, *FLAGS, *SCORES, *STATUSES, *MARKS, *CONVERSATION_KEYS}
_USED |= {"tools", "functions", "system", "system_prompt", "split", "fold", "task_type", "metadata"}
_USED |= {"steps", "goal", "instruction", "prompt", "chosen", "rejected", "request", "response"}
_USED |= {"transcript", "text", "input", "output", "contents", "content", "attributes", "choices"}
_SURROGATE = re.compile("[\ud800-\udfff]")
_ABOUT_ALFRED = (
    "ALFRED's traj_data.json files are plans for a 3-D simulator, with no text observations or "
    "text commands, so they cannot make pairs. Play their text games with --env alfworld."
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


def read_logs(settings: PairSettings) -> Logs:
    """Every usable episode of `settings.sources`. Raises `InputError` if there is none."""
    reader = _Reader(settings)
    for source in dict.fromkeys(settings.sources):
        reader.read(source)
    logs = reader.logs
    reader.require_known_values()
    reader.merge()
    if not logs.episodes:
        raise InputError(_why_empty(logs, settings))
    if logs.dropped_episodes["alfred_plan"]:
        notice(_ABOUT_ALFRED)
    reader.divide()
    return logs


class _Reader:
    def __init__(self, settings: PairSettings) -> None:
        self.settings = settings
        self.logs = Logs()
        self.declared: dict[str, Any] = {}
        self.names: Counter[str] = Counter()
        self.records = 0
        self.tools, self.lost = tools_in(settings), LostRuns()
        self.unknown: list[tuple[str, UnknownValue]] = []
        self.group_fields: Counter[str] = Counter()
        self.without_outcome: set[str] = set()
        self.whole: set[str] = set()
        """Episodes that are never a request of a longer conversation."""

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
                kept = self._add(draft, draft.fields, record.where)
            except BrokenRecord as error:
                self._skip(record, error)
                continue
            formats[draft.format + ("" if draft.tools is None else " with tool calls")] += 1
            if (
                draft.outcome is None
                and draft.format != "act episodes"
                and len(keys) < _PLACES_LISTED
            ):
                keys |= {folded(key)[:40] for key in record.fields} - _USED
            if kept and draft.only_talk:
                only_talk.append(len(logs.episodes) - 1)
        # An agent with tools sometimes needs none, and must not learn action tags from that.
        if any(episode.tools is not None for episode in logs.episodes[start:]):
            for index in only_talk:
                logs.episodes[index] = replace(logs.episodes[index], tools="[]")
        found = ", ".join(f"{name} ({count:,})" for name, count in formats.most_common())
        notice(f"Recognised in {source}: {found or 'no episodes'}")
        named = self.settings.group_field, self.settings.ood_field
        if unused := sorted(keys - {folded(name).partition(".")[0] for name in named}):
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
        """A log with a line for each request holds every start of each conversation."""
        logs, unsure = self.logs, self.without_outcome
        begun = {e.id for e in logs.episodes if e.id in unsure and self.lost.begin_with(e)}
        episodes = [episode for episode in logs.episodes if episode.id not in begun]
        logs.episodes = merge_requests(episodes, self.whole)
        logs.dropped_episodes += Counter(
            start_of_a_failed_episode=len(begun), merged_requests=len(episodes) - len(logs.episodes)
        )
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

    def _add(self, draft: Draft, fields: Mapping[str, Any], where: str) -> bool:
        logs, settings = self.logs, self.settings
        success, score = judge(
            draft.outcome or fields, settings.min_score, where, settings.outcome_values
        )
        if draft.format == ALFRED:
            return self._drop("alfred_plan")
        fields = with_metadata(fields)
        split = named_split(fields, settings.split_values)
        if success is False:
            if draft.steps:
                self.lost.add(self._episode(draft, "", "", score))
            return self._drop("failed")
        if not is_to_be_learnt(fields):
            return self._drop("marked_not_to_learn")
        if not draft.steps:
            return self._drop("no_action")
        task = draft.task or str(fields.get("task_type") or "")
        if settings.ood_field:
            task = _field_value({"task": task or None, **fields}, settings.ood_field, "--ood-field")
        if self._has_long_step(draft, where) and settings.drop_too_long:
            return self._drop("too_long")
        episode = self._episode(draft, self._name(first_of(fields, *_IDS)), task, score)
        logs.left_out.update(draft.left_out)
        logs.episodes.append(episode)
        self.declared[episode.id] = split
        if success is None:
            self.without_outcome.add(episode.id)
        if draft.rejected:
            logs.rejected[episode.id] = draft.rejected[0], self._mend(draft.rejected[1])
        # A record that is no request, and says how it ended or where it belongs, is complete.
        is_judged = (success or split) and fields.keys().isdisjoint(("request", "response"))
        if draft.rejected or is_judged or draft.format in ("act episodes", "lists of steps"):
            self.whole.add(episode.id)
        return True

    def _group(self, draft: Draft) -> str:
        name = self.settings.group_field
        if name is None:
            keys = ("group",) if draft.format == "act episodes" else _TASK_KEYS
            name = next((key for key in keys if _single(draft.fields, key)), None)
        if name is None:
            return ""
        self.group_fields[name] += 1
        return self._mend(_field_value(draft.fields, name, "--group-field"))

    def _episode(self, draft: Draft, name: str, task: str, score: float) -> Episode:
        episode = mended(draft, name, self._mend)
        return replace(episode, task=self._mend(task), score=score, group=self._group(draft))

    def _drop(self, reason: str) -> bool:
        self.logs.dropped_episodes[reason] += 1
        return False

    def _mend(self, text: str, counted: bool = True) -> str:
        whole = _whole(text)
        if counted and whole is not text:
            self.logs.noted["lone_surrogates_replaced"] += len(_SURROGATE.findall(text))
        return whole

    def _name(self, given: Any) -> str:
        name = stem = f"log-{self.records}" if given in (None, "") else self._mend(str(given))
        self.logs.noted["ids_renamed"] += name in self.declared
        while name in self.declared:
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

    def divide(self) -> None:
        logs, settings = self.logs, self.settings
        if settings.ood_field:
            logs.ood_values = held_out_values({e.task for e in logs.episodes}, settings)
            held_out = set(logs.ood_values)
            for episode in logs.episodes:
                if episode.task in held_out:
                    self.declared[episode.id] = "ood"
                elif self.declared[episode.id] == "ood":
                    self.declared[episode.id] = None
        identities = [identify(episode, self.declared[episode.id]) for episode in logs.episodes]
        logs.noted["repeated_episodes"] = len(identities) - len({one.whole for one in identities})
        identities, logs.noted["prefixes_of_longer_episodes"] = join_prefixes(identities)
        groups = {episode.group for episode in logs.episodes} - {""}
        if settings.group_field or len(groups) >= _FEWEST_GROUPS:
            logs.group_field = ", ".join(self.group_fields)
            notice(f"Splitting by task: {len(groups):,} values of {logs.group_field}.")
        else:
            identities = [replace(one, task="") for one in identities]
            why = f"only {len(groups)} tasks are named" if groups else "no field names the task"
            notice(f"Splitting by episode, since {why}. --group-field names one that does.")
        kept: list[Episode] = []
        sizes: Counter[str] = Counter()
        for episode, split in zip(logs.episodes, assign(identities, settings), strict=True):
            if split is None:
                self._drop("twin_in_other_split")
            elif sizes[split] == settings.episodes_for(split):
                self._drop("beyond_limit")
            else:
                sizes[split] += 1
                kept.append(replace(episode, split=split))
        logs.episodes = kept
        logs.failed_pairs = self.lost.pairs(kept, settings.failed_pairs)
        if settings.failed_pairs == "same_state" and logs.group_field:
            more = len(self.lost.pairs(kept, "same_calls")) - len(logs.failed_pairs)
            if more:
                notice(
                    f"--set failed_pairs=same_calls would add {more:,} pairs, where a won and a "
                    "lost try had made the same calls, but in other words."
                )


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


def _single(fields: Mapping[str, Any], name: str) -> str | None:
    """A field of the record, or of its `metadata` or `info`. Dots lead into nested objects."""
    for holder in (fields, fields.get("metadata"), fields.get("info")):
        value = nested(holder, name) if holder else None
        if value is not None and not isinstance(value, dict | list):
            return str(value).lower() if isinstance(value, bool) else str(value).strip()
    return None


def _field_value(fields: Mapping[str, Any], name: str, flag: str) -> str:
    if (value := _single(fields, name)) is not None:
        return value
    known = ", ".join(key for key in sorted(fields)[:12] if fields[key] is not None)
    raise BrokenRecord(f"{flag} {name} names no single value of this episode, which has {known}")


def _why_empty(logs: Logs, settings: PairSettings) -> str:
    dropped = +logs.dropped_episodes
    remedies = {
        "alfred_plan": _ABOUT_ALFRED,
        "failed": "Add successful episodes, or accept lower scores with --set min_score=N.",
        "marked_not_to_learn": "Remove the marks from the records to learn.",
        "too_long": "Raise the limit with --set max_step_chars=N.",
        "broken": f"The first broken one is {''.join(logs.broken[:1])}.",
        "no_action": "An episode needs at least one reply or action of the agent.",
    }
    counts = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items()) or "it is empty"
    remedy = (
        " ".join(remedies[reason] for reason in dropped if reason in remedies)
        or "Name a log that has episodes."
    )
    return f"{', '.join(settings.sources)} has no usable episode ({counts}). {remedy}"
