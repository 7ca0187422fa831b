"""Finds the records in a JSON value, and recognises the format of each."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any

from act.data.conversations.chats import read_chat
from act.data.conversations.draft import Draft, Record, decoded, expect, first_of
from act.data.conversations.marks import ends_cut_off
from act.data.conversations.messages import is_chat
from act.data.sources.decoding import BrokenRecord
from act.data.sources.fields import folded, nested, with_folded_keys
from act.data.sources.reader import Item
from act_data_builders.logs.adapters.branches import live_branches
from act_data_builders.logs.adapters.documents import adapt, spans_in
from act_data_builders.logs.adapters.lines import CONVERSATION_KEYS
from act_data_builders.logs.preferences import read_preference
from act_data_builders.logs.steps import read_gold_path, read_steps
from act_data_builders.logs.transcripts import is_transcript, read_transcript, split_transcripts

ALFRED = "ALFRED plans"
CHATS = ("messages", "conversations", "conversation", "trajectory", "traj", "history")
_TEXTS = ("transcript", "trajectory", "text")


# The key that marks each format, for the message about a record of none.
_MARKS = {
    "messages": "OpenAI-style messages",
    "conversations": "ShareGPT conversations",
    "steps": "a list of steps",
    "chosen": "a ready-made pair",
    "contents": "Gemini contents",
    "input": "OpenAI Responses items",
    "attributes": "an OpenTelemetry span",
    "request": "a request with its response",
    "transcript": "a ReAct transcript",
    "role": "a line for each message",
}
_SEARCHED_DEPTH = 3
_CUT_OFF = "_cut_off"


def find_records(item: Item) -> Iterator[Record]:
    file = item.where.rpartition(", line ")[0] or item.where.rpartition(", row ")[0] or item.where
    found: Iterable[Record] = _records(item.where, item.value, {}, item.whole_file)
    if item.whole_file and isinstance(item.value, str):
        found = [Record(f"{item.where}, line 1", BrokenRecord(_unknown("the text")))]
        if is_transcript(item.value):
            parts = split_transcripts(item.value)
            found = (
                r
                for at, text in parts
                for r in _records(f"{item.where}, line {at}", text, {}, False)
            )
    try:
        yield from (Record(record.where, record.fields, file) for record in found)
    except BrokenRecord as error:
        yield Record(item.where, error, file)


def _records(where: str, value: Any, outer: dict[str, Any], may_group: bool) -> Iterator[Record]:
    """`outer` has the fields that a record takes from what encloses it."""
    if isinstance(value, BrokenRecord):
        yield Record(where, value)
    elif is_chat(value) and not _mixes_conversations(value):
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
    elif "resourceSpans" in value:
        yield from _records(where, list(spans_in(value)), outer, False)
    elif {"eval", "samples"} <= value.keys():
        yield from _records(where, value["samples"] or [], outer, False)
    elif may_group and not is_episode(value) and (keys := _groups(value)):
        shared = {key: value[key] for key in value.keys() - keys}
        # τ²-bench keeps its agent's instructions here.
        if policy := nested(value, "info.environment_info.policy"):
            shared.setdefault("system", policy)
        for key in keys:
            is_many = isinstance(value[key], list) and not is_chat(value[key])
            named = {"task_type": key} if is_many else {"id": key}
            named = {} if is_many and len(keys) == 1 else named
            yield from _records(f"{where}, {key[:40]!r}", value[key], shared | named, False)
    else:
        try:
            yield Record(where, with_folded_keys(outer | value))
        except BrokenRecord as error:
            yield Record(where, error)


def _mixes_conversations(messages: list[Any]) -> bool:
    """An array of the messages of several conversations is read as lines are."""
    keys = [key for key in messages[0] if folded(key) in CONVERSATION_KEYS]
    return bool(keys) and len({str(m.get(keys[0])) for m in messages if isinstance(m, dict)}) > 1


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
        return "goldActionSequences" in value or is_episode(value)
    return is_transcript(value)


def is_episode(fields: dict[str, Any]) -> bool:
    try:
        fields = with_folded_keys(fields)
        return _reader(fields) is not None or adapt(fields) is not None
    except BrokenRecord:
        return True


def read_record(
    fields: Mapping[str, Any], tools: Any = None, roles: Mapping[str, str] | None = None
) -> Draft:
    """`tools` serve a chat that lists none. `roles` are the user's names for the speakers."""
    is_pair = "chosen" in fields or "rejected" in fields
    name, found = (not is_pair and adapt(fields)) or ("", {})
    own = {**fields, **found}
    own[_CUT_OFF] = ends_cut_off(own)
    if "variationIdx" in own and "taskName" in own:
        own.setdefault("task_id", f"{own['taskName']}/{own['variationIdx']}")
    kept = {key: own[key] for key in ("request", "response") if key in own}
    if found and name != "Inspect samples":
        own |= {"request": None, "response": None}
    reader = _read_conversation if found else _reader(own)
    if reader is None:
        raise BrokenRecord(_unknown_object(fields))
    if tools and reader is not read_steps and not first_of(own, "tools", "functions"):
        own["tools"] = tools
    if roles:
        own = {key: _with_roles(value, roles) for key, value in own.items()}
    draft = reader(own)
    del own[_CUT_OFF]
    draft.format, draft.fields = name or draft.format, own | kept
    return draft


def _with_roles(value: Any, roles: Mapping[str, str]) -> Any:
    if isinstance(value, dict) and "messages" in value:
        return value | {"messages": _with_roles(value["messages"], roles)}
    if not is_chat(value):
        return value
    named = {folded(name): role for name, role in roles.items()}
    speakers = (
        isinstance(one, dict) and folded(first_of(with_folded_keys(one), "role", "from"))
        for one in value
    )
    return [
        {k: v for k, v in one.items() if folded(k) != "role"} | {"role": named[speaker]}
        if speaker in named
        else one
        for one, speaker in zip(value, speakers, strict=True)
    ]


def _reader(fields: Mapping[str, Any]) -> Callable[[Mapping[str, Any]], Draft] | None:
    if "chosen" in fields or "rejected" in fields:
        return read_preference
    if "plan" in fields and fields.keys() & {"turk_annotations", "pddl_params", "scene"}:
        return lambda _: Draft(ALFRED, [])
    if "path" in fields and "taskDescription" in fields:
        return read_gold_path
    if any(is_chat(fields.get(key)) for key in CHATS):
        return _read_conversation
    if isinstance(fields.get("steps"), list):
        return read_steps
    if isinstance(request := fields.get("request"), dict) and "messages" in request:
        return lambda own: _read_conversation({**own, **own["request"]})
    if fields.keys() & CHATS[:2]:
        return _read_conversation
    text = first_of(fields, *_TEXTS)
    return (lambda _: read_transcript(text)) if is_transcript(text) else None


def _read_conversation(fields: Mapping[str, Any]) -> Draft:
    key = next((key for key in CHATS if is_chat(fields.get(key))), None)
    key = key or next(key for key in CHATS if key in fields)
    messages = expect(decoded(fields[key], repr(key)), list, repr(key))
    messages = [*messages, *_response(fields, messages)]
    if messages and all(isinstance(message, dict) for message in messages):
        if sum(map(len, live_branches(messages, messages))) < len(messages):
            raise BrokenRecord("its messages branch, as their parents show. Keep one with --reader")
        if fields.get(_CUT_OFF):
            messages[-1] = messages[-1] | {"finish_reason": "length"}
    return read_chat(messages, fields)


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


def _unknown_object(fields: Mapping[str, Any]) -> str:
    keys = ", ".join(repr(key[:30]) for key in sorted(fields)[:12])
    message = _unknown(f"an object with the keys {keys}" if keys else "{}")
    if path := next(_chats_in(fields, ""), None):
        return f"{message}. It has messages under {path}: add --set messages_field={path}"
    likeness = {
        mark: max((SequenceMatcher(None, mark, key[:30]).ratio() for key in fields), default=0)
        for mark in _MARKS
    }
    mark = max(likeness, key=likeness.__getitem__)
    return (
        f"{message}. The closest is {_MARKS[mark]}, under {mark!r}. Name the messages with --set "
        "messages_field=a.b, or convert each record with --reader package.module:function"
    )


def are_chats(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_chat, value))


def _chats_in(value: Any, path: str) -> Iterator[str]:
    if is_chat(value) or are_chats(value):
        yield path[1:]
    elif isinstance(value, Mapping | list) and path.count(".") < _SEARCHED_DEPTH:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value[:1]):
            yield from _chats_in(item, f"{path}.{str(key)[:40]}")


def _unknown(subject: str) -> str:
    return f"{subject} is in no format that act knows"
