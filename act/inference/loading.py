"""A model and its renderer, as settings describe them."""

from pathlib import Path

from act.config.settings import ModelSettings, PromptSettings
from act.models.language_model import LanguageModel
from act.models.loading import Tuning, load_model
from act.prompts.renderer import MAX_ACTION_TOKENS, Renderer


def load(
    source: str | Path, settings: ModelSettings, tuning: Tuning | None = None
) -> LanguageModel:
    return load_model(source, settings.device, settings.dtype, tuning, settings.load_in_4bit)


def renderer_for(model: LanguageModel, settings: PromptSettings) -> Renderer:
    limits = settings.max_prompt_tokens, model.context_tokens
    shown = settings.show_admissible, settings.repeat_observations
    return Renderer(model.chat, *limits, *shown).reserving(MAX_ACTION_TOKENS)
