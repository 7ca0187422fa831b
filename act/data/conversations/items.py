"""One message or item of another format, as OpenAI-style messages."""

from collections.abc import Iterator
from typing import Any

from act.data.chats import Message
from act.data.conversations.draft import decoded, expect, first_of
from act.data.conversations.marks import DENIED
from act.data.sources.decoding import BrokenRecord
from act.data.sources.fields import folded, nested, with_folded_keys

_RESPONSES_CALLS = ("function_call", "custom_tool_call", "local_shell_call", "shell_call")
_RESPONSES_RESULTS = tuple(f"{kind}_output" for kind in _RESPONSES_CALLS)
_RESPONSES = ("reasoning", *_RESPONSES_CALLS, *_RESPONSES_RESULTS)
_SPEAKERS = ("human", "ai", "system", "tool", "user", "assistant", "gemini")
_RESULT_PARTS = ("tool-result", "tool-error", "tool_call_response")
TOOL_ROLES = (
    "tool",
    "function",
    "observation",
    "ipython",
    "function_response",
    "tool_response",
    "tool_result",
)
_UNFINISHED = ("input-streaming", "input-available", "partial-call", "call")


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if "role" in value or {"from", "value"} <= value.keys() or value.get("type") in _RESPONSES:
        return True
    return _langchain(value) is not None or any(folded(key) == "role" for key in value)


def dialect(messages: list[Any]) -> str:
    """The name of a conversation's format."""
    for message in filter(lambda one: isinstance(one, dict), messages):
        parts = first_of(message, "parts", "content")
        parts = [p for p in parts if isinstance(p, dict)] if isinstance(parts, list) else []
        kinds = {str(part.get("type")) for part in parts}
        if "from" in message:
            return "ShareGPT conversations"
        if message.get("type") in _RESPONSES:
            return "OpenAI Responses items"
        if _langchain(message) is not None:
            return "Gemini CLI messages" if "timestamp" in message else "LangChain messages"
        if any(kind.startswith(("tool-", "step-start")) for kind in kinds):
            return "Vercel AI messages"
        if "tool_use" in kinds:
            return "Anthropic messages"
        if "parts" in message and kinds == {"None"}:
            return "Gemini contents"
    return "OpenAI-style messages"


def standard(item: dict[str, Any]) -> Iterator[Message]:
    """Marks such as `loss` stay on the messages. A part of an unknown type stays as it is."""
    item = with_folded_keys(_langchain(item) or item)
    kind = item.get("type")
    if "role" not in item and "from" not in item and isinstance(kind, str):
        yield _responses_item(item, kind)
    elif isinstance(item.get("toolCalls"), list):
        yield from _with_results(item)
    elif isinstance(item.get("toolInvocations"), list) and "parts" not in item:
        calls = [{"type": "tool-invocation", "toolInvocation": c} for c in item["toolInvocations"]]
        yield from _by_turn(item, [*calls, *filter(None, [item.get("content")])])
    elif isinstance(parts := first_of(item, "parts", "content"), list) and not _is_data(
        item, parts
    ):
        yield from _by_turn(item, parts)
    else:
        yield _with_error(item)


def _is_data(message: Message, parts: list[Any]) -> bool:
    """A tool may return a list of objects, and those are no parts."""
    wrapped = (
        isinstance(part, dict)
        and (
            part.get("type") in _RESULT_PARTS
            or part.keys() & {"functionResponse", "function_response"}
        )
        for part in parts
    )
    speaker = folded(first_of(message, "role", "from"))
    return speaker in TOOL_ROLES and "parts" not in message and not any(wrapped)


def _langchain(item: dict[str, Any]) -> Message | None:
    """From `messages_to_dict`, `dumpd` or `model_dump`, which name the role in `type`."""
    kind: Any
    if "lc" in item and isinstance(item.get("id"), list) and isinstance(item.get("kwargs"), dict):
        kind, data = "".join(map(str, item["id"][-1:])), item["kwargs"]
    else:
        kind, data = item.get("type"), item.get("data", item)
    if "role" in item or not isinstance(kind, str) or not isinstance(data, dict):
        return None
    role = kind.removesuffix("Chunk").removesuffix("Message").lower()
    if "content" not in data or role not in (*_SPEAKERS, "chat", "function"):
        return None
    if data.get("invalid_tool_calls"):
        return {**data, "role": role, "tool_calls": data["invalid_tool_calls"]}
    extra = data.get("additional_kwargs")
    extra = extra if isinstance(extra, dict) else {}
    calls = data.get("tool_calls") or extra.get("tool_calls")
    return {**extra, **item, "role": role, **data, "tool_calls": calls}


def _responses_item(item: dict[str, Any], kind: str) -> Message:
    if kind == "reasoning":
        parts = item.get("content") or item.get("summary") or []
        texts = (
            part.get("text") for part in expect(parts, list, "a summary") if isinstance(part, dict)
        )
        thought = "\n\n".join(text for text in texts if isinstance(text, str))
        return {"role": "assistant", "content": None, "reasoning": thought}
    if kind in _RESPONSES_RESULTS:
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
    if kind not in _RESPONSES_CALLS:
        return {"role": "assistant", "content": [item]}
    arguments = first_of(item, "arguments", "action")
    call = {"id": item.get("call_id"), "name": item.get("name") or kind.removesuffix("_call")}
    call["arguments"] = {"input": item.get("input")} if kind == "custom_tool_call" else arguments
    return {**item, "role": "assistant", "content": None, "tool_calls": [call]}


def _with_error(message: Message) -> Message:
    """Inspect keeps a tool's error beside its content, and shows it to the model instead."""
    error = message.get("error")
    if message.get("role") == "tool" and isinstance(error, dict) and error.get("message"):
        return message | {"content": f"Error: {error['message']}"}
    return message


def _with_results(item: dict[str, Any]) -> Iterator[Message]:
    """Gemini CLI keeps each call's result inside the call."""
    calls = [expect(call, dict, "a call") for call in item["toolCalls"]]
    yield item | {
        "tool_calls": [{k: v for k, v in call.items() if k != "result"} for call in calls]
    }
    for call in calls:
        result = call.get("result")
        if call.get("status") == "cancelled" and not result:
            yield _result(call.get("id"), DENIED)
        elif isinstance(result, list) and not _is_data({"role": "tool"}, result):
            yield from _by_turn({"role": "user"}, result)
        elif "result" in call:
            yield _result(call.get("id"), result)


def _by_turn(message: Message, parts: list[Any]) -> Iterator[Message]:
    """Results become messages of their own. A Vercel UI message holds several turns."""
    waiting: list[Any] = []
    results: list[Message] = []
    for part in parts:
        said, result = _part(part) if isinstance(part, dict) else (part, None)
        starts_turn = isinstance(part, dict) and part.get("type") == "step-start"
        if results and waiting and (starts_turn or (said is not None and result is None)):
            yield message | {"content": waiting}
            waiting = []
            yield from results
            results = []
        elif results and said is not None and result is None:
            yield from results
            results = []
        waiting += [] if said is None else [said]
        results += [] if result is None else [result]
    if waiting or not results:
        yield _with_error(message | {"content": waiting})
    yield from results


def _part(part: dict[str, Any]) -> tuple[Any, Message | None]:
    """What the part adds to its message, in Anthropic's form, and the result that it holds."""
    kind = part.get("type")
    if (call := first_of(part, "functionCall", "function_call")) is not None and kind is None:
        return _use(expect(call, dict, "a call"), "name", "id"), None
    if (reply := first_of(part, "functionResponse", "function_response")) is not None:
        return None, _result(expect(reply, dict, "a result").get("id"), reply.get("response"))
    if kind is None and "text" not in part:
        return {"type": next(iter(part), "empty")}, None
    if kind is None and part.get("thought") is True:
        return {"type": "thinking", "thinking": part["text"]}, None
    if kind in ("text", "reasoning", "thinking") and "content" in part and "text" not in part:
        return {"type": kind, "text": part["content"]}, None
    if kind == "tool_call":
        return _use(part, "name", "id"), None
    if kind == "tool_call_response":
        return None, _result(part.get("id"), first_of(part, "response", "result"))
    if kind == "step-start":
        return None, None
    if isinstance(kind, str) and (kind.startswith("tool-") or kind == "dynamic-tool"):
        return _vercel(expect(part.get("toolInvocation", part), dict, "a call"), kind)
    return part, None


def _vercel(part: dict[str, Any], kind: str) -> tuple[Any, Message | None]:
    output = first_of(part, "output", "result", "errorText", "error")
    if part.get("state") == "output-denied" or nested(output, "type") == "execution-denied":
        reason = nested(part, "approval.reason") or nested(output, "reason")
        output = f"{DENIED} {reason or ''}".strip()
    if kind in ("tool-result", "tool-error"):
        typed = isinstance(output, dict) and output.keys() == {"type", "value"}
        return None, _result(part.get("toolCallId"), output["value"] if typed else output)
    if "toolCallId" not in part:
        raise BrokenRecord(f"the part {kind[:40]!r} has no 'toolCallId'")
    call = _use({"toolName": kind.removeprefix("tool-"), **part}, "toolName", "toolCallId")
    unanswered = kind == "tool-call" or part.get("state") in _UNFINISHED
    return call, None if unanswered else _result(part["toolCallId"], output)


def _use(call: dict[str, Any], name: str, call_id: str) -> dict[str, Any]:
    arguments = decoded(first_of(call, "args", "arguments", "input") or {}, "a call's arguments")
    return {"type": "tool_use", "id": call.get(call_id), "name": call.get(name), "input": arguments}


def _result(call_id: Any, content: Any) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "content": content}
