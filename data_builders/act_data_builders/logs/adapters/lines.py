"""Logs with a line for each message, gathered into conversations."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any

from act.data.conversations.draft import Record, first_of
from act.data.conversations.items import is_message
from act.data.conversations.marks import ENDINGS, is_mark
from act.data.conversations.outcomes import has_outcome, kind_of, verdicts
from act.data.sources.decoding import BrokenRecord
from act.data.sources.fields import nested
from act_data_builders.logs.adapters.branches import is_result, live_branches

CONVERSATION_KEYS = (
    *("conversation_id", "conversationid", "session_id", "sessionid", "thread_id", "threadid"),
    *("chat_id", "dialogue_id", "dialog_id", "episode_id", "trajectory_id", "trace_id", "run_id"),
)
_POSITIONS = ("turn_index", "message_index", "position", "sequence", "seq", "turn", "index")
# On a line, these are about the message, and not about its conversation.
_OWN = {"role", "content", "message", "payload", "parts", "from", "value", "type", "id", "name"}
_OWN |= {"response", *ENDINGS}
_OWN |= {"tool_calls", "tool_call_id", "input", "output", *_POSITIONS}
# Types of line. The first kind tells how a conversation ended wherever it stands, the second only
# after the last message, and the third never.
_VERDICT = re.compile("result|outcome|eval|score|reward|feedback|_end")
_ENDING = re.compile(r"\bend|done|final|finish|complete|summary")
_OF_A_PART = re.compile("tool|function|hook|(?<!max_)step(?!_limit)")
_OPENING = re.compile("start|begin|init")
_SIDE_LINES = ("summary", "file-history-snapshot", "queue-operation")
_ROLLED_BACK = "the session was rolled back here, and its earlier lines hold the abandoned turns"


def conversations(
    records: Iterable[Record], is_episode: Callable[[dict[str, Any]], bool], left_out: Counter[str]
) -> Iterator[Record]:
    """Other records pass through. Without an id, a file is one conversation to a system prompt."""
    for _, in_file in groupby(records, lambda record: record.file):
        found: dict[Any, list[Record]] = defaultdict(list)
        others, unnamed, rollbacks, remarks = [], 0, [], _Remarks()
        for record in in_file:
            fields = record.fields
            if isinstance(fields, BrokenRecord) or is_episode(fields):
                yield record
            elif message := _message(fields):
                name = first_of(fields, *CONVERSATION_KEYS)
                if name is None and message.get("role") == "system":
                    unnamed += any(_role(one) != "system" for one in found.get(unnamed, ()))
                found[_scope(fields) or unnamed].append(record)
                remarks.add_message(record)
            elif nested(fields, "payload.type") == "thread_rolled_back":
                rollbacks.append(record)
            elif isinstance(fields.get("type"), str):
                others.append(record)
                remarks.add(fields)
            else:
                yield record
        if rollbacks:
            yield Record(rollbacks[0].where, BrokenRecord(_ROLLED_BACK), rollbacks[0].file)
            continue
        about: dict[Any, list[dict[str, Any]]] = defaultdict(list)
        for record in others:
            fields, name = _fields(record), first_of(_fields(record), *CONVERSATION_KEYS)
            about[None if name is None else str(name)].append(fields)
            if found or fields["type"] in _SIDE_LINES:
                left_out[f"other_lines/{fields['type'][:40]}"] += 1
            else:
                yield record
        for name, lines in found.items():
            notes = about[name[0]] if isinstance(name, tuple) else []
            notes = [*notes, *about[None]] if len(found) == 1 or isinstance(name, int) else notes
            for some in _by_id(lines) if isinstance(name, int) else [lines]:
                yield from _branches(some, notes, remarks.verdicts_on(some, notes), left_out)


class _Remarks:
    """The lines that hold no message. Each is about the conversation that it names or follows."""

    def __init__(self) -> None:
        self._last: dict[object, Record] = {}
        self._after: dict[int, list[dict[str, Any]]] = defaultdict(list)
        self._placed: set[int] = set()

    def add_message(self, record: Record) -> None:
        fields = _fields(record)
        keys = "any", _scope(fields), ascii(fields.get("id"))
        self._last |= dict.fromkeys(keys, record)

    def add(self, line: dict[str, Any]) -> None:
        named = _scope(line)
        own = [ascii(line["id"])] if line.get("id") is not None else []
        keys = [named, None] if named else [*own, "any"]
        if last := next(filter(None, map(self._last.get, keys)), None):
            self._after[id(last)].append(line)
            self._placed.add(id(line))

    def verdicts_on(self, lines: list[Record], notes: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """What they say of how `lines` ended. Those of `notes` that follow nothing are headers."""
        found = []
        for note in (note for note in notes if id(note) not in self._placed):
            flags = {path.partition(".")[0] for path in verdicts(note)}
            found.append(_verdict(note, False) or {k: v for k, v in note.items() if k in flags})
        for line in lines:
            found += [_verdict(note, line is lines[-1]) for note in self._after.get(id(line), ())]
        return found


def _verdict(line: dict[str, Any], is_last: bool) -> dict[str, Any]:
    """The line, if it says how the conversation ended. An error that was got over does not."""
    kind = line["type"].lower()
    if _OF_A_PART.search(kind) or "hook" in str(line.get("subtype")):
        return {}
    inner = payload if isinstance(payload := line.get("payload"), dict) else {}
    if is_last and (said := kind_of(line["type"])[0]) in ("bad", "trouble"):
        return inner | line | {"failed" if said == "bad" else "error": True}
    ends = is_last and not _OPENING.search(kind) and (_ENDING.search(kind) or has_outcome(line))
    return inner | line if ends or _VERDICT.search(kind) else {}


def _scope(line: dict[str, Any]) -> tuple[str, str] | None:
    """The conversation that a line names, and its sub-agent there."""
    name = first_of(line, *CONVERSATION_KEYS)
    side = bool(line.get("isSidechain")) and str(line.get("agentId", "side"))
    return None if name is None else (str(name), side or str(line.get("parent_tool_use_id") or ""))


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


def _branches(
    lines: list[Record],
    notes: list[dict[str, Any]],
    ends: list[dict[str, Any]],
    left_out: Counter[str],
) -> Iterator[Record]:
    """`notes` are the conversation's lines that hold no message, and `ends` say how it ended."""
    # A session that is resumed may write some of its lines again.
    rows = list(map(_fields, lines))
    rows = list({(n if "uuid" not in r else ascii(r)): r for n, r in enumerate(rows)}.values())
    for key in _POSITIONS:
        if all(isinstance(row.get(key), int) for row in rows):
            rows.sort(key=lambda row: row[key])
            break
    branches = live_branches(rows, [_message(row) or {} for row in rows], notes)
    left_out["rewound_messages"] += len(rows) - sum(map(len, branches))
    for number, places in enumerate(branches):
        live = [rows[place] for place in places]
        fields = _shared(live, notes, ends) | {
            "messages": _replies_joined(list(map(_marked, live)))
        }
        fields |= {"isSidechain": True} if number else {}
        yield Record(f"{lines[0].where} and the lines of its conversation", fields, lines[0].file)


def _marked(row: dict[str, Any]) -> dict[str, Any]:
    """A line's message, with what the line says about it."""
    marks = {key: value for key, value in row.items() if key in ENDINGS or is_mark(key)}
    failed = {"finish_reason": "error"} if row.get("isApiErrorMessage") else {}
    return marks | (_message(row) or {}) | failed


def _shared(
    rows: list[dict[str, Any]], notes: list[dict[str, Any]], ends: list[dict[str, Any]]
) -> dict[str, Any]:
    """The conversation's own fields. On a tool's line, an outcome is that of the call."""
    spoken = [r for r in rows if not (is_result(_message(r) or {}) or r.get("isApiErrorMessage"))]
    ending = [*spoken[-1:], *ends]
    # A reward that is null is not the same as none.
    shared: dict[str, Any] = {key: None for row in ending for key in verdicts(row) if key in row}
    shared |= {
        key: value
        for row in [*spoken, *ending]
        for key, value in row.items()
        if not (key in _OWN or is_mark(key) or value is None)
    }
    shared["status"] = next(filter(None, (row.get("status") for row in ending[::-1])), None)
    if len(rows) > 1 == len({str(row.get("id")) for row in rows}):
        shared.setdefault("conversation_id", rows[0].get("id"))
    shared["id"] = first_of(shared, *CONVERSATION_KEYS)
    # Codex names a session, and the one that spawned it, in its first line.
    for header in (note for note in notes[:1] if note.get("type") == "session_meta"):
        shared["thread_id"] = nested(header, "payload.id")
        spawn = "payload.source.subagent.thread_spawn"
        shared["parent_thread_id"] = nested(header, f"{spawn}.parent_thread_id")
    return shared


def _replies_joined(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One reply can be spread over lines that share its id, with its calls' results between."""
    others = {str(one.get("id")) for one in messages if one.get("role") != "assistant"}
    joined: list[dict[str, Any]] = []
    reply = None
    for message in messages:
        name = str(message.get("id"))
        is_reply = message.get("role") == "assistant" and message.get("id") and name not in others
        if is_reply and reply is not None and str(joined[reply]["id"]) == name:
            first = {key: value for key, value in joined[reply].items() if value is not None}
            lists = ("content", "tool_calls")
            both = {key: [*_listed(first, key), *_listed(message, key)] for key in lists}
            joined[reply] = message | first | both
        else:
            reply = len(joined) if is_reply else reply if is_result(message) else None
            joined.append(message)
    return joined


def _listed(message: dict[str, Any], key: str) -> list[Any]:
    value = message.get(key) or []
    return value if isinstance(value, list) else [value]
