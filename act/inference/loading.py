"""Opens a model, its renderer or an endpoint, as settings describe them."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from act.config.settings import ModelSettings, PromptSettings
from act.data.runs import ENDPOINT, model_source
from act.errors import InputError
from act.inference.generators import LocalGenerator, TextGenerator
from act.inference.protocol import Sampler
from act.inference.split import SplitSampler
from act.models.language_model import LanguageModel
from act.models.loading import Tuning, load_model
from act.prompts.renderer import MAX_ACTION_TOKENS, Renderer
from act.runtime import ranks


def load(
    source: str | Path, settings: ModelSettings, tuning: Tuning | None = None
) -> LanguageModel:
    return load_model(source, settings.device, settings.dtype, tuning, settings.load_in_4bit)


def renderer_for(model: LanguageModel, settings: PromptSettings) -> Renderer:
    limits = settings.max_prompt_tokens, model.context_tokens
    shown = settings.show_admissible, settings.repeat_observations
    return Renderer(model.chat, *limits, *shown).reserving(MAX_ACTION_TOKENS)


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
