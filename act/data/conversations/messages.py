"""The one message model: OpenAI, Anthropic and ShareGPT messages, as turns."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from act.data.chats import paragraphs
from act.data.conversations.draft import decoded, expect, first_of
from act.data.conversations.items import TOOL_ROLES, is_message, standard
from act.data.conversations.marks import is_cut_off, is_to_be_learnt
from act.data.sources.decoding import BrokenRecord
from act.data.sources.fields import UnknownValue, folded
from act.data.tool_calls import Call

_CALLERS = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "environment"), "user"),
    **dict.fromkeys(("assistant", "gpt", "ai", "model", "agent", "bot", "gemini"), "assistant"),
    **dict.fromkeys(_CALLERS, "assistant"),
    **dict.fromkeys(TOOL_ROLES, "tool"),
}
_MEDIA = re.compile(r"image|audio|video|document|file|inline_?data|source", re.I)
# The provider ran these itself, so they are none of the agent's calls.
_HOSTED = re.compile(r"server_tool|web_(search|fetch)|file_search|code_(execution|interpreter)")
TAGGED_CALL = re.compile(
    r"<think>(?:(?!<think>).)*?</think>|<tool_call>(.*?)(?:</tool_call>|(?=<tool_call>)|\Z)", re.S
)
"""Also matches a thought, without its group, so that a call which is only drafted there is none."""
_TOOL_NAME = re.compile(r"[^\s(){}]+")
_ARGUMENTS = ("arguments", "input", "args", "parameters")


@dataclass(slots=True)
class Turn:
    role: str
    text: str
    calls: list[Call] = field(default_factory=list)
    ids: list[Any] = field(default_factory=list)
    """Those of an assistant's calls, or the one that a tool's result answers."""
    learnt: bool = True
    thought: str = ""
    cut_off: bool = False


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_message(value[0])


def read_turns(messages: list[Any], left_out: Counter[str]) -> list[Turn]:
    turns: list[Turn] = []
    for number, message in enumerate(messages, start=1):
        try:
            # Arrow's JSON type holds each message as text.
            is_text = isinstance(message, str) and message.startswith("{")
            for one in standard(expect(decoded(message, "it") if is_text else message, dict, "it")):
                turns += _turns(one, left_out)
        except UnknownValue:
            raise
        except BrokenRecord as error:
            raise BrokenRecord(f"in message {number}, {error}") from None
    return turns


def _turns(message: dict[str, Any], left_out: Counter[str]) -> list[Turn]:
    speaker = folded(expect(first_of(message, "role", "from"), str, "'role'"))
    if speaker not in _ROLES:
        raise UnknownValue("role", speaker, "role_values", "system, user, assistant or tool")
    if message.get("name") in ("example_user", "example_assistant") or message.get("is_demo"):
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
    if turn.role == "assistant":
        turn.learnt, turn.cut_off = is_to_be_learnt(message), is_cut_off(message)
        _add_thought(
            turn, first_of(message, "reasoning_content", "reasoning", "thinking"), left_out
        )
    results: list[Turn] = []
    if speaker in _CALLERS and not message.get("tool_calls"):
        calls = decoded(content, "the call")
    else:
        calls = decoded(message.get("tool_calls") or message.get("function_call") or [], "the call")
        turn.text = _read_parts(content, turn, results, left_out)
    if calls:
        # LangChain has a provider's calls both among the parts and beside them.
        turn.calls, turn.ids = [], []
    for call in calls if isinstance(calls, list) else [calls]:
        _add_call(turn, decoded(call, "a call"))
    if turn.role == "assistant" and has_tagged_json(turn.text):
        _take_tagged_calls(turn)
    return results if results and not turn.text else [*results, turn]


def _add_thought(turn: Turn, thought: Any, left_out: Counter[str]) -> None:
    left_out["thoughts"] += bool(thought)
    if isinstance(thought, str):
        turn.thought = paragraphs(turn.thought, thought.strip())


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
            _add_thought(turn, first_of(part, "thinking", "reasoning", "text") or True, left_out)
        elif re.search("call|tool", kind) and not _HOSTED.search(kind):
            raise BrokenRecord(f"the part {kind[:40]!r} may be a call, and act cannot read it")
        else:
            left_out["non_text_parts" if _MEDIA.search(kind) else f"unknown_parts/{kind[:40]}"] += 1
            if turn.role != "assistant":
                texts.append(f"[{kind.removesuffix('_url')}]")
    return "\n".join(texts)


def plain_text(content: Any, left_out: Counter[str]) -> str:
    return _read_parts(content, Turn("user", ""), [], left_out)


def _result(content: Any, left_out: Counter[str]) -> str:
    """Some loggers keep what a tool returned as data, and not as the text that was sent."""
    kinds = ("text", "input_text", "output_text", "image", "image_url", "document")
    are_parts = isinstance(content, list) and any(
        isinstance(part, dict) and part.get("type") in kinds for part in content
    )
    if content is None or isinstance(content, str) or are_parts:
        return plain_text(content, left_out)
    return _json_text(content)


def _add_call(turn: Turn, call: Any) -> None:
    function = expect(call, dict, "a call").get("function") or call
    function = expect(
        call | {"name": function} if isinstance(function, str) else function, dict, "'function'"
    )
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


def has_tagged_json(text: Any) -> bool:
    """Whether it has `<tool_call>` tags that should hold JSON. `<function=` markup is not JSON."""
    return isinstance(text, str) and "<tool_call>" in text and "<function=" not in text


def _take_tagged_calls(turn: Turn) -> None:
    """Reads the calls of a log that holds the model's raw text, as Hermes and Qwen write it."""
    tagged = [match for match in TAGGED_CALL.finditer(turn.text) if match[1] is not None]
    for match in tagged:
        _add_call(turn, decoded(match[1], "the text in <tool_call>"))
    if tagged:
        turn.text = turn.text[: tagged[0].start()]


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
            schema = first_of(
                tool, "parameters", "input_schema", "inputSchema", "parametersJsonSchema"
            )
            tool = {"type": "function", "function": function | {"parameters": schema}}
        if isinstance(function := tool.get("function"), dict) and function.get("parameters"):
            schema = decoded(function["parameters"], "a tool's parameters")
            tool = tool | {"function": function | {"parameters": schema}}
        tools.append(_without_null_keywords(tool))
    return _json_text(tools) if tools else None


def _without_null_keywords(schema: Any, are_properties: bool = False) -> Any:
    """Arrow fills every tool with the others' keys. In a schema, null is only ever a value."""
    if isinstance(schema, list):
        return list(map(_without_null_keywords, schema))
    if not isinstance(schema, dict):
        return schema
    values = () if are_properties else ("default", "const", "enum", "examples")
    return {
        key: item if key in values else _without_null_keywords(item, key == "properties")
        for key, item in schema.items()
        if item is not None or key in values[:2]
    }


def _json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
