"""Folders as each format version wrote them. `python -m tests.released N` adds version N's."""

import shutil
from pathlib import Path

HERE = Path(__file__).parent
VERSIONS = sorted(path.name for path in HERE.glob("format_*"))
ROOT = "{root}"
"""Stands for the folder itself, where a stored path is absolute."""


def copy(source, target, old, new):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(".*", "README.md"))
    for path in (*target.rglob("*.json"), *target.glob("*.toml")):
        path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))
    return target


def unpack(version, folder):
    return copy(HERE / version, folder / version, ROOT, (folder / version).as_posix())
