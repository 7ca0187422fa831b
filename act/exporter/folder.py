"""Writes a run's weights, with what a stranger needs to prompt them."""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from transformers import GenerationConfig
from transformers.utils import cached_file

from act.config import Settings, validate
from act.config.settings import Seed
from act.data.chats import turns
from act.data.folders import Data, read_data
from act.data.pairs import PairSet
from act.data.questions.folder import QuestionSet
from act.data.questions.question import Question
from act.data.records import State
from act.data.runs import Run
from act.errors import ActError, InputError
from act.exporter.gguf_file import require_writable, write_gguf
from act.exporter.serving import serve_as_trained
from act.methods import measures_of, part_of
from act.models.language_model import LanguageModel
from act.models.loading import load_model
from act.models.template import END_OF_THOUGHT
from act.prompts.messages import (
    BETWEEN_ACTIONS,
    UNCHANGED,
    VALID_ACTIONS,
    messages,
    question_about,
    tagged,
)
from act.prompts.renderer import Renderer
from act.runtime.console import notice
from act.runtime.files import new_folder, require_unused, write_json

FORMAT_VERSION = 1
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)


class ExportSettings(Settings):
    format: Literal["merged", "adapter", "gguf"] = "merged"
    """`merged` is a whole model, `adapter` the LoRA weights alone, and `gguf` is for llama.cpp."""
    dtype: Literal["fp32", "bf16"] = "fp32"
    """In bf16 the folder is half the size, and much of a small adapter is rounded away."""
    seed: Seed = 0


def export(
    run: str | Path,
    out: str | Path,
    *,
    data: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Path:
    """Writes the new folder `out`, whose chat template holds the run's prompt format."""
    chosen = validate(ExportSettings, settings or {}, "export")
    out, source = Path(out), Run.open(Path(run))
    require_unused(out)
    dataset = read_data(Path(data or source.data))
    alone = chosen.format == "adapter"
    if alone and not (source.finished_model() / "adapter_config.json").is_file():
        raise InputError(f"{run} trained all its weights, and has no adapter. Use --format merged.")
    model = load_model(source.finished_model(), "cpu", "fp32", merge=not alone)
    if chosen.format == "gguf":
        require_writable(model.config, model.chat.tokenizer)
    if not all(weight.isfinite().all() for weight in model.module.parameters()):
        raise ActError(
            f"{run} diverged: its weights are not finite. Lower learning_rate, in a new run."
        )
    if source.config.settings.get("load_in_4bit") and not alone:
        notice(f"{run} was trained on 4-bit weights, and is merged into the full ones.")
    if isinstance(dataset, PairSet):
        prompt_format = _prompt_format(source, dataset, model)
        system = _first_state(dataset).system if dataset.manifest.get("simulated") else ""
        tools = {one.tools for one in dataset.episodes_in("train") if one.tools}
    else:
        prompt_format, system, tools = _single_turn_format(source, dataset), "", set()
    serve_as_trained(model.chat, prompt_format, system, tools)
    if chosen.dtype == "bf16":
        model.module.to(torch.bfloat16)
    # The base's sampling defaults would make it another agent than the one that was evaluated.
    stops = sorted(model.chat.stop_ids)
    model.module.generation_config = GenerationConfig()
    with new_folder(out) as partial:
        if chosen.format == "gguf":
            write_gguf(partial / "model.gguf", model.module, model.chat.tokenizer, stops)
        else:
            model.save(partial)
            if model.decoder is not model.causal_lm.base_model:
                _copy_processor(source.config.model, partial)
        # vLLM ignores `do_sample`, and transformers refuses to save this temperature.
        greedy = {"do_sample": False, "temperature": 0.0}
        stopping = {"eos_token_id": stops, "pad_token_id": stops[0]}
        write_json(partial / "generation_config.json", greedy | stopping)
        write_json(partial / "prompt_format.json", prompt_format)
        (partial / "README.md").write_text(_card(source, dataset, prompt_format), encoding="utf-8")
    return out


def _copy_processor(base: str, folder: Path) -> None:
    """A server refuses a multimodal model without these, even for text."""
    for name in _PROCESSOR_FILES:
        with suppress(OSError):
            shutil.copyfile(str(cached_file(base, name)), folder / name)


def _first_state(pairs: PairSet) -> State:
    return next(iter(pairs.episodes_in("train") or pairs.episodes.values())).state(0)


def _prompt_format(run: Run, pairs: PairSet, model: LanguageModel) -> dict[str, Any]:
    """Only a simulator's system prompt is copied: one from a user's logs may be private."""
    settings = run.config.settings
    state = _first_state(pairs)
    renderer = Renderer(model.chat, settings["max_prompt_tokens"])
    native = renderer.is_native(state)
    own = pairs.manifest.get("simulated")
    blank = State(
        "", "", system=state.system if own else "{system}", tools=state.tools and "{tools}"
    )
    judges = "judgment" in measures_of(run)
    judge = settings.get("judge", "direct")
    return {
        "format_version": FORMAT_VERSION,
        "tool_calls": native,
        "system": messages(blank, native=native)[0]["content"],
        "system_role": model.chat.has_system_role,
        "end_of_thought": END_OF_THOUGHT,
        "action": None if native else tagged("{action}"),
        "valid_actions": VALID_ACTIONS if settings["show_admissible"] else None,
        "between_actions": BETWEEN_ACTIONS,
        "unchanged": None if settings.get("repeat_observations", True) else UNCHANGED,
        "request": renderer.request(state, bool(settings.get("think"))) or None,
        "enable_thinking": bool(settings.get("think") or (judges and judge == "reasoned")),
        "question": question_about(("{first}", "{second}"), judge) if judges else None,
        "max_prompt_tokens": settings["max_prompt_tokens"],
    }


def _single_turn_format(run: Run, data: QuestionSet) -> dict[str, Any]:
    listed = all(question.choices for question in data.splits["train"])
    asked = Question("{question}", "", ("{first}", "{second}") * listed).asked(data.checker)
    usual = {"messages": turns(asked), "enable_thinking": run.config.settings.get("think", True)}
    own = part_of(run.stage, "export")
    return {"format_version": FORMAT_VERSION, **(own.prompt_format(asked) if own else usual)}


def _card(run: Run, data: Data, prompt_format: Mapping[str, Any]) -> str:
    base = run.config.model
    local = Path(base).is_absolute()
    templates = Environment(
        loader=PackageLoader("act.exporter", "."),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    train = data.episodes_in("train") if isinstance(data, PairSet) else data.splits["train"]
    facts = {
        "base_model": Path(base).name if local else base,
        "stages": run.config.stages,
        "data": data.manifest.get("env_label") or "logs",
        "training_episodes": len(train),
    }
    return templates.get_template("model_card.md.jinja").render(
        hub_name=None if local else json.dumps(base),
        # As JSON, no name can begin a line, and so none can end the block.
        facts=json.dumps(facts, indent=2),
        form=prompt_format,
    )
