"""Logs with a line for each message, gathered into conversations."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any

from act.data.conversations.draft import Record, first_of
from act.data.conversations.items import TOOL_ROLES, is_message
from act.data.conversations.outcomes import MARKS
from act.data.sources.decoding import BrokenRecord
from act.data.sources.fields import folded

CONVERSATION_KEYS = (
    *("conversation_id", "conversationid", "session_id", "sessionid", "thread_id", "threadid"),
    *("chat_id", "dialogue_id", "dialog_id", "episode_id", "trajectory_id", "trace_id", "run_id"),
)
_POSITIONS = ("turn_index", "message_index", "position", "sequence", "seq", "turn", "index")
# On a line, these are about the message, and not about its conversation.
_OWN = {"role", "content", "message", "payload", "parts", "from", "value", "type", "id", "name"}
_OWN |= {"status", "response", *MARKS}
_OWN |= {"tool_calls", "tool_call_id", "input", "output", *_POSITIONS}


def conversations(
    records: Iterable[Record], is_episode: Callable[[dict[str, Any]], bool], left_out: Counter[str]
) -> Iterator[Record]:
    """Other records pass through. Without an id, a file is one conversation to a system prompt."""
    for _, in_file in groupby(records, lambda record: record.file):
        found: dict[Any, list[Record]] = defaultdict(list)
        others, unnamed = [], 0
        for record in in_file:
            fields = record.fields
            if isinstance(fields, BrokenRecord) or is_episode(fields):
                yield record
            elif message := _message(fields):
                name = first_of(fields, *CONVERSATION_KEYS)
                if name is None and message.get("role") == "system":
                    unnamed += any(_role(one) != "system" for one in found.get(unnamed, ()))
                side = bool(fields.get("isSidechain")) and str(fields.get("agentId", "side"))
                found[unnamed if name is None else (str(name), side)].append(record)
            elif isinstance(fields.get("type"), str):
                others.append(record)
            else:
                yield record
        if not found:
            yield from others
            continue
        left_out.update(f"other_lines/{_fields(one)['type'][:40]}" for one in others)
        for name, lines in found.items():
            yield from map(_joined, _by_id(lines) if isinstance(name, int) else [lines])


def _fields(record: Record) -> dict[str, Any]:
    assert isinstance(record.fields, dict)
    return record.fields


def _message(line: dict[str, Any]) -> dict[str, Any] | None:
    """Claude Code and Codex wrap each message. Codex's events repeat theirs."""
    inner = line.get("payload") if line.get("type") == "response_item" else line.get("message")
    if isinstance(inner, dict) and (is_message(inner) or line.get("type") == "response_item"):
        return inner
    return line if is_message(line) else None


def _by_id(lines: list[Record]) -> Iterable[list[Record]]:
    """A plain `id` names the conversation, and not the message, if several speakers share it."""
    found: dict[str, list[Record]] = defaultdict(list)
    for line in lines:
        found[str(_fields(line).get("id"))].append(line)
    shared = all(len({str(_role(line)) for line in some}) > 1 for some in found.values())
    return found.values() if shared else [lines]


def _role(record: Record) -> Any:
    return (_message(_fields(record)) or {}).get("role")


def _joined(lines: list[Record]) -> Record:
    rows = list(map(_fields, lines))
    for key in _POSITIONS:
        if all(isinstance(row.get(key), int) for row in rows):
            rows.sort(key=lambda row: row[key])
            break
    messages: list[dict[str, Any]] = []
    for message in filter(None, map(_message, rows)):
        last = messages[-1] if messages else {}
        both = (
            last.get("content"),
            last.get("role") == message.get("role") and message.get("content"),
        )
        # One reply can be spread over lines that share its id.
        if (
            message.get("id")
            and message["id"] == last.get("id")
            and all(isinstance(c, list) for c in both)
        ):
            messages[-1] = last | {"content": [*last["content"], *message["content"]]}
        else:
            messages.append(message)
    # On a tool's line, an outcome is that of the call.
    spoken = (row for row in rows if folded((_message(row) or {}).get("role")) not in TOOL_ROLES)
    shared = {k: v for row in spoken for k, v in row.items() if k not in _OWN and v is not None}
    if all(row.get("status") == rows[0].get("status") for row in rows):
        shared["status"] = rows[0].get("status")
    fields = shared | {"id": first_of(shared, *CONVERSATION_KEYS), "messages": messages}
    return Record(f"{lines[0].where} and the lines of its conversation", fields, lines[0].file)
