"""OpenAI, Anthropic and ShareGPT messages, as turns of one kind."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from act.data.sources.decoding import BrokenRecord
from act.data.tool_calls import Call
from act_data_builders.logs.draft import decoded, expect, first_of

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "environment"), "user"),
    **dict.fromkeys(("assistant", "gpt", "ai", "model", "agent", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response"), "tool"),
}
_TOOL_NAME = re.compile(r"[^\s(){}]+")
_ARGUMENTS = ("arguments", "input", "args", "parameters")


@dataclass(slots=True)
class Turn:
    role: str
    text: str
    calls: list[Call] = field(default_factory=list)
    ids: list[Any] = field(default_factory=list)
    """Those of an assistant's calls, or the one that a tool's result answers."""
    loss: bool = True
    weighted: bool = True


def is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def dialect(messages: list[Any]) -> str:
    if any("from" in message for message in messages):
        return "ShareGPT conversations"
    lists = (m["content"] for m in messages if isinstance(m.get("content"), list))
    if any(isinstance(p, dict) and p.get("type") == "tool_use" for parts in lists for p in parts):
        return "Anthropic messages"
    return "OpenAI-style messages"


def read_turns(messages: list[Any], left_out: Counter[str]) -> list[Turn]:
    turns: list[Turn] = []
    for number, message in enumerate(messages, start=1):
        try:
            turns += _turns(expect(message, dict, "it"), left_out)
        except BrokenRecord as error:
            raise BrokenRecord(f"in message {number}, {error}") from None
    return turns


def _turns(message: dict[str, Any], left_out: Counter[str]) -> list[Turn]:
    speaker = expect(first_of(message, "role", "from"), str, "'role'").lower()
    if speaker not in _ROLES:
        raise BrokenRecord(f"the role {speaker[:40]!r} is not system, user, assistant or tool")
    if message.get("name") in ("example_user", "example_assistant"):
        left_out["few_shot_turns"] += 1
        return []
    if not message.keys() & {"content", "value", "tool_calls", "function_call", "refusal"}:
        # An empty result or reply has no content, once nulls are gone.
        is_empty = _ROLES[speaker] == "tool" or message == {"role": "assistant"}
        expect("" if is_empty else None, str, "'content'")
    content = first_of(message, "content", "value", "refusal")
    turn = Turn(_ROLES[speaker], "")
    is_tagged = isinstance(content, str) and content.lstrip().startswith("<tool_response>")
    if is_tagged and turn.role in ("tool", "user"):
        return _tagged_results(content, message.get("tool_call_id"))
    if turn.role == "tool":
        return [Turn("tool", _result(content, left_out), ids=[message.get("tool_call_id")])]
    turn.loss, turn.weighted = message.get("loss") is not False, message.get("weight") != 0
    results: list[Turn] = []
    if speaker == "function_call":
        calls = decoded(content, "the call")
    else:
        calls = decoded(message.get("tool_calls") or message.get("function_call") or [], "the call")
        turn.text = _read_parts(content, turn, results, left_out)
    for call in calls if isinstance(calls, list) else [calls]:
        _add_call(turn, call)
    if turn.role == "assistant" and "<tool_call>" in turn.text:
        _take_tagged_calls(turn)
    if message.get("reasoning_content") or message.get("reasoning"):
        left_out["thoughts"] += 1
    return results if results and not turn.text else [*results, turn]


def _read_parts(content: Any, turn: Turn, results: list[Turn], left_out: Counter[str]) -> str:
    """The text of a message. Its calls go to `turn`, and its tool results to `results`."""
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in [content] if isinstance(content, dict) else expect(content, list, "'content'"):
        if isinstance(part, str):
            texts.append(part)
            continue
        kind = expect(expect(part, dict, "a part").get("type", "text"), str, "a part's 'type'")
        if kind in ("text", "input_text", "output_text", "refusal"):
            texts.append(expect(first_of(part, "text", "refusal"), str, "a part's 'text'"))
        elif kind == "tool_use":
            _add_call(turn, part)
        elif kind == "tool_result":
            text = _result(part.get("content"), left_out)
            results.append(Turn("tool", text, ids=[part.get("tool_use_id")]))
        elif kind in ("thinking", "redacted_thinking", "reasoning"):
            left_out["thoughts"] += 1
        else:
            left_out["non_text_parts"] += 1
            if turn.role != "assistant":
                texts.append(f"[{kind.removesuffix('_url')}]")
    return "\n".join(texts)


def plain_text(content: Any, left_out: Counter[str]) -> str:
    return _read_parts(content, Turn("user", ""), [], left_out)


def _result(content: Any, left_out: Counter[str]) -> str:
    """Some loggers keep what a tool returned as data, and not as the text that was sent."""
    kinds = ("text", "image", "image_url", "document")
    are_parts = isinstance(content, list) and any(
        isinstance(part, dict) and part.get("type") in kinds for part in content
    )
    if content is None or isinstance(content, str) or are_parts:
        return plain_text(content, left_out)
    return _json_text(content)


def _add_call(turn: Turn, call: Any) -> None:
    function = expect(expect(call, dict, "a call").get("function") or call, dict, "'function'")
    name = expect(function.get("name"), str, "a call's 'name'")
    if not _TOOL_NAME.fullmatch(name):
        raise BrokenRecord(f"the tool name {name[:40]!r} is empty, or has a space or bracket")
    subject = f"the arguments of {name[:40]}"
    given = first_of(function, *_ARGUMENTS)
    if given is None and any(isinstance(value, dict) and value for value in function.values()):
        raise BrokenRecord(f"{subject} are under none of the keys {', '.join(_ARGUMENTS)}")
    arguments = decoded(given or {}, f"the text of {subject}")
    turn.calls.append((name, expect({} if arguments is None else arguments, dict, subject)))
    turn.ids.append(call.get("id"))


def _take_tagged_calls(turn: Turn) -> None:
    """Reads the calls of a log that holds the model's raw text, as Hermes and Qwen write it."""
    turn.text, *tagged = turn.text.split("<tool_call>")
    for text in tagged:
        _add_call(turn, decoded(text.partition("</tool_call>")[0], "the text in <tool_call>"))


def _tagged_results(text: str, call_id: Any) -> list[Turn]:
    blocks = [part.partition("</tool_response>") for part in text.split("<tool_response>")[1:]]
    answered = call_id if len(blocks) == 1 else None
    results = [Turn("tool", inside.strip(), ids=[answered]) for inside, _, _ in blocks]
    return results + [Turn("user", after.strip()) for _, _, after in blocks if after.strip()]


def read_tools(definitions: Any) -> str | None:
    """OpenAI-style definitions as JSON text, from that style, Anthropic's or bare functions."""
    tools = []
    for definition in expect(decoded(definitions or [], "'tools'"), list, "'tools'"):
        tool = expect(decoded(definition, "a tool"), dict, "each of 'tools'")
        if "function" not in tool and "name" in tool:
            function = {key: tool[key] for key in ("name", "description", "strict") if key in tool}
            if (schema := first_of(tool, "parameters", "input_schema")) is not None:
                function["parameters"] = decoded(schema, "a tool's parameters")
            tool = {"type": "function", "function": function}
        tools.append(tool)
    return _json_text(tools) if tools else None


def _json_text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False, default=str)
