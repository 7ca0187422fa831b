"""A run as a whole model, with what a stranger needs to prompt it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from transformers import GenerationConfig

from act.config import Settings, validate
from act.console import notice
from act.files import new_folder, require_unused, write_json
from act.methods import method_for
from act.models.chat import END_OF_THOUGHT
from act.models.language_model import LanguageModel
from act.models.loading import load_model
from act.pairs import PairSet, read_pairs
from act.prompter import Prompter
from act.prompts import (
    BETWEEN_ACTIONS,
    THINK_FIRST,
    VALID_ACTIONS,
    messages,
    question_about,
    tagged,
)
from act.records import State
from act.runs import Run
from act.settings import Seed

FORMAT_VERSION = 1


class ExportSettings(Settings):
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
    """Merges the run's adapter into its base, and writes the new folder `out`."""
    chosen = validate(ExportSettings, settings or {}, "export")
    out, source = Path(out), Run.open(Path(run))
    require_unused(out)
    pairs = read_pairs(Path(data or source.data))
    model = load_model(source.finished_model(), "cpu", "fp32")
    if source.config.settings.get("load_in_4bit"):
        notice(f"{run} was trained on 4-bit weights, and is merged into the full ones.")
    prompt_format = _prompt_format(source, pairs, model)
    if chosen.dtype == "bf16":
        model.module.to(torch.bfloat16)
    # The base's sampling defaults would make it another agent than the one that was evaluated.
    stops = sorted(model.chat.stop_ids)
    model.module.generation_config = GenerationConfig()
    with new_folder(out) as partial:
        model.save(partial)
        # vLLM ignores `do_sample`, and transformers refuses to save this temperature.
        greedy = {"do_sample": False, "temperature": 0.0}
        stopping = {"eos_token_id": stops, "pad_token_id": stops[0]}
        write_json(partial / "generation_config.json", greedy | stopping)
        write_json(partial / "prompt_format.json", prompt_format)
        (partial / "README.md").write_text(_card(source, pairs, prompt_format), encoding="utf-8")
    return out


def _prompt_format(run: Run, pairs: PairSet, model: LanguageModel) -> dict[str, Any]:
    """Only a simulator's system prompt is copied: one from a user's logs may be private."""
    settings = run.config.settings
    state = next(iter(pairs.episodes_in("train") or pairs.episodes.values())).state(0)
    native = Prompter(model.chat, settings["max_prompt_tokens"]).is_native(state)
    own = pairs.manifest.get("simulated")
    blank = State(
        "", "", system=state.system if own else "{system}", tools=state.tools and "{tools}"
    )
    judges = "judgment" in method_for(run.stage).measures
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
        "request": THINK_FIRST if settings.get("think") else None,
        "enable_thinking": bool(settings.get("think") or (judges and judge == "reasoned")),
        "question": question_about(("{first}", "{second}"), judge) if judges else None,
        "max_prompt_tokens": settings["max_prompt_tokens"],
    }


def _card(run: Run, pairs: PairSet, prompt_format: Mapping[str, Any]) -> str:
    base = run.config.model
    local = Path(base).is_absolute()
    templates = Environment(
        loader=PackageLoader("act", "."),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    facts = {
        "base_model": Path(base).name if local else base,
        "stages": run.config.stages,
        "data": pairs.manifest.get("env_label") or "logs",
        "training_episodes": len(pairs.episodes_in("train")),
    }
    return templates.get_template("model_card.md.jinja").render(
        hub_name=None if local else json.dumps(base),
        # As JSON, no name can begin a line, and so none can end the block.
        facts=json.dumps(facts, indent=2),
        form=prompt_format,
    )
