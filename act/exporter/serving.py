"""The chat template and response template with which a server prompts a model as it was trained."""

import json
import re
from collections.abc import Iterable, Mapping
from importlib.resources import files
from typing import Any

from act.models.chat import ChatEncoder
from act.models.template import add_serving_prelude, has_added_tools
from act.prompts.call_forms import HERMES
from act.prompts.messages import INSTRUCTION, TOOLS_AS_TEXT


def serve_as_trained(
    chat: ChatEncoder, form: Mapping[str, Any], system: str, tools: Iterable[str] = ()
) -> None:
    """Changes the tokenizer's templates. `system` is for a client that sends no system prompt.

    `tools` are the lists of schemas that the model was trained with, as JSON.
    """
    tokenizer, thinks = chat.tokenizer, str(bool(form["enable_thinking"])).lower()
    if has_added_tools(tokenizer):
        tokenizer.response_template = _response_template(chat)
    prelude = ""
    if "enable_thinking" in str(tokenizer.chat_template):
        prelude += f"{{%- set enable_thinking = enable_thinking | default({thinks}) -%}}\n"
    if form.get("action") or form.get("tool_calls"):
        prelude += _template("plain_turns")
    functions = (one.get("function") for some in tools for one in json.loads(some))
    described = {one.get("description") for one in functions if isinstance(one, dict)}
    if None in described and "" not in described:
        prelude += _template("undescribed_tools")
    if form.get("action"):
        values = {
            "system": system,
            "system_role": form["system_role"],
            "instruction": INSTRUCTION,
            "tools": TOOLS_AS_TEXT,
            "unchanged": form["unchanged"] or "",
            "request": form["request"] or "",
        }
        for name, value in values.items():
            prelude += f"{{%- set act_{name} = {json.dumps(value, ensure_ascii=False)} -%}}\n"
        prelude += _template("prompt_format")
    add_serving_prelude(tokenizer, prelude)


def _template(name: str) -> str:
    return files(__package__).joinpath(f"{name}.jinja").read_text("utf-8")


def _response_template(chat: ChatEncoder) -> dict[str, Any]:
    """transformers knows how the usual families write calls, but not a model that act taught to."""
    stops = "|".join(re.escape(chat.spell([token])) for token in sorted(chat.stop_ids))
    return {
        "defaults": {"role": "assistant"},
        "start_anchor": chat.template.generation_prompt(False, False),
        "fields": {"tool_calls": HERMES, "content": {"close_pattern": rf"\s*(?:{stops})"}},
    }
