"""Every episode of a log, won or lost, by its place in the log."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from act.data.conversations import proposed
from act.data.conversations.draft import Draft, first_of
from act.data.conversations.outcomes import has_outcome
from act.data.records import Episode
from act.data.sources.decoding import BrokenRecord
from act.errors import InputError
from act.runtime.console import notice
from act_data_builders.logs.collect import is_request, mended
from act_data_builders.logs.forks import merge_requests
from act_data_builders.logs.formats import read_record
from act_data_builders.logs.origins import IDS, Origins
from act_data_builders.logs.records import records_in, tools_in
from act_data_builders.settings import PairSettings


def every_episode(settings: PairSettings) -> dict[int, Episode]:
    """A record that is skipped, or has no action, keeps its number, and is counted in a notice."""
    return read_whole(settings)[0]


def read_whole(settings: PairSettings) -> tuple[dict[int, Episode], set[int]]:
    """`every_episode`, and those of them that could as well be a tool agent's."""
    (source,), tools = settings.sources, tools_in(settings)
    whole, origins = set(), Origins(None, {})
    episodes, only_talk, left_out = {}, [], Counter[str]()
    for number, record in enumerate(records_in(source, settings, Counter())):
        try:
            if isinstance(record.fields, BrokenRecord):
                raise record.fields
            draft = _read(record.fields, tools, settings.role_values)
        except BrokenRecord as error:
            if not settings.skip_broken:
                raise InputError(
                    f"{record.where}: {error}. Correct it, or add --set skip_broken=true."
                ) from None
            left_out["are broken"] += 1
            continue
        if draft.steps:
            # Only records of one group are merged.
            origin, own = (
                origins.read(draft),
                None if is_request(draft) else first_of(draft.fields, *IDS),
            )
            group = origin.conversation or ("" if own is None else str(own))
            episodes[number] = replace(mended(draft, str(number)), group=group)
            if _is_complete(draft):
                whole.add(str(number))
            only_talk += [number] * draft.only_talk
        else:
            left_out["have no action"] += 1
    for reason, count in left_out.items():
        notice(f"{count:,} records of {source} {reason}, and are left out.")
    if not episodes:
        raise InputError(f"{source} has no episode with an action.")
    if any(episode.tools is not None for episode in episodes.values()):
        episodes |= {number: replace(episodes[number], tools="[]") for number in only_talk}
    merged = {int(one.id): one for one in merge_requests(list(episodes.values()), whole)}
    if len(merged) < len(episodes):
        notice(f"{len(episodes) - len(merged):,} requests are reviewed within their conversations.")
    return dict(sorted(merged.items())), set(only_talk)


def _read(fields: Mapping[str, Any], tools: str | None, roles: Mapping[str, str]) -> Draft:
    try:
        return read_record(fields, tools, roles)
    except BrokenRecord:
        # An agent's malformed or unanswered call is what a review is for.
        return read_record(proposed.mended(fields), tools, roles)


def _is_complete(draft: Draft) -> bool:
    """A record that is no request, and says how it ended, does not begin another."""
    is_listed = draft.format in ("act episodes", "lists of steps")
    return is_listed or (bool(draft.outcome or has_outcome(draft.fields)) and not is_request(draft))
