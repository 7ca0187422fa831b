"""Ready-made pairs, in the prompt, chosen and rejected layout of preference data sets."""

import re
from collections.abc import Mapping
from typing import Any

from act.data.conversations.chats import read_chat
from act.data.conversations.draft import Draft, expect, first_of
from act.data.conversations.messages import is_chat
from act.data.records import normalise
from act.data.sources.decoding import BrokenRecord

_SPEAKER = re.compile(r"(?:\A|\n\n)(Human|Assistant): ?")


def read_preference(record: Mapping[str, Any]) -> Draft:
    """The chosen conversation, with the rejected action at the step where the two part."""
    chats = [_conversation(record, side) for side in ("chosen", "rejected")]
    chosen, rejected = read_chat(chats[0], record, chats[1]), read_chat(chats[1], record, chats[0])
    chosen.format, chosen.outcome = "ready-made pairs", {"success": True}
    if len(chosen.steps) < len(rejected.steps) and _replies(chats[0]) >= _replies(chats[1]):
        raise BrokenRecord("'chosen' has no action")
    # Equal or empty replies get an alternative all the same, which is counted when it is dropped.
    last = len(chosen.steps) - 1
    chosen.rejected = last, rejected.steps[last].action if 0 <= last < len(rejected.steps) else ""
    for index, (good, bad) in enumerate(zip(chosen.steps, rejected.steps, strict=False)):
        if good.observation != bad.observation:
            raise BrokenRecord("'chosen' and 'rejected' answer different prompts")
        if normalise(good.action) != normalise(bad.action):
            chosen.rejected = index, bad.action
            break
    return chosen


def _replies(chat: list[Any]) -> int:
    return sum(first_of(message, "role", "from") in ("assistant", "gpt") for message in chat)


def _conversation(record: Mapping[str, Any], side: str) -> list[Any]:
    reply = _messages(record.get(side), "assistant", side)
    if first_of(reply[0], "role", "from") in ("system", "user", "human"):
        return reply
    prompt = first_of(record, "prompt", "question", "instruction", "conversations", "messages")
    extra = record.get("input")
    if isinstance(prompt, str) and isinstance(extra, str):
        prompt = f"{prompt}\n\n{extra}".strip()
    return [*_messages(extra if prompt is None else prompt, "user", "prompt"), *reply]


def _messages(value: Any, role: str, key: str) -> list[Any]:
    listed = [value] if isinstance(value, dict) else value
    if is_chat(listed):
        return list(listed)
    opening, *pieces = _SPEAKER.split(expect(value, str, repr(key)))
    if opening or pieces[:1] != ["Human"]:
        return [{"role": role, "content": value}]
    spoken = zip(pieces[::2], pieces[1::2], strict=True)
    return [{"role": speaker.lower(), "content": text} for speaker, text in spoken if text]
