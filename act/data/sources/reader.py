"""Files, folders, archives and Hub data sets, as a stream of JSON values."""

import codecs
import gzip
import io
import json
import lzma
import re
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, cast

from act.data.sources.decoding import BrokenRecord, parse_json
from act.data.sources.spreadsheets import read_rows
from act.errors import InputError
from act.runtime.console import notice

_ARCHIVE = re.compile(r"\.(tar(\.gz|\.xz)?|tgz)$", re.I)
_LOG = re.compile(r"\.(json|jsonl|ndjson|parquet|txt|log|traj|eval)(\.gz)?$", re.I)
HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]*))?(?::([\w.-]+))?")
_SHEET = re.compile(r"\.[ct]sv(\.gz)?$", re.I)
_ARRAY = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[\r?\n\s")
_UNREADABLE = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError)
_BYTES_PER_READ = 1 << 20


@dataclass(frozen=True, slots=True)
class Item:
    """A line, a row or a whole file. `value` is a `BrokenRecord` if it could not be decoded."""

    where: str
    value: Any
    whole_file: bool = False


@dataclass(frozen=True)
class Reader:
    """With `as_typed`, decimals stay text. A CSV file is read if its `headings` are given."""

    max_line_bytes: int = 1 << 40
    max_file_bytes: int = 1 << 40
    as_typed: bool = False
    headings: Container[str] = ()
    left_out: Counter[str] = field(default_factory=Counter)

    def read(self, source: str) -> Iterator[Item]:
        path = Path(source).expanduser()
        named_as_file = any(kind.search(source) for kind in (_LOG, _ARCHIVE, _SHEET))
        if (path / "dataset_dict.json").is_file() or any(path.glob("data-*.arrow")):
            yield from read_data_set(source, folder=path)
        elif path.is_dir():
            for file in _logs_in(path, self.left_out):
                yield from self._file(file)
        elif path.exists():
            yield from self._file(path)
        elif HUB_NAME.fullmatch(source) and not (named_as_file or path.parent.is_dir()):
            yield from read_data_set(source)
        else:
            raise InputError(
                f"There is no file or folder {source}. Check the path, or name a Hub data set as "
                "owner/name."
            )

    def _file(self, path: Path) -> Iterator[Item]:
        try:
            if path.suffix.lower() == ".eval":
                yield from self._inspect_log(path)
                return
            if not _ARCHIVE.search(path.name):
                with path.open("rb") as file:
                    yield from self._stream(str(path), file)
                return
            with tarfile.open(path) as archive:
                others = []
                for member in archive:
                    if not member.isfile() or Path(member.name).name.startswith("."):
                        continue
                    if not _LOG.search(member.name):
                        others.append(f"{path}:{member.name}")
                    elif content := archive.extractfile(member):
                        yield from self._stream(f"{path}:{member.name}", content)
                _passed_over(others, self.left_out)
        except _UNREADABLE as error:
            reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
            raise InputError(
                f"Cannot read {path}: {reason}. Check the file, or copy it again."
            ) from None

    def _inspect_log(self, path: Path) -> Iterator[Item]:
        try:
            with zipfile.ZipFile(path) as archive:
                for name in archive.namelist():
                    if name.startswith("samples/") and name.endswith(".json"):
                        with archive.open(name) as member:
                            yield from self._whole(f"{path}:{name}", member)
        except (zipfile.BadZipFile, RuntimeError) as error:
            raise InputError(
                f"Cannot read {path}: {error}. Convert it with `inspect log convert --to json`."
            ) from None

    def _stream(self, name: str, file: IO[bytes]) -> Iterator[Item]:
        if name.lower().endswith(".gz"):
            file = cast(IO[bytes], gzip.GzipFile(fileobj=file))
        suffix = Path(name.lower().removesuffix(".gz")).suffix
        # An indented array is not JSON Lines, whatever the file is called.
        if suffix in (".jsonl", ".ndjson") and not _ARRAY.match(cast(Any, file).peek(64)):
            return self._lines(name, file)
        if self.headings and _SHEET.search(name):
            return _sheet(name, file, self.headings)
        if suffix == ".parquet":
            return _parquet(name, file)
        return self._whole(name, file)

    def _lines(self, name: str, file: IO[bytes]) -> Iterator[Item]:
        number, limit = 0, self.max_line_bytes
        while line := file.readline(limit + 1):
            number += 1
            where = f"{name}, line {number}"
            if len(line) > limit:
                fault = f"the line is longer than {limit:,} bytes (the setting max_line_bytes)"
                # Reported first, so that the rest of the line is read only if it is to be skipped.
                yield Item(where, BrokenRecord(fault))
                while line and not line.endswith(b"\n"):
                    line = file.readline(_BYTES_PER_READ)
            elif line.removeprefix(codecs.BOM_UTF8).strip():
                yield Item(where, self._decode(line.rstrip())[0])

    def _decode(self, content: bytes, is_json: bool = True) -> tuple[Any, int | None]:
        """The value, or else the fault with its line where that is known."""
        try:
            text = content.decode("utf-8-sig")
            return parse_json(text, self.as_typed) if is_json else text, None
        except UnicodeDecodeError as error:
            return BrokenRecord("the text is not UTF-8"), content.count(b"\n", 0, error.start) + 1
        except json.JSONDecodeError as error:
            reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            return BrokenRecord(f"this is not valid JSON ({reason})"), error.lineno
        except BrokenRecord as error:
            return error, None

    def _whole(self, name: str, file: IO[bytes]) -> Iterator[Item]:
        buffer = io.BytesIO()
        while block := file.read(_BYTES_PER_READ):
            buffer.write(block)
            if buffer.tell() > self.max_file_bytes:
                raise InputError(
                    f"{name} is over {self.max_file_bytes:,} bytes, and would be read whole. Save "
                    "it as JSON Lines (.jsonl), or raise the limit with --set max_file_bytes=N."
                )
        content = buffer.getvalue()
        body = content.removeprefix(codecs.BOM_UTF8).strip()
        if not body:
            return
        is_json = body.startswith((b"{", b"["))
        # `datasets` and pandas write JSON Lines under the name .json.
        if is_json and self._has_whole_lines(body):
            yield from self._lines(name, io.BytesIO(content))
            return
        value, line = self._decode(content, is_json or ".json" in Path(name).suffixes)
        del buffer, content, body
        yield Item(f"{name}, line {line}" if line else name, value, whole_file=True)

    def _has_whole_lines(self, body: bytes) -> bool:
        """Both ends are tried, because either line may be the broken one."""
        if b"\n" not in body:
            return False
        first, last = body[: body.find(b"\n")], body[body.rfind(b"\n") + 1 :]
        lines = (first, last) if last.startswith(b"{") and first.startswith(b"{") else (first,)
        return any(not isinstance(self._decode(line)[0], BrokenRecord) for line in lines)


def _logs_in(folder: Path, left_out: Counter[str]) -> list[Path]:
    if (folder / "manifest.json").is_file() and (folder / "episodes.jsonl").is_file():
        return [folder / "episodes.jsonl"]
    logs: list[Path] = []
    others: list[Path] = []
    for path in sorted(folder.rglob("*"), key=lambda path: path.parts):
        if path.is_file() and not any(p.startswith(".") for p in path.relative_to(folder).parts):
            (logs if _LOG.search(path.name) or _ARCHIVE.search(path.name) else others).append(path)
    if not logs:
        raise InputError(
            f"{folder} holds no .json, .jsonl, .parquet, .txt or .log file. Name the log itself."
        )
    _passed_over(others, left_out)
    return logs


def _passed_over(files: Sequence[object], left_out: Counter[str]) -> None:
    if files:
        left_out["files_not_named_as_logs"] += len(files)
        notice(f"Passed over {len(files):,} files that are not named as logs, such as {files[0]}.")


def _parquet(name: str, file: IO[bytes]) -> Iterator[Item]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=256)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, start=1):
            yield Item(f"{name}, row {number}", _without_nulls(row))
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {name} as Parquet: {error} Export it again.") from None


def _sheet(name: str, file: IO[bytes], headings: Container[str]) -> Iterator[Item]:
    try:
        lines = list(io.TextIOWrapper(file, encoding="utf-8-sig", newline=""))
        titles, rows = read_rows(lines, headings)
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8. Save it again as CSV UTF-8.") from None
    except ValueError as error:
        raise InputError(f"Cannot read {name}: {error}.") from None
    if titles:
        notice(f"Passed over {titles} lines above the header of {name}.")
    return (Item(f"{name}, line {line}", row) for line, row in rows)


def read_data_set(
    source: str, default_split: str | None = None, folder: Path | None = None
) -> Iterator[Item]:
    """`owner/name[:config[:split]]` on the Hub, or a `folder` that `datasets` saved."""
    import datasets

    try:
        if folder is None and (hub := HUB_NAME.fullmatch(source)):
            parts = datasets.load_dataset(hub[1], hub[2] or None, split=hub[3] or default_split)
        else:
            parts = datasets.load_from_disk(str(folder))
    # `datasets` passes on the errors of its network, file and Arrow layers, which share no base.
    except Exception as error:
        raise InputError(
            f"{source} is no file, and cannot be loaded as a data set: {error} Check the name "
            "(owner/name:config:split), the connection and `hf auth login`."
        ) from error
    for split, rows in sorted(parts.items()) if isinstance(parts, dict) else [("data", parts)]:
        for number, row in enumerate(rows, start=1):
            yield Item(f"{source}, {split}, row {number}", _without_nulls(row))


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all the others, so each tool would gain arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
