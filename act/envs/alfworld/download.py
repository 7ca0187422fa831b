"""Fetches the benchmark's games from ALFWorld's own releases."""

import tempfile
import zipfile
import zlib
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from urllib.request import urlopen

from act.envs.alfworld.catalogue import GAME_FILE, GAMES, data_root
from act.errors import ActError, InputError
from act.runtime.console import notice, progress
from act.runtime.files import unused_name

RELEASES = "https://github.com/alfworld/alfworld/releases/download"
# Each archive has one of the two files that make a game's folder count.
ARCHIVES = {
    "0.2.2/json_2.1.1_json.zip": "traj_data.json",
    "0.4.0/json_2.1.2_tw-pddl.zip": GAME_FILE,
}
_TIMEOUT_SECONDS = 60
_MEGABYTE = 1 << 20


def download(root: Path | None = None, mirror: str = RELEASES, force: bool = False) -> Path:
    """Fills `root`, by default ALFWORLD_DATA. The games appear whole or not at all."""
    root = root or data_root()
    games = root / GAMES
    if games.exists() and not force:
        if not any(games.glob(f"*/*/*/{GAME_FILE}")):
            raise InputError(f"{games} exists and holds no games. Replace it with --force.")
        notice(f"{games} holds games already. --force fetches them again.")
        return root
    if not mirror.startswith(("https://", "http://")):
        raise InputError(f"The mirror {mirror!r} must begin with https:// or http://.")
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".download-", dir=root) as name:
        scratch = Path(name)
        for archive, wanted in ARCHIVES.items():
            url = f"{mirror.rstrip('/')}/{archive}"
            _fetch(url, scratch / "archive.zip")
            _unpack(url, scratch, wanted)
        if games.exists():
            aside = games.rename(unused_name(root / "earlier-games"))
            notice(f"The earlier {GAMES} is now {aside}.")
        (scratch / GAMES).rename(games)
    notice(f"Fetched {sum(1 for _ in games.glob(f'*/*/*/{GAME_FILE}')):,} games into {games}.")
    return root


def _fetch(url: str, path: Path) -> None:
    try:
        with urlopen(url, timeout=_TIMEOUT_SECONDS) as reply, path.open("wb") as file:
            megabytes = -(-(reply.length or 1) // _MEGABYTE)
            with progress(f"Megabytes of {PurePosixPath(url).name}", megabytes) as advance:
                while chunk := reply.read(_MEGABYTE):
                    file.write(chunk)
                    advance()
    except (OSError, HTTPException, ValueError) as error:
        raise ActError(
            f"Could not fetch {url}: {error}. Try again, or name a copy of the releases with "
            "--mirror."
        ) from error


def _unpack(url: str, scratch: Path, wanted: str) -> None:
    try:
        with zipfile.ZipFile(scratch / "archive.zip") as archive:
            names = [n for n in archive.namelist() if n.startswith(f"{GAMES}/")]
            members = [name for name in names if PurePosixPath(name).name == wanted]
            archive.extractall(scratch, members)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ActError(f"{url} gave no whole zip archive ({error}). Try again.") from error
    if not members:
        raise ActError(f"{url} holds no {wanted} under {GAMES}. Correct --mirror.")
