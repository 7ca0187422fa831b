"""Divides logged episodes into splits, so that no held-out episode has a twin in training."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from act.data.records import SPLITS, Episode, Split, normalise
from act.errors import InputError
from act_data_builders.settings import PairSettings

_OOD_SHARE = 0.2
_HASH_BYTES = 16
# A split gets its first group of episodes from this many, and its second from twice as many.
_GROUPS_NEEDED: dict[Split, int] = {"id": 3, "dev": 6}


@dataclass(frozen=True, slots=True)
class Identity:
    """Hashes of an episode's opening, of all of it and, end to end, of each shorter prefix."""

    opening: bytes
    whole: bytes
    prefixes: bytes
    declared: Split | None
    task: str = ""


def identify(episode: Episode, declared: Split | None) -> Identity:
    """`declared` is the split that the episode must go to."""
    digest = hashlib.sha256(json.dumps([episode.goal, episode.steps[0].observation]).encode())
    opening, running = digest.digest(), []
    for step in episode.steps:
        digest.update(repr((step.observation, normalise(step.action))).encode())
        running.append(digest.digest()[:_HASH_BYTES])
    return Identity(opening, running.pop(), b"".join(running), declared, episode.group)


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


def assign(identities: Sequence[Identity], settings: PairSettings) -> list[Split | None]:
    """Each episode's split, or None for one whose twin is bound to a different split."""
    bound: dict[bytes, Split] = {}
    for split in SPLITS[1:]:
        bound |= {one.whole: split for one in identities if one.declared == split}
    # A try at a task that the log holds out must not be drawn for training.
    held = {one.task: bound[one.whole] for one in identities if one.task and one.whole in bound}
    follows = (one for one in identities if not one.declared and held.get(one.task, "ood") != "ood")
    bound = {one.whole: held[one.task] for one in follows} | bound
    named = set(bound.values())
    free = [one for one in identities if one.whole not in bound]
    group_of = _groups(free, settings.held_out_share)
    in_train = {group_of[one.whole] for one in free if one.declared == "train"}
    waiting = sorted(set(group_of.values()), key=lambda group: _rank(group, settings.seed))
    drawn: dict[bytes, Split] = {}
    for split, needed in _GROUPS_NEEDED.items():
        # A log's own training episodes are drawn on only for a split that the log lacks.
        pool = [group for group in waiting if not (split in named and group in in_train)]
        count = max(round(settings.held_out_share * len(pool)), min(2, len(pool) // needed))
        if settings.held_out_share:
            drawn |= dict.fromkeys([group for group in pool if group not in drawn][:count], split)

    def split_of(one: Identity) -> Split | None:
        if (split := bound.get(one.whole)) is None:
            return drawn.get(group_of[one.whole], "train")
        return split if one.declared == split or (split != "ood" and not one.declared) else None

    return [split_of(one) for one in identities]


def _groups(identities: Sequence[Identity], share: float) -> dict[bytes, bytes]:
    """Attempts at one task stay together, unless their opening is as common as a greeting."""
    openings = {one.whole: one.opening for one in identities}
    attempts = Counter(openings.values())
    most = max(1, share * len(openings))
    groups = {
        whole: start if attempts[start] <= most else whole for whole, start in openings.items()
    }
    # An episode or an opening that two tasks share joins them.
    joined: dict[bytes, bytes] = {}

    def root(key: bytes) -> bytes:
        while (parent := joined.get(key, key)) != key:
            joined[key] = key = joined.get(parent, parent)
        return key

    for one in identities:
        if one.task:
            for alike in (b"twin " + one.whole, groups[one.whole]):
                first, second = sorted([root(b"task " + one.task.encode()), root(alike)])
                joined[second] = first
    return groups | {one.whole: root(b"twin " + one.whole) for one in identities if one.task}


def _rank(key: bytes, seed: int) -> bytes:
    return hashlib.sha256(f"{seed}/".encode() + key).digest()
