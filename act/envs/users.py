"""A user who is played by a model behind an OpenAI-compatible endpoint."""

import os
from collections.abc import Sequence
from typing import Any

from act.data.chats import after_thought, paragraphs, turns
from act.data.runs import ENDPOINT
from act.errors import SimulatorError

_END = "[END]"
_ROLE = (
    "Play a person who is talking to an assistant. Write only that person's next message. When you "
    f"have what you came for, or see that you will not get it, write {_END} alone."
)
_GREETING = "How can I help?"


class ModelUser:
    def __init__(self, name: str) -> None:
        # OpenAI's client takes a second to import.
        import openai

        self._name, self._errors = name.removeprefix(ENDPOINT), openai.OpenAIError
        self._client = openai.OpenAI(api_key=os.environ.get("OPENAI_API_KEY", "").strip() or "none")

    def answer(self, persona: str, talk: Sequence[str]) -> str | None:
        """`talk` alternates between the user and the agent. None ends the conversation."""
        # To the model that plays the user, the agent is the other party.
        system = {"role": "system", "content": paragraphs(_ROLE, persona)}
        chat: Any = [system, *turns(_GREETING, *talk)]
        try:
            done = self._client.chat.completions.create(model=self._name, messages=chat)
        except self._errors as error:
            # A server's own words may repeat the key.
            status = getattr(error, "status_code", type(error).__name__)
            raise SimulatorError(f"The user's model {self._name} failed ({status}).") from None
        said = after_thought(done.choices[0].message.content or "") if done.choices else ""
        if not said:
            raise SimulatorError(f"The user's model {self._name} said nothing.")
        return None if _END in said else said

    def close(self) -> None:
        self._client.close()
