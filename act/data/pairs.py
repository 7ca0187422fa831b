"""The pairs folder: expert episodes, the pairs that point at them, and a manifest."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from act.data.records import Episode, Pair, Split, State, Step, normalise
from act.data.tool_calls import parse_calls
from act.errors import InputError
from act.runtime.files import append_jsonl, digest_rows, new_folder, read_records, read_versioned

FORMAT_VERSION = 1
_REBUILD = "Make a pairs folder with `act build-pairs`."
_CORRECT = "Correct that line, or make a new folder with `act build-pairs`."
_EPISODE = TypeAdapter(Episode)
_PAIR = TypeAdapter(Pair)
R = TypeVar("R", Episode, Pair)


@dataclass(frozen=True)
class PairSet:
    folder: Path
    episodes: dict[str, Episode]
    pairs: list[Pair]
    manifest: dict[str, Any]

    @property
    def env(self) -> str | None:
        """The environment that the episodes were played in, if there was one."""
        name: str | None = self.manifest.get("settings", {}).get("env")
        return name

    @property
    def env_options(self) -> dict[str, Any]:
        return dict(self.manifest.get("settings", {}).get("env_options") or {})

    @cached_property
    def digest(self) -> str:
        """A hash of the episodes and pairs, whatever the layout of the files that held them."""
        return digest_rows(_rows(_EPISODE, self.episodes.values()), _rows(_PAIR, self.pairs))

    @cached_property
    def held_out_digest(self) -> str:
        """As `digest`, without `train`, so it stays the same when new alternatives are mined."""
        episodes = (episode for episode in self.episodes.values() if episode.split != "train")
        pairs = (pair for pair in self.pairs if pair.split != "train")
        return digest_rows(_rows(_EPISODE, episodes), _rows(_PAIR, pairs))

    def episodes_in(self, split: Split) -> list[Episode]:
        """The split's episodes, in the order of the environment's tasks."""
        return [episode for episode in self.episodes.values() if episode.split == split]

    def pairs_in(self, split: Split) -> list[Pair]:
        """The split's pairs, by episode and then by step."""
        rank = {name: index for index, name in enumerate(self.episodes)}
        chosen = (pair for pair in self.pairs if pair.split == split)
        return sorted(chosen, key=lambda pair: (rank[pair.episode_id], pair.step))

    def state(self, pair: Pair) -> State:
        return self.episodes[pair.episode_id].state(pair.step)

    def describe(self, pair: Pair) -> dict[str, Any]:
        """The pair with its goal and last observation, for a person to read."""
        episode = self.episodes[pair.episode_id]
        seen = {"goal": episode.goal, "observation": episode.steps[pair.step].observation}
        return {**_PAIR.dump_python(pair), **seen}


def write_pairs(
    folder: Path, episodes: Iterable[Episode], pairs: Iterable[Pair], manifest: Mapping[str, Any]
) -> PairSet:
    """Writes a new folder, whole or not at all. The manifest gains its version and kind."""
    by_id: dict[str, Episode] = {}
    for episode in episodes:
        if by_id.setdefault(episode.id, episode) is not episode:
            raise InputError(f"Two episodes have the id {episode.id!r}. Give each its own.")
    header = {"format_version": FORMAT_VERSION, "kind": "pairs"}
    data = PairSet(folder, by_id, list(pairs), {**header, **manifest})
    for pair in data.pairs:
        if fault := _fault(pair, by_id):
            raise InputError(f"Cannot write {folder}: {fault}. Correct that pair.")
    with new_folder(folder) as partial:
        append_jsonl(partial / "episodes.jsonl", _rows(_EPISODE, by_id.values()))
        append_jsonl(partial / "pairs.jsonl", _rows(_PAIR, data.pairs))
        # On one line, so that it loads as JSON Lines like the other two.
        append_jsonl(partial / "manifest.json", [data.manifest])
    return data


def read_pairs(folder: Path) -> PairSet:
    """Reads and checks a folder. The first fault is an `InputError` with its file and line."""
    if not folder.is_dir():
        raise InputError(f"There is no pairs folder at {folder}. {_REBUILD}")
    manifest = _read_manifest(folder / "manifest.json")
    episodes: dict[str, Episode] = {}
    for where, episode in read_records(folder / "episodes.jsonl", _EPISODE, _REBUILD):
        if episode.id in episodes:
            raise InputError(f"{where}: the id {episode.id!r} is used twice. {_CORRECT}")
        if not episode.steps:
            raise InputError(f"{where}: the episode has no steps. {_CORRECT}")
        if fault := tool_fault(episode.tools, episode.steps):
            raise InputError(f"{where}: {fault}. {_CORRECT}")
        episodes[episode.id] = episode
    if not episodes:
        raise InputError(f"{folder / 'episodes.jsonl'} holds no episodes. {_REBUILD}")
    pairs = []
    for where, pair in read_records(folder / "pairs.jsonl", _PAIR, _REBUILD):
        if fault := _fault(pair, episodes):
            raise InputError(f"{where}: {fault}. {_CORRECT}")
        pairs.append(pair)
    return PairSet(folder, episodes, pairs, manifest)


def tool_fault(tools: str | None, steps: Sequence[Step]) -> str | None:
    """Why no prompt could be built from an episode's tools and results, if that is so."""
    if tools is not None and not _lists_objects(tools):
        return "'tools' must be the JSON text of a list of objects"
    for index, step in enumerate(steps):
        if not step.results:
            continue
        calls = parse_calls(steps[index - 1].action) if index else None
        if len(calls or ()) != len(step.results):
            return f"step {index} must have one of 'results' for each call of the step before"
        if not f"{step.observation}\n".startswith("\n".join(step.results) + "\n"):
            return f"the 'observation' of step {index} must begin with its 'results', one a line"
    return None


@lru_cache(maxsize=64)
def _lists_objects(text: str) -> bool:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _rows(adapter: TypeAdapter[R], records: Iterable[R]) -> Iterator[dict[str, Any]]:
    return (adapter.dump_python(record) for record in records)


def _read_manifest(path: Path) -> dict[str, Any]:
    manifest = read_versioned(path, FORMAT_VERSION, _REBUILD)
    if (kind := manifest.get("kind", "pairs")) != "pairs":
        raise InputError(f"{path} describes a {kind!r} folder, not pairs. {_REBUILD}")
    settings = manifest.get("settings", {})
    if not (
        isinstance(settings, dict)
        and isinstance(settings.get("env"), str | None)
        and isinstance(settings.get("env_options"), dict | None)
    ):
        raise InputError(
            f"{path}: 'settings' must be an object, its 'env' a string and its 'env_options' an "
            "object. Correct the file."
        )
    return manifest


def _fault(pair: Pair, episodes: Mapping[str, Episode]) -> str | None:
    episode = episodes.get(pair.episode_id)
    if episode is None:
        return f"episodes.jsonl has no episode {pair.episode_id!r}"
    if not 0 <= pair.step < len(episode.steps):
        return f"{episode.id!r} has steps 0 to {len(episode.steps) - 1}, and no step {pair.step}"
    if pair.split != episode.split:
        return f"the pair is in {pair.split!r}, but its episode is in {episode.split!r}"
    expert, taken = normalise(pair.expert), episode.steps[pair.step].action
    if pair.expert != taken and expert != normalise(taken):
        return f"'expert' is {pair.expert!r}, but the episode's action is {taken!r}"
    if normalise(pair.alternative) in ("", expert):
        return "'alternative' is empty, or the same as 'expert'"
    return None
