"""Every episode of a log, won or lost, by its place in the log."""

from collections import Counter
from dataclasses import replace

from act.data.records import Episode
from act.data.sources.decoding import BrokenRecord
from act.errors import InputError
from act.runtime.console import notice
from act_data_builders.logs.collect import mended
from act_data_builders.logs.forks import merge_requests
from act_data_builders.logs.formats import read_record
from act_data_builders.logs.records import records_in, tools_in
from act_data_builders.settings import PairSettings


def every_episode(settings: PairSettings) -> dict[int, Episode]:
    """A record that is skipped, or has no action, keeps its number, and is counted in a notice."""
    (source,), tools = settings.sources, tools_in(settings)
    whole = set()
    episodes, only_talk, left_out = {}, [], Counter[str]()
    for number, record in enumerate(records_in(source, settings, Counter())):
        try:
            if isinstance(record.fields, BrokenRecord):
                raise record.fields
            draft = read_record(record.fields, tools, settings.role_values)
        except BrokenRecord as error:
            if not settings.skip_broken:
                raise InputError(
                    f"{record.where}: {error}. Correct it, or add --set skip_broken=true."
                ) from None
            left_out["are broken"] += 1
            continue
        if draft.steps:
            episodes[number] = mended(draft, str(number))
            if draft.fields.keys().isdisjoint(("request", "response")):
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
    return dict(sorted(merged.items()))
