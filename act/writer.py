"""A trained critique writer, for a program that has its own task model."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from act.config import merge, validate
from act.console import notice
from act.prompts import after_thought
from act.questions.question import Question
from act.questions.repair import writer_chat
from act.runs import PASSED_TO_SUCCESSORS, Run, trained_with
from act.sampling.protocol import Sampling
from act.settings import ModelSettings
from act.speakers import open_speaker


class _WriterSettings(ModelSettings):
    max_critique_tokens: PositiveInt = 64


class CritiqueWriter(ExitStack):
    """Loads an `rl4f` run. Use it in a `with` block, or `close` it."""

    def __init__(self, run: str | Path, *, settings: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        trained = trained_with(run, (*PASSED_TO_SUCCESSORS, "max_critique_tokens"))
        chosen = validate(_WriterSettings, merge(trained, settings or {}), "the critique writer")
        self._checker = Run.open(Path(run)).config.checker or ""
        self._speaker = self.enter_context(open_speaker(run, chosen))
        self._speaker.reserve(chosen.max_critique_tokens)
        self._sampling = Sampling(chosen.max_critique_tokens, temperature=0)

    def critique(self, question: str, answer: str) -> str:
        chat = writer_chat(Question(question, "").asked(self._checker), answer)
        (reply,) = self._speaker.answer([chat], self._sampling, False)
        if reply.truncated:
            notice("The critique was cut at max_critique_tokens.")
        return after_thought(reply.text)

    def repair(
        self, question: str, answer: str, revise: Callable[[str, str, str], str], rounds: int = 1
    ) -> str:
        """`revise(question, answer, critique)` asks your own model, and returns its new answer."""
        for _ in range(rounds):
            answer = revise(question, answer, self.critique(question, answer))
        return answer
