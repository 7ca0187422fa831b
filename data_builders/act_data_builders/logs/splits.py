"""Divides logged episodes into splits, so that no task or conversation lies in two."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple, TypeVar

from act.data.records import SPLITS, Episode, Split, normalise
from act.errors import InputError
from act_data_builders.logs.origins import Origin
from act_data_builders.settings import PairSettings

K = TypeVar("K", bound=Hashable)

_OOD_SHARE = 0.2
_HASH_BYTES = 16
# A split gets its first group of episodes from this many, and its second from twice as many.
_GROUPS_NEEDED: dict[Split, int] = {"id": 3, "dev": 6}
COMMON = 0.1
"""What more than this share of a log has in common may be too general to mark a task."""
_GREETING = re.compile(r"\W*([^\W\d]+\b\W*){0,3}")
# A group is ranked by its least key, and a key with this prefix is never that.
_LINK = b"\xff" * _HASH_BYTES


@dataclass(frozen=True, slots=True)
class Identity:
    """Hashes of an episode's opening, of all of it and, end to end, of each shorter prefix."""

    opening: bytes
    whole: bytes
    prefixes: bytes
    origin: Origin
    greets: bool


class Place(NamedTuple):
    """An episode's split and task, or else why it has to be left out."""

    split: Split
    group: str
    left_out: str = ""


def opening_of(episode: Episode) -> bytes:
    return hashlib.sha256(
        json.dumps([episode.goal, episode.steps[0].observation]).encode()
    ).digest()


def identify(episode: Episode, origin: Origin | None) -> Identity:
    first = episode.goal, episode.steps[0].observation
    digest = hashlib.sha256(json.dumps(first).encode())
    opening, running = digest.digest(), []
    for step in episode.steps:
        digest.update(repr((step.observation, normalise(step.action))).encode())
        running.append(digest.digest()[:_HASH_BYTES])
    greets = all(len(text) < 40 and _GREETING.fullmatch(text) for text in first)
    return Identity(opening, running.pop(), b"".join(running), origin or Origin(), greets)


def join_prefixes(identities: Sequence[Identity]) -> tuple[list[Identity], int]:
    """Makes an episode that only begins another its twin, and counts them.

    Ready-made pairs often hold several prefixes of one conversation.
    """
    wholes = {one.whole for one in identities}
    longer: dict[bytes, bytes] = {}
    for one in sorted(identities, key=lambda one: (len(one.prefixes), one.whole)):
        starts = range(0, len(one.prefixes), _HASH_BYTES)
        prefixes = (one.prefixes[start : start + _HASH_BYTES] for start in starts)
        longer |= {prefix: one.whole for prefix in prefixes if prefix in wholes}
    joined = [replace(one, whole=longer.get(one.whole, one.whole)) for one in identities]
    return joined, sum(one.whole in longer for one in identities)


def held_out_values(values: set[str], settings: PairSettings) -> list[str]:
    """The values of `ood_field` that make up the `ood` split."""
    listing = ", ".join(repr(value[:40]) for value in sorted(values)[:10])
    if unknown := sorted(set(settings.ood_values) - values):
        raise InputError(
            f"No episode that was kept has {settings.ood_field} = {unknown[0]!r}. Choose "
            f"ood_values from: {listing}."
        )
    drawn = sorted(values, key=lambda value: _rank(value.encode(), settings.seed))
    chosen = set(settings.ood_values or drawn[: max(1, round(_OOD_SHARE * len(values)))])
    if chosen == values:
        raise InputError(
            f"Holding out {settings.ood_field} = {listing} leaves nothing to train on. Choose a "
            "field with more values, name fewer ood_values, or leave out --ood-field."
        )
    return sorted(chosen)


def assign(
    identities: Sequence[Identity],
    absent: Iterable[Origin],
    settings: PairSettings,
    lost: Counter[bytes],
) -> list[Place]:
    """Places each episode.

    `absent` are the origins of the records that were left out, and `lost` counts the openings of
    those that failed.

    Episodes are *tied* by the task and conversations that they name, and *alike* if they are
    twins or open in the same words. Where ties cross splits, the most held-out one keeps its
    episodes. Likeness guides only the episodes that have no split, or no task, of their own.
    """
    origins = _without_shared_ids([*(one.origin for one in identities), *absent])
    identities = [replace(one, origin=o) for one, o in zip(identities, origins, strict=False)]
    trusted = _names_tasks([one.origin for one in identities])
    tied, alike = _groups(identities, origins, trusted, lost)
    declared = [origin.split for origin in origins]
    of_tied, of_alike = _most_held_out(tied, declared), _most_held_out(alike, declared)
    free = {g for g in alike[: len(identities)] if of_alike.get(g, "train") == "train"}
    drawn = _drawn(free, set(of_alike), set(declared[: len(identities)]), settings)
    splits = [
        drawn.get(like) or of_tied.get(tie) or of_alike.get(like, "train")
        for _, tie, like in zip(identities, tied, alike, strict=False)
    ]

    def is_displaced(origin: Origin, split: Split, group: bytes) -> bool:
        if split == "ood" and settings.ood_field:
            return origin.split != "ood"
        return origin.split not in (None, split) and group not in drawn

    displaced = list(map(is_displaced, origins, splits, alike))
    staying = [
        (one, s) for one, s, out in zip(identities, splits, displaced, strict=True) if not out
    ]
    homes = _homes(staying)
    places = []
    names = _names(origins, tied, alike, splits, trusted)
    for one, split, name, out in zip(identities, splits, names, displaced, strict=True):
        has_twin = one.whole in homes and (out or split not in homes[one.whole])
        reason = "twin_in_other_split" if has_twin else "task_in_other_split" * out
        places.append(Place(split, name, reason))
    return places


def _without_shared_ids(origins: list[Origin]) -> list[Origin]:
    """A `session_id` that many of a log's tasks share names a batch, and not a conversation."""
    tasks = defaultdict(set)
    for origin in (origin for origin in origins if origin.task):
        for conversation in origin.conversations:
            tasks[conversation].add(origin.task)
    most = max(2, COMMON * len({origin.task for origin in origins}))
    shared = {conversation for conversation, named in tasks.items() if len(named) > most}
    return [
        one
        if shared.isdisjoint(one.conversations)
        else replace(one, conversations=tuple(c for c in one.conversations if c not in shared))
        for one in origins
    ]


def _names_tasks(origins: Sequence[Origin]) -> bool:
    """Ids that seldom come twice may be those of tries, so only the text tells their tasks."""
    tries = Counter(origin.task for origin in origins if origin.task and not origin.follows)
    return any(origin.sure for origin in origins) or median(tries.values() or [0]) > 1


def _groups(
    identities: Sequence[Identity], origins: Sequence[Origin], trusted: bool, lost: Counter[bytes]
) -> tuple[list[bytes], list[bytes]]:
    """For each origin, the group that it is tied to, and the larger one of all that are alike."""
    parents: dict[bytes, bytes] = {}

    def root(key: bytes) -> bytes:
        while (parent := parents.get(key, key)) != key:
            parents[key] = key = parents.get(parent, parent)
        return key

    def join(*keys: bytes) -> None:
        roots = set(map(root, keys))
        parents.update(dict.fromkeys(roots, min(roots)))

    own = [_LINK + b"record %d" % number for number in range(len(origins))]
    for key, origin in zip(own, origins, strict=True):
        links = (_LINK + ascii(one).encode() for one in origin.conversations)
        join(key, *links, *[b"task " + origin.task.encode()] * bool(origin.task))
    tied = list(map(root, own))
    # Only a conversation's start tells its task. Its later parts often begin with a mere "Yes".
    starts: dict[object, tuple[bytes, Identity]] = {}
    for key, one in zip(own, identities, strict=False):
        if not one.origin.follows:
            starts.setdefault((one.origin.task, one.origin.conversations or key), (key, one))
    frequent, general = _common_openings([one for _, one in starts.values()], lost)
    for key, one in starts.values():
        is_common = one.opening in (frequent if one.origin.task and trusted else general)
        join(key, _LINK + one.whole, one.whole if is_common else one.opening)
    return tied, list(map(root, own))


def _common_openings(
    identities: Sequence[Identity], lost: Counter[bytes]
) -> tuple[set[bytes], set[bytes]]:
    """The frequent openings, and those of them that are not one of a few much-tried tasks.

    Such an opening is a mere greeting, or else it is that of most tries, won or lost.
    """
    tries = Counter({one.whole: one.opening for one in identities}.values())
    frequent = {one for one, count in tries.items() if count > max(1, COMMON * tries.total())}
    general = {one.opening for one in identities if one.greets} & frequent
    tries += lost
    for opening in frequent:
        others = [count for one, count in tries.items() if one != opening]
        if tries[opening] > max(sum(others), 3 * median(others or [0])):
            general.add(opening)
    return frequent, general


def _most_held_out(keys: Iterable[K], splits: Iterable[Split | None]) -> dict[K, Split]:
    named = [(key, split) for key, split in zip(keys, splits, strict=True) if split]
    return dict(sorted(named, key=lambda one: SPLITS.index(one[1])))


def _drawn(
    groups: set[bytes], bound: set[bytes], named: set[Split | None], settings: PairSettings
) -> dict[bytes, Split]:
    """Groups that are `bound` to `train` are drawn on only for a split that is not `named`."""
    waiting = sorted(groups, key=lambda group: _rank(group, settings.seed))
    drawn: dict[bytes, Split] = {}
    for split, needed in _GROUPS_NEEDED.items() if settings.held_out_share else ():
        pool = [group for group in waiting if not (split in named and group in bound)]
        count = max(round(settings.held_out_share * len(pool)), min(2, len(pool) // needed))
        drawn |= dict.fromkeys([group for group in pool if group not in drawn][:count], split)
    return drawn


def _homes(placed: Sequence[tuple[Identity, Split]]) -> dict[bytes, set[Split]]:
    """Where copies of each episode may lie. A simulator's tasks can be alike, and keep theirs."""
    simulated: dict[bytes, set[Split]] = defaultdict(set)
    for one, split in placed:
        if one.origin.simulated:
            simulated[one.whole].add(split)
    best = _most_held_out((one.whole for one, _ in placed), (split for _, split in placed))
    return {whole: {split} for whole, split in best.items()} | simulated


def _names(
    origins: Sequence[Origin],
    tied: list[bytes],
    alike: list[bytes],
    splits: list[Split],
    trusted: bool,
) -> list[str]:
    """Each episode's task: its own, its relatives', a conversation's id, or else a hash.

    Unless the log's ids are `trusted`, all that are alike get one name, even across splits.
    """
    tasks = {tie: origin.task for tie, origin in zip(tied, origins, strict=True) if origin.task}
    named = [o.task or tasks.get(tie, "") for o, tie in zip(origins, tied, strict=True)]
    groups = [
        (like, split if trusted else None) for like, split in zip(alike, splits, strict=False)
    ]
    offered: dict[tuple[bytes, Split | None], list[tuple[bool, bool, str]]] = defaultdict(list)
    for group, task, origin in zip(groups, named, origins, strict=False):
        name = task or next((name for kind, name in origin.conversations if kind), "")
        offered[group].append((not task, not name or origin.follows, name))
    shared = {
        group: min(offers)[2] or hashlib.sha256(group[0]).hexdigest()[:12] * (len(offers) > 1)
        for group, offers in offered.items()
    }
    return [
        task if task and trusted else shared[group]
        for task, group in zip(named, groups, strict=False)
    ]


def _rank(key: bytes, seed: int) -> bytes:
    return hashlib.sha256(f"{seed}/".encode() + key).digest()
