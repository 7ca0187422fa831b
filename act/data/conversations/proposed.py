"""A live agent's messages and its proposed action, read as a log's would be."""

from collections.abc import Sequence
from typing import Any

from act.data.chats import call_message
from act.data.conversations.chats import read_chat
from act.data.records import Episode, State
from act.data.sources.decoding import BrokenRecord
from act.data.tool_calls import parse_calls
from act.errors import InputError


def plain(value: Any) -> Any:
    """The objects of OpenAI's and Anthropic's clients, as the JSON that they stand for."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_none=True)
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def proposed_step(
    messages: Sequence[Any], action: Any, tools: Any, has_tools: bool
) -> tuple[State, str] | None:
    """None for a malformed call. With `has_tools`, a chat without any is still a tool agent's."""
    chat, reply = plain(messages), _reply(plain(action))
    if not (isinstance(chat, list) and chat and all(isinstance(one, dict) for one in chat)):
        raise InputError("The messages must be a list of objects, each with a role and content.")
    if chat[-1].get("role") == "assistant":
        raise InputError("The messages end on the assistant's. Give that one as the action.")
    if _mended(reply) != reply:
        return None
    chat = list(map(_mended, chat))
    try:
        draft = read_chat([*chat, reply], {"tools": plain(tools)})
        earlier = read_chat(
            [*chat, reply | {"content": "", "tool_calls": []}], {"tools": plain(tools)}
        )
    except BrokenRecord as error:
        raise InputError(f"Cannot read these messages: {error}.") from None
    if len(draft.steps) <= len(earlier.steps):
        raise InputError("The action is empty, or only a thought. Give one that acts.")
    listed = "[]" if has_tools and draft.only_talk else draft.tools
    episode = Episode("", "id", draft.goal, tuple(draft.steps), system=draft.system, tools=listed)
    return episode.state(len(draft.steps) - 1), draft.steps[-1].action


def _mended(message: dict[str, Any]) -> dict[str, Any]:
    """Arguments that are no JSON object are kept as the text of one, so the chat can be read."""

    def mend(call: Any) -> Any:
        function = call.get("function") if isinstance(call, dict) else None
        given = function.get("arguments") if isinstance(function, dict) else None
        if not (function and given and isinstance(given, str)) or parse_calls(f"f({given})"):
            return call
        return call | {"function": function | {"arguments": {"malformed": given}}}

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(mend, calls))} if isinstance(calls, list) else message


def _reply(action: Any) -> dict[str, Any]:
    if isinstance(action, str):
        calls = parse_calls(action)
        return call_message(calls) if calls else {"role": "assistant", "content": action}
    if isinstance(action, dict) and action.keys() & {"role", "content", "tool_calls"}:
        return {"role": "assistant"} | action
    if not isinstance(action, dict | list):
        raise InputError("The action must be the assistant's message, a tool call or text.")
    listed = action if isinstance(action, list) else [action]
    are_parts = any(
        isinstance(one, dict) and one.get("type") in ("text", "tool_use") for one in listed
    )
    return {"role": "assistant", "content" if are_parts else "tool_calls": listed}
