"""What a chat template writes around a reply, found by rendering probes. No model is named here."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from importlib.resources import files
from typing import Any

from jinja2 import TemplateError

from act.data.chats import Chat, Message, call_message, result_message, with_think_tags
from act.errors import InputError
from act.models.tree import common_prefix

END_OF_THOUGHT = "\n</think>\n\n"
_ASKED, _SAID, _THOUGHT = "probe-7c1f", "probe-2e9a", "probe-b41d"
_USER = {"role": "user", "content": "?"}
_TEXT = {"role": "assistant", "content": _SAID}
_CALL = call_message([("trial_tool", {"place": "home"})])
_RESULT = result_message(_CALL["tool_calls"][0], _ASKED)
_OPEN_TAG = re.compile(r"<[^>]*\Z")
# A prelude strips the space after itself, so an empty output guards the template's own.
_GUARD = '{{- "" }}'
_END_OF_PRELUDE = "{#- The prompt format that act trained ends here. -#}" + _GUARD


class ChatTemplate:
    """A reply is what a finished turn has beyond the generation prompt that a server would send."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.generation_prompt = lru_cache(self._generation_prompt)
        self.lead = lru_cache(self._lead)
        self.has_system_role = self._shows(_SAID, [{"role": "system", "content": _SAID}, _USER])
        self.lead(False)

    def render(self, chat: Chat, prompting: bool = False, **options: Any) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=prompting, **options
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(
                f"The model's chat template refuses this chat: {error}. Use another model."
            ) from error
        return text

    def _generation_prompt(self, after_tool: bool, thinking: bool) -> str:
        """All that follows the last message's own text."""
        rendered = self.render(_context(after_tool), True, enable_thinking=thinking)
        return rendered.rpartition(_ASKED)[2]

    def turn(self, reply: Message, after_tool: bool = False, thinking: bool = False) -> str:
        """What follows the generation prompt in a chat that ends on `reply`."""
        prompt = self.generation_prompt(after_tool, thinking)
        whole = self.render([*_context(after_tool), reply], enable_thinking=thinking)
        whole = whole.partition(_ASKED)[2]
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # The generation prompt holds a thought, empty or still open, that a finished turn lacks.
        shared = _OPEN_TAG.sub("", prompt[: common_prefix(prompt, whole)])
        rest = whole[len(shared) :]
        if _ends_in_thought(prompt) and "</think>" not in rest[:12]:
            return END_OF_THOUGHT + rest
        return rest

    def _lead(self, after_tool: bool) -> str:
        """What comes before the words of a reply that has no thought, such as a channel's name."""
        lead, shown, _ = self.turn(_TEXT, after_tool).partition(_SAID)
        if not shown:
            raise InputError("The model's chat template shows no text replies. Use a chat model.")
        return lead

    def closure(self, after_tool: bool) -> str:
        """The part of the lead that ends a thought, where thinking cannot be turned off."""
        if not _ends_in_thought(self.generation_prompt(after_tool, False)):
            return ""
        closed = re.match(r".*?</think>\s*", self.lead(after_tool), re.S)
        return closed[0] if closed else ""

    def endings(self) -> tuple[str, str]:
        """What follows a reply's words at the end of a chat, and in the middle of one."""
        last, middle = ([_USER, _TEXT], [_USER, _TEXT, _USER])
        return self.render(last).rpartition(_SAID)[2], self.render(middle).rpartition(_SAID)[2]

    def call_endings(self) -> tuple[str, str]:
        """A whole turn that calls a tool, and what then comes before the tool's result."""
        last, middle = self.render([_USER, _CALL]), self.render([_USER, _CALL, _RESULT])
        return self.turn(_CALL), middle[common_prefix(last, middle) :].partition(_ASKED)[0]

    def opens_thought(self, after_tool: bool = False) -> bool:
        return _ends_in_thought(self.generation_prompt(after_tool, True))

    @cached_property
    def shows_calls(self) -> bool:
        chat = _context(after_tool=True)
        return self._shows("trial_tool", chat[:2]) and self._shows(_ASKED, chat)

    @cached_property
    def shows_parallel_calls(self) -> bool:
        return self._shows(_SAID, [_USER, call_message([("trial_tool", {}), (_SAID, {})])])

    @cached_property
    def shows_tools(self) -> bool:
        schema = {"type": "object", "properties": {}}
        function = {"name": _SAID, "description": "?", "parameters": schema}
        return self._shows(_SAID, [_USER], tools=[{"type": "function", "function": function}])

    def with_thought(self, reply: Message, thought: str, after_tool: bool) -> str | None:
        """As `turn`, with the thought where the template puts one. None if it has no such place."""
        for message in _thinking(reply, _THOUGHT):
            with suppress(InputError):
                turn = self.turn(message, after_tool, thinking=True)
                # A template that knows nothing of parts prints them as data.
                if _THOUGHT in turn and not re.search(rf"['\"]{_THOUGHT}", turn):
                    return turn.replace(_THOUGHT, thought.strip())
        return None

    @cached_property
    def thought_frame(self) -> tuple[str, str] | None:
        """What the template writes before a thought and after it, if it shows thoughts at all."""
        # Some show a thought only before a call.
        for reply in (_TEXT, _CALL) if self.shows_calls else (_TEXT,):
            if turn := self.with_thought(reply, _THOUGHT, after_tool=False):
                opening, _, rest = turn.partition(_THOUGHT)
                return opening, rest.removesuffix(
                    self.turn(reply).removeprefix(self.closure(False))
                )
        return None

    @cached_property
    def thought_marks(self) -> tuple[str, str] | None:
        """How this template begins and ends a thought, if it does not use `<think>`."""
        opening, closing = (text.strip() for text in self.thought_frame or ("", ""))
        return (opening, closing) if opening and closing and "think>" not in closing else None

    def plain(self, reply: str) -> str:
        """A reply without the template's own marks, and with any thought in `<think>` tags."""
        if self.thought_marks:
            opening, closing = self.thought_marks
            reply = reply.replace(opening, "<think>").replace(closing, "</think>")
        lead = self.lead(False).strip()
        return reply.replace(lead, "") if lead and "think>" not in lead else reply

    def _shows(self, probe: str, chat: Chat, **options: Any) -> bool:
        try:
            return probe in self.render(chat, **options)
        except InputError:
            return False


def add_tools(tokenizer: Any) -> None:
    """Makes a template that has no tools show them. Other chats come out as before."""
    _rewrite(tokenizer, lambda template: _tools_prelude() + _GUARD + template)


def has_added_tools(tokenizer: Any) -> bool:
    """By the prelude's first line, which must therefore never change."""
    return _tools_prelude().partition("\n")[0] in tokenizer.get_chat_template()


def add_serving_prelude(tokenizer: Any, prelude: str) -> None:
    _rewrite(
        tokenizer, lambda template: prelude + _END_OF_PRELUDE + template if prelude else template
    )


def remove_serving_prelude(tokenizer: Any) -> None:
    """An export's prelude does for a plain client what act's renderer does itself."""
    _rewrite(tokenizer, lambda template: template.rpartition(_END_OF_PRELUDE)[2])


def _rewrite(tokenizer: Any, change: Callable[[str], str]) -> None:
    given = tokenizer.chat_template
    named = isinstance(given, dict)
    tokenizer.chat_template = {k: change(t) for k, t in given.items()} if named else change(given)


def _tools_prelude() -> str:
    return files(__package__).joinpath("tool_template.jinja").read_text("utf-8")


def _context(after_tool: bool) -> Chat:
    return [_USER, _CALL, _RESULT] if after_tool else [{"role": "user", "content": _ASKED}]


def _thinking(reply: Message, thought: str) -> list[Message]:
    """The two ways in which templates take a thought: under a key, or as a part of the content."""
    parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": reply["content"]}]
    keys = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought)
    return [reply | keys, reply | {"content": parts}]


def _ends_in_thought(prompt: str) -> bool:
    return with_think_tags(prompt).rstrip().endswith("<think>")
