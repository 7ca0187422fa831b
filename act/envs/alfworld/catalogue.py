"""Finds the packages and the game files, and lists the games of each split."""

import os
import re
import zlib
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import chain, zip_longest
from pathlib import Path
from typing import Literal, get_args

from act.data.records import Split
from act.envs.protocol import Task
from act.errors import MissingError, not_installed
from act.runtime.console import notice

TaskType = Literal[
    "pick_and_place_simple",
    "look_at_obj_in_light",
    "pick_clean_then_place_in_recep",
    "pick_heat_then_place_in_recep",
    "pick_cool_then_place_in_recep",
    "pick_two_obj_and_place",
]
TASK_TYPES: tuple[TaskType, ...] = get_args(TaskType)

GAMES, GAME_FILE = "json_2.1.1", "game.tw-pddl"
_FOLDERS = {"train": "train", "dev": "train", "id": "valid_seen", "ood": "valid_unseen"}
_FETCH = "act download alfworld"
_DEV_ONE_IN = 20
# Parsing thousands of game files for one flag would take seconds.
_SOLVABLE = re.compile(rb'"solvable"\s*:\s*true')


def require_packages() -> None:
    for name in ("alfworld", "textworld", "fast_downward"):
        if find_spec(name) is None:
            raise not_installed(
                "ALFWorld's official engine, which compiles for minutes with g++ and make,",
                "alfworld",
            )


def data_root() -> Path:
    """The folder in ALFWORLD_DATA, or else the one that ALFWorld's own tools use."""
    return Path(os.environ.get("ALFWORLD_DATA") or "~/.cache/alfworld").expanduser().absolute()


def find_data() -> Path:
    root = data_root()
    if not any(root.glob(f"{GAMES}/*/*/*/{GAME_FILE}")):
        raise MissingError(
            f"No ALFWorld games under {root / GAMES}. Point ALFWORLD_DATA at the folder that "
            f"holds {GAMES}, or fetch them with: {_FETCH}"
        )
    return root


def list_tasks(root: Path, split: Split, types: Sequence[str]) -> list[Task]:
    """The playable games, with the types taking turns. An id is the path of a game's folder."""
    folder = root / GAMES / _FOLDERS[split]
    columns: dict[str, list[Task]] = {kind: [] for kind in types}
    unplayable = 0
    for game in folder.glob(f"*/*/{GAME_FILE}"):
        name = game.parent.parent.name
        kind = name.partition("-")[0]
        # The benchmark is defined without sliced objects and movable receptacles.
        if kind not in columns or "Sliced" in name:
            continue
        # The trials of one task differ little, so they go to dev together.
        if folder.name == "train" and (_hash(name) % _DEV_ONE_IN == 0) != (split == "dev"):
            continue
        if game.with_name("traj_data.json").is_file() and _SOLVABLE.search(game.read_bytes()):
            columns[kind].append(Task(game.parent.relative_to(folder.parent).as_posix(), kind))
        else:
            unplayable += 1
    if not folder.is_dir():
        notice(f"{folder} is missing, so {split} is empty. Fetch it with: {_FETCH} --force")
    if unplayable:
        notice(f"Left out of {split}: {unplayable} games not solvable or without traj_data.json.")
    # Names sort by object, so an alphabetical prefix would be all alarm clocks and apples.
    mixed = [sorted(tasks, key=lambda t: (_hash(t.id), t.id)) for tasks in columns.values()]
    return [task for task in chain.from_iterable(zip_longest(*mixed)) if task]


def _hash(text: str) -> int:
    return zlib.crc32(os.fsencode(text))
