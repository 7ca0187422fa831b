"""The records of a source, after the user's own `reader` and `messages_field`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from act.config import import_named
from act.data.conversations.draft import Record
from act.data.conversations.messages import read_tools
from act.data.sources.decoding import BrokenRecord
from act.data.sources.fields import nested
from act.data.sources.reader import Item, Reader
from act.errors import InputError
from act_data_builders.logs.adapters.lines import conversations
from act_data_builders.logs.formats import are_chats, find_records, is_episode
from act_data_builders.settings import PairSettings


def records_in(source: str, settings: PairSettings, left_out: Counter[str]) -> Iterator[Record]:
    reader = Reader(settings.max_line_bytes, settings.max_file_bytes, left_out=left_out)
    items = reader.read(source)
    if settings.reader or settings.messages_field:
        items = _converted(items, settings, left_out)
    return conversations(
        (one for item in items for one in find_records(item)), is_episode, left_out
    )


def tools_in(settings: PairSettings) -> str | None:
    """The schemas of the file `tools`: a list, an object with `tools`, or one on each line."""
    if settings.tools is None:
        return None
    listed: list[Any] = []
    try:
        for item in Reader(max_file_bytes=settings.max_file_bytes).read(settings.tools):
            if isinstance(item.value, BrokenRecord):
                raise item.value
            value = (
                item.value.get("tools", [item.value])
                if isinstance(item.value, dict)
                else item.value
            )
            listed += value if isinstance(value, list) else [value]
        if not listed or not all(
            isinstance(t, dict) and t.keys() & {"function", "name"} for t in listed
        ):
            raise BrokenRecord("it must list tools, each with a 'function' or a 'name'")
        return read_tools(listed)
    except BrokenRecord as error:
        raise InputError(f"{settings.tools}: {error}. Correct it.") from None


def _converted(
    items: Iterator[Item], settings: PairSettings, left_out: Counter[str]
) -> Iterator[Item]:
    convert = import_named(settings.reader, "reader", (), "function") if settings.reader else None
    for item in (one for whole in items for one in _entries(whole)):
        value = item.value
        if convert and not isinstance(value, BrokenRecord):
            try:
                value = convert(value)
            except Exception as error:
                value = BrokenRecord(f"{settings.reader} raised {error!r:.200}")
            if value is None:
                left_out["records_that_the_reader_passed_over"] += 1
                continue
        if settings.messages_field and not isinstance(value, BrokenRecord):
            value = _with_messages(value, settings.messages_field)
        yield replace(item, value=value)


def _entries(item: Item) -> Iterator[Item]:
    if item.whole_file and isinstance(item.value, list):
        yield from (Item(f"{item.where}, item {n}", one) for n, one in enumerate(item.value, 1))
    else:
        yield item


def _with_messages(record: Any, path: str) -> Any:
    """Fields on the way to the messages, such as `tools`, count as the record's own.

    A list of conversations gives a record for each that does not merely begin the next.
    """
    messages = nested(record, path)
    if messages is None or not isinstance(record, dict):
        return BrokenRecord(f"it has no {path!r}, which messages_field names")
    keys = [path] if path in record else path.split(".")
    fields: dict[str, Any] = {}
    for depth, key in enumerate(keys):
        holder = nested(record, ".".join(keys[:depth])) if depth else record
        if isinstance(holder, dict):
            fields = {k: v for k, v in holder.items() if k != key} | fields
    if not are_chats(messages):
        return fields | {"messages": messages}
    chats: Iterator[tuple[list[Any], list[Any]]] = pairwise([*messages, []])
    return [fields | {"messages": chat} for chat, after in chats if after[: len(chat)] != chat]
