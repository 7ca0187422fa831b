"""Finds the records in a JSON value, and recognises the format of each."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from act.data.sources.decoding import BrokenRecord
from act.data.sources.reader import Item
from act_data_builders.logs.chats import read_chat
from act_data_builders.logs.draft import Draft, decoded, expect, first_of
from act_data_builders.logs.messages import is_chat
from act_data_builders.logs.preferences import read_preference
from act_data_builders.logs.steps import read_gold_path, read_steps
from act_data_builders.logs.transcripts import is_transcript, read_transcript, split_transcripts

ALFRED = "ALFRED plans"
_CHATS = ("messages", "conversations", "conversation", "trajectory", "traj", "history")
_TEXTS = ("transcript", "trajectory", "text")


@dataclass(frozen=True, slots=True)
class Record:
    """One episode as the log has it. `fields` is a `BrokenRecord` if it is not even that."""

    where: str
    fields: dict[str, Any] | BrokenRecord


def find_records(item: Item) -> Iterator[Record]:
    if item.whole_file and isinstance(item.value, str):
        if not is_transcript(item.value):
            yield Record(f"{item.where}, line 1", BrokenRecord(_unknown("the text")))
            return
        for line, text in split_transcripts(item.value):
            yield from _records(f"{item.where}, line {line}", text, {}, False)
    else:
        yield from _records(item.where, item.value, {}, item.whole_file)


def _records(where: str, value: Any, outer: dict[str, Any], may_group: bool) -> Iterator[Record]:
    """`outer` has the fields that a record takes from what encloses it."""
    if isinstance(value, BrokenRecord):
        yield Record(where, value)
    elif is_chat(value):
        yield Record(where, {**outer, "messages": value})
    elif is_transcript(value):
        yield Record(where, {**outer, "transcript": value})
    elif isinstance(value, list):
        for number, item in enumerate(value, start=1):
            yield from _records(f"{where}, item {number}", item, outer, False)
    elif not isinstance(value, dict):
        yield Record(where, BrokenRecord(_unknown(repr(value)[:40])))
    elif "goldActionSequences" in value:
        task = {"taskName": value.get("taskName", ""), "taskIdx": value.get("taskIdx")}
        yield from _records(where, value["goldActionSequences"], task, False)
    elif may_group and not _reader(value) and (keys := _groups(value)):
        shared = {key: value[key] for key in value.keys() - keys}
        for key in keys:
            is_many = isinstance(value[key], list) and not is_chat(value[key])
            named = {"task_type": key} if is_many else {"id": key}
            named = {} if is_many and len(keys) == 1 else named
            yield from _records(f"{where}, {key[:40]!r}", value[key], shared | named, False)
    else:
        yield Record(where, outer | value)


def _groups(value: dict[str, Any]) -> list[str]:
    """The keys under which a file keeps its episodes, in an order that the file's cannot change."""
    found = [key for key, item in value.items() if _holds_episodes(item)]
    # One damaged entry among episodes of its own type must be reported, not taken for metadata.
    if len(found) > 1:
        kinds = {type(value[key]) for key in found}
        found = [key for key, item in value.items() if type(item) in kinds]
    return sorted(found, key=lambda key: (len(key) if key.isdigit() else 0, key))


def _holds_episodes(value: Any) -> bool:
    if isinstance(value, list):
        return is_chat(value) or any(map(_holds_episodes, value))
    if isinstance(value, dict):
        return "goldActionSequences" in value or _reader(value) is not None
    return is_transcript(value)


def read_record(fields: Mapping[str, Any]) -> Draft:
    reader = _reader(fields)
    if reader is None:
        keys = ", ".join(repr(key[:30]) for key in sorted(fields)[:8])
        raise BrokenRecord(_unknown(f"an object with the keys {keys}" if keys else "{}"))
    return reader(fields)


def _reader(fields: Mapping[str, Any]) -> Callable[[Mapping[str, Any]], Draft] | None:
    if "chosen" in fields or "rejected" in fields:
        return read_preference
    if "plan" in fields and fields.keys() & {"turk_annotations", "pddl_params", "scene"}:
        return lambda _: Draft(ALFRED, [])
    if "path" in fields and "taskDescription" in fields:
        return read_gold_path
    if any(is_chat(fields.get(key)) for key in _CHATS):
        return _read_conversation
    if isinstance(fields.get("steps"), list):
        return read_steps
    if isinstance(request := fields.get("request"), dict) and "messages" in request:
        return lambda _: _read_conversation({**fields, **request})
    if fields.keys() & _CHATS[:2]:
        return _read_conversation
    text = first_of(fields, *_TEXTS)
    return (lambda _: read_transcript(text)) if is_transcript(text) else None


def _read_conversation(fields: Mapping[str, Any]) -> Draft:
    key = next((key for key in _CHATS if is_chat(fields.get(key))), None)
    key = key or next(key for key in _CHATS if key in fields)
    messages = expect(decoded(fields[key], repr(key)), list, repr(key))
    return read_chat([*messages, *_response(fields, messages)], fields)


def _response(fields: Mapping[str, Any], messages: list[Any]) -> list[Any]:
    """A log of API requests keeps the last reply apart from the messages that were sent."""
    response = fields.get("response", fields)
    if isinstance(response, dict) and response is not fields:
        response = first_of(response, "body", "message") or response
    if isinstance(response, dict) and response.get("choices"):
        choice = expect(expect(response["choices"], list, "'choices'")[0], dict, "a choice")
        return [choice.get("message")]
    if response is fields or response is None:
        return []
    if is_chat([response]):
        return [response]
    if is_chat(messages[-1:]) and first_of(messages[-1], "role", "from") in ("assistant", "gpt"):
        return []
    subject = "a 'response' without 'choices' or 'message'"
    return [{"role": "assistant", "content": expect(response, str, subject)}]


def _unknown(subject: str) -> str:
    return (
        f"{subject} is in no format that act knows. An episode has 'messages', 'conversations', "
        "'steps', or 'chosen' and 'rejected', or is a ReAct transcript"
    )
