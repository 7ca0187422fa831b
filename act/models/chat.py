"""Chats into token ids, through the model's own template."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

from jinja2 import TemplateError

from act.data.chats import Message
from act.errors import InputError
from act.models.tree import Tokens, common_prefix

# A noncharacter, which Unicode reserves for a program's internal use.
_MARK = "\ufdd0"
_PROBE = "probe-7c1f"
_ASKING = {"role": "user", "content": "?"}
END_OF_THOUGHT = "\n</think>\n\n"
_CACHED_PIECES = 16_384


class ChatEncoder:
    """Encodes prompts and replies as the template would, keeping their text as text.

    A special token spelled out in a message is encoded as ordinary characters, so an observation
    cannot end a turn or open one.
    """

    def __init__(self, tokenizer: Any, stop_ids: Iterable[int] = ()) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        special = {index: token for index, token in added.items() if token.special}
        self._reserved = sorted((token.content for token in special.values()), key=len)[::-1]
        self._reserved.append(_MARK)
        self._spelled = re.compile("|".join(map(re.escape, self._reserved)))
        # The tokenizer never merges across a special token, so the turns between them are cached.
        starts = [re.escape(token.content) for token in special.values() if not token.lstrip]
        self._turn_start = re.compile(f"(?={'|'.join(starts) or '(?!)'})")
        self._encode = lru_cache(_CACHED_PIECES)(self._tokenise)
        self.has_system_role = self._accepts_system()
        declared = {*stop_ids, tokenizer.eos_token_id} - {None}
        self.end_of_turn = self._find_end_of_turn(declared, set(special))
        self.stop_ids = frozenset({*declared, self.end_of_turn[-1]})
        self.opens_thought = _ends_in_thought(self._render([_ASKING], True, enable_thinking=True))

    def prompt(
        self, messages: Sequence[Message], thinking: bool = False, tools: Any = None
    ) -> Tokens:
        """The chat up to where the assistant speaks. `thinking` is for templates with that mode."""
        safe = self._escape(list(messages))
        if safe[0]["role"] == "system" and not self.has_system_role:
            system, first, *rest = safe
            safe = [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest]
        text = self._render(safe, True, enable_thinking=thinking, tools=self._escape(tools) or None)
        return self._encode_rendered(text if thinking else _without_thought(text))

    def tool_reply(self, message: Message) -> Tokens:
        """An assistant's tool calls as the template writes them, through the end of the turn."""
        opening = _without_thought(self._render([_ASKING], True, enable_thinking=False))
        whole = self._render([_ASKING, self._escape(message)], enable_thinking=False)
        tokens = self._encode_rendered(whole[common_prefix(opening, whole) :])
        end = next((i for i, token in enumerate(tokens) if token in self.stop_ids), None)
        return tokens + self.end_of_turn if end is None else tokens[: end + 1]

    def text(self, text: str) -> Tokens:
        """Part of a reply."""
        return self._encode(text, True)

    def reply(self, text: str) -> Tokens:
        """A whole reply, through the token that ends the turn."""
        return self.text(text) + self.end_of_turn

    def decode(self, tokens: Sequence[int]) -> str:
        """A reply's text, without the token that stopped it."""
        if tokens and tokens[-1] in self.stop_ids:
            tokens = tokens[:-1]
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._spelled.sub(lambda m: f"{_MARK}{self._reserved.index(m[0])}{_MARK}", value)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return list(map(self._escape, value)) if isinstance(value, list) else value

    def _encode_rendered(self, text: str) -> Tokens:
        pieces: list[Tokens] = []
        for index, part in enumerate(text.split(_MARK)):
            if index % 2:
                pieces.append(self.text(self._reserved[int(part)]))
            else:
                pieces += (self._encode(turn, False) for turn in self._turn_start.split(part))
        return tuple(chain.from_iterable(pieces))

    def _tokenise(self, text: str, as_text: bool) -> Tokens:
        options = {"add_special_tokens": False, "split_special_tokens": as_text, "verbose": False}
        return tuple(self.tokenizer.encode(text, **options))

    def _render(self, chat: Sequence[Message], prompting: bool = False, **options: Any) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=prompting, **options
            )
        except (TemplateError, TypeError) as error:
            raise InputError(
                f"The model's chat template refuses this chat: {error}. Use another model."
            ) from error
        return text

    def _accepts_system(self) -> bool:
        chat = [{"role": "system", "content": _PROBE}, _ASKING]
        try:
            return _PROBE in self._render(chat)
        except InputError:
            return False

    def _find_end_of_turn(self, declared: set[int], special: set[int]) -> Tokens:
        chat = [_ASKING, {"role": "assistant", "content": _PROBE}]
        after = self._encode(self._render(chat).rpartition(_PROBE)[2], False)
        for index, token in enumerate(after):
            if token in declared or token in special:
                return after[: index + 1]
        if self.tokenizer.eos_token_id is None:
            raise InputError("The model has no token that ends a turn. Use a chat model.")
        return (self.tokenizer.eos_token_id,)


def _ends_in_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith("<think>")


def _without_thought(prompt: str) -> str:
    """Closes the thought of a template that cannot turn thinking off."""
    return prompt + END_OF_THOUGHT if _ends_in_thought(prompt) else prompt
