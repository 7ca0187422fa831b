"""Reads every source into episodes with ids and splits, and counts all that is left out."""

import re
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from act.data.records import Episode
from act.data.sources.decoding import BrokenRecord
from act.data.sources.reader import Reader
from act.errors import InputError
from act.runtime.console import notice
from act_data_builders.logs.draft import Draft, first_of
from act_data_builders.logs.formats import ALFRED, Record, find_records, read_record
from act_data_builders.logs.outcomes import judge
from act_data_builders.logs.splits import assign, held_out_values, identify, join_prefixes
from act_data_builders.logs.steps import named_split
from act_data_builders.settings import PairSettings

_PLACES_LISTED = 20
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


def read_logs(settings: PairSettings) -> Logs:
    """Every usable episode of `settings.sources`. Raises `InputError` if there is none."""
    reader = _Reader(settings)
    for source in dict.fromkeys(settings.sources):
        reader.read(source)
    logs = reader.logs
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

    def read(self, source: str) -> None:
        logs = self.logs
        formats = logs.formats[source] = Counter()
        start, only_talk = len(logs.episodes), []
        reader = Reader(self.settings.max_line_bytes, self.settings.max_file_bytes)
        for item in reader.read(source):
            for record in find_records(item):
                self.records += 1
                try:
                    if isinstance(record.fields, BrokenRecord):
                        raise record.fields
                    draft = read_record(record.fields)
                    kept = self._add(draft, record.fields, record.where)
                except BrokenRecord as error:
                    self._skip(record, error)
                    continue
                formats[draft.format + ("" if draft.tools is None else " with tool calls")] += 1
                if kept and draft.only_talk:
                    only_talk.append(len(logs.episodes) - 1)
        # An agent with tools sometimes needs none, and must not learn action tags from that.
        if any(episode.tools is not None for episode in logs.episodes[start:]):
            for index in only_talk:
                logs.episodes[index] = replace(logs.episodes[index], tools="[]")
        found = ", ".join(f"{name} ({count:,})" for name, count in formats.most_common())
        notice(f"Recognised in {source}: {found or 'no episodes'}")

    def _skip(self, record: Record, error: BrokenRecord) -> None:
        if not self.settings.skip_broken:
            raise InputError(
                f"{record.where}: {error}. Correct it, or pass --skip-broken to leave out and "
                "count such records."
            ) from None
        self.logs.dropped_episodes["broken"] += 1
        if len(self.logs.broken) < _PLACES_LISTED:
            self.logs.broken.append(f"{record.where}: {error}")

    def _add(self, draft: Draft, fields: Mapping[str, Any], where: str) -> bool:
        logs, settings = self.logs, self.settings
        success, score = judge(draft.outcome or fields, settings.min_score, where)
        if draft.format == ALFRED:
            return self._drop("alfred_plan")
        if success is False:
            return self._drop("failed")
        if not draft.steps:
            return self._drop("no_action")
        task = draft.task or str(fields.get("task_type") or "")
        if settings.ood_field:
            task = _field_value({"task": task or None, **fields}, settings.ood_field)
        if self._has_long_step(draft, where) and settings.drop_too_long:
            return self._drop("too_long")
        logs.left_out.update(draft.left_out)
        logs.noted["episodes_without_outcome"] += success is None
        mend = self._mend
        name = self._name(first_of(fields, "id", "episode_id", "item_id", "idx"))
        steps = tuple(
            replace(
                step,
                observation=mend(step.observation),
                action=mend(step.action),
                admissible=step.admissible and tuple(map(mend, step.admissible)),
                results=tuple(mend(result, counted=False) for result in step.results),
            )
            for step in draft.steps
        )
        goal = mend(draft.goal, counted=draft.goal != draft.steps[0].observation)
        # Every episode of a log repeats its system prompt and tools, which can be long.
        system, tools = (
            sys.intern(mend(draft.system)),
            draft.tools and sys.intern(mend(draft.tools)),
        )
        logs.episodes.append(
            Episode(name, "train", goal, steps, mend(task), system, score, tools=tools)
        )
        self.declared[name] = named_split(fields)
        if draft.rejected:
            logs.rejected[name] = draft.rejected[0], mend(draft.rejected[1])
        return True

    def _drop(self, reason: str) -> bool:
        self.logs.dropped_episodes[reason] += 1
        return False

    def _mend(self, text: str, counted: bool = True) -> str:
        """Half of a surrogate pair, as a logger leaves when it cuts an emoji, has no UTF-8 form."""
        if text.isascii():
            return text
        text, count = _SURROGATE.subn("\ufffd", text)
        self.logs.noted["lone_surrogates_replaced"] += count * counted
        return text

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


def _field_value(fields: Mapping[str, Any], name: str) -> str:
    """A field of the record or of its `metadata`. Dots lead into nested objects."""
    for value in (fields, fields.get("metadata")):
        for key in [name] if isinstance(value, dict) and name in value else name.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None and not isinstance(value, dict | list):
            return str(value).lower() if isinstance(value, bool) else str(value)
    known = ", ".join(key for key in sorted(fields)[:12] if fields[key] is not None)
    raise BrokenRecord(
        f"--ood-field {name} names no single value of this episode, which has {known}"
    )


def _why_empty(logs: Logs, settings: PairSettings) -> str:
    dropped = +logs.dropped_episodes
    remedies = {
        "alfred_plan": _ABOUT_ALFRED,
        "failed": "Add successful episodes, or accept lower scores with --set min_score=N.",
        "too_long": "Raise the limit with --set max_step_chars=N.",
        "broken": f"The first broken one is {''.join(logs.broken[:1])}.",
        "no_action": "An episode needs at least one reply or action of the agent.",
    }
    counts = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items()) or "it is empty"
    remedy = " ".join(remedies[reason] for reason in dropped) or "Name a log that has episodes."
    return f"{', '.join(settings.sources)} has no usable episode ({counts}). {remedy}"
