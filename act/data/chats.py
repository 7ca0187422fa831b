"""Chats as lists of messages, and the text inside them."""

from itertools import cycle
from typing import Any

Message = dict[str, Any]
Chat = list[Message]


def turns(*texts: str) -> Chat:
    """A chat in which the user speaks first, and then each in turn."""
    roles = cycle(("user", "assistant"))
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def after_thought(reply: str) -> str:
    """What a reply says outside its thought. An unfinished thought says nothing."""
    said = reply.rpartition("</think>")[2]
    return "" if "<think>" in said else said.strip()
