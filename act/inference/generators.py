"""Frozen models, asked in text. One runs in this job or behind an endpoint."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from act.config.settings import ModelSettings
from act.data.chats import Chat
from act.data.records import State
from act.data.runs import ENDPOINT, model_source
from act.errors import InputError
from act.inference.loading import load, renderer_for
from act.inference.protocol import Reply, Sampler, SamplingParams
from act.inference.split import SplitSampler
from act.models.language_model import LanguageModel
from act.models.tree import Tokens
from act.prompts.renderer import Renderer
from act.runtime import ranks


class TextGenerator(Protocol):
    def reserving(self, reply_tokens: int) -> "TextGenerator":
        """One that leaves room in the context for replies this long."""

    def act(
        self, states: Sequence[State], sampling: SamplingParams, think: bool
    ) -> list[list[str | None]]:
        """`sampling.count` actions a state; None for a reply that names none."""

    def ask(
        self, cases: Sequence[tuple[State, str]], sampling: SamplingParams, think: bool
    ) -> list[Reply]:
        """One reply to each question about a state."""

    def answer(self, chats: Sequence[Chat], sampling: SamplingParams, think: bool) -> list[Reply]:
        """One reply to each chat that is about no state."""


@dataclass(frozen=True)
class LocalGenerator:
    model: LanguageModel
    sampler: Sampler
    renderer: Renderer

    def reserving(self, reply_tokens: int) -> "LocalGenerator":
        return replace(self, renderer=self.renderer.reserving(reply_tokens))

    def act(
        self, states: Sequence[State], sampling: SamplingParams, think: bool
    ) -> list[list[str | None]]:
        prompts = [self.renderer.acting(state, think) for state in states]
        return [
            [self.renderer.read(state, sample.text, sample.truncated, think) for sample in group]
            for state, group in zip(states, self.sampler.sample(prompts, sampling), strict=True)
        ]

    def ask(
        self, cases: Sequence[tuple[State, str]], sampling: SamplingParams, think: bool
    ) -> list[Reply]:
        return self._replies(
            [self.renderer.asking(*case, think) for case in cases], sampling, think
        )

    def answer(self, chats: Sequence[Chat], sampling: SamplingParams, think: bool) -> list[Reply]:
        return self._replies([self.renderer.alone(chat, think) for chat in chats], sampling, think)

    def _replies(self, prompts: list[Tokens], sampling: SamplingParams, think: bool) -> list[Reply]:
        opening = "<think>" if think and self.renderer.chat.opens_thought else ""
        drawn = self.sampler.sample(prompts, sampling)
        return [Reply(opening + sample.text, sample.truncated) for (sample,) in drawn]


@contextmanager
def open_generator(name: str | Path, settings: ModelSettings) -> Iterator[TextGenerator]:
    """`name` is a run, a model, or `openai:` and the name that an endpoint serves."""
    if not str(name).startswith(ENDPOINT):
        model, sampler = _load(model_source(name), settings)
        generator = LocalGenerator(model, sampler, renderer_for(model, settings))
        yield generator
        generator.renderer.report()
        return
    if name == ENDPOINT:
        raise InputError(f"{ENDPOINT} names no model. Write {ENDPOINT}NAME.")
    # OpenAI's client takes a second to import.
    from act.inference.endpoint import Endpoint

    with closing(Endpoint(str(name).removeprefix(ENDPOINT), settings)) as endpoint:
        yield endpoint


@ranks.together
def _load(source: str | Path, settings: ModelSettings) -> tuple[LanguageModel, Sampler]:
    """Each rank holds the whole model."""
    model = ranks.mirror(load(source, settings))
    return model, SplitSampler(model, settings.samples_per_batch)


def require_fit(
    generator: TextGenerator, chats: Iterable[Chat], think: bool, spare: int = 0
) -> None:
    """Refuses a chat that is too long before any is answered. An endpoint's limit is unknown."""
    if isinstance(generator, LocalGenerator):
        for chat in chats:
            generator.renderer.alone(chat, think, spare)
