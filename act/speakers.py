"""Frozen models, asked in text. One runs in this job or behind an endpoint."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from act import ranks
from act.errors import InputError
from act.models.language_model import LanguageModel
from act.models.tree import Tokens
from act.prompter import Prompter
from act.prompts import Chat
from act.records import State
from act.runs import ENDPOINT, model_source
from act.sampling.protocol import Reply, Sampler, Sampling
from act.sampling.split import SplitSampler
from act.settings import ModelSettings


class Speaker(Protocol):
    def reserve(self, reply_tokens: int) -> None:
        """Leaves room in the context for replies this long."""

    def act(
        self, states: Sequence[State], sampling: Sampling, think: bool
    ) -> list[list[str | None]]:
        """`sampling.count` actions a state; None for a reply that names none."""

    def ask(
        self, cases: Sequence[tuple[State, str]], sampling: Sampling, think: bool
    ) -> list[Reply]:
        """One reply to each question about a state."""

    def answer(self, chats: Sequence[Chat], sampling: Sampling, think: bool) -> list[Reply]:
        """One reply to each chat that is about no state."""


@dataclass(frozen=True)
class LocalSpeaker:
    model: LanguageModel
    sampler: Sampler
    prompter: Prompter

    def reserve(self, reply_tokens: int) -> None:
        self.prompter.reserve(reply_tokens)

    def act(
        self, states: Sequence[State], sampling: Sampling, think: bool
    ) -> list[list[str | None]]:
        prompts = [self.prompter.acting(state, think) for state in states]
        return [
            [self.prompter.read(state, sample.text, sample.truncated, think) for sample in group]
            for state, group in zip(states, self.sampler.sample(prompts, sampling), strict=True)
        ]

    def ask(
        self, cases: Sequence[tuple[State, str]], sampling: Sampling, think: bool
    ) -> list[Reply]:
        return self._replies(
            [self.prompter.asking(*case, think) for case in cases], sampling, think
        )

    def answer(self, chats: Sequence[Chat], sampling: Sampling, think: bool) -> list[Reply]:
        return self._replies([self.prompter.alone(chat, think) for chat in chats], sampling, think)

    def _replies(self, prompts: list[Tokens], sampling: Sampling, think: bool) -> list[Reply]:
        opening = "<think>" if think and self.prompter.chat.opens_thought else ""
        drawn = self.sampler.sample(prompts, sampling)
        return [Reply(opening + sample.text, sample.truncated) for (sample,) in drawn]


@contextmanager
def open_speaker(name: str | Path, settings: ModelSettings) -> Iterator[Speaker]:
    """`name` is a run, a model, or `openai:` and the name that an endpoint serves."""
    if not str(name).startswith(ENDPOINT):
        model, sampler = _load(model_source(name), settings)
        speaker = LocalSpeaker(model, sampler, settings.prompter(model))
        yield speaker
        speaker.prompter.report()
        return
    if name == ENDPOINT:
        raise InputError(f"{ENDPOINT} names no model. Write {ENDPOINT}NAME.")
    # OpenAI's client takes a second to import.
    from act.endpoint import Endpoint

    with closing(Endpoint(str(name).removeprefix(ENDPOINT), settings)) as endpoint:
        yield endpoint


@ranks.together
def _load(source: str | Path, settings: ModelSettings) -> tuple[LanguageModel, Sampler]:
    """Each rank holds the whole model."""
    model = ranks.mirror(settings.load(source))
    return model, SplitSampler(model, settings.samples_per_batch)


def require_fit(speaker: Speaker, chats: Iterable[Chat], think: bool, spare: int = 0) -> None:
    """Refuses a chat that is too long before any is answered. An endpoint's limit is unknown."""
    if isinstance(speaker, LocalSpeaker):
        for chat in chats:
            speaker.prompter.alone(chat, think, spare)
