"""Evaluates a run or a model on one split, and stores what the figures come from."""

import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from act.agents import PolicyAgent
from act.config import merge, validate
from act.console import notice
from act.envs import open_env
from act.errors import InputError
from act.evaluation.live import live_outcomes, play_split
from act.evaluation.offline import (
    DirectJudge,
    PairJudge,
    ReasonedJudge,
    action_outcomes,
    judgment_outcomes,
)
from act.evaluation.settings import EvalSettings
from act.evaluation.summary import Outcome, summarise
from act.files import append_jsonl, new_folder, unused_name, write_json
from act.methods import method_for
from act.pairs import PairSet, read_pairs
from act.prompter import Prompter
from act.records import Episode
from act.runs import PASSED_TO_EVALUATION, Run, kind_of
from act.sampling.local import LocalSampler

FORMAT_VERSION = 1
# By default a reply may be this much longer than the expert's longest.
_SPARE_ACTION_TOKENS = 16


def evaluate(
    target: str | Path,
    data: str | Path | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    arm: str | None = None,
) -> list[dict[str, Any]]:
    """Measures a run or a model, and returns the result rows, labelled `arm`.

    `data` defaults to the run's pairs folder. The outcomes go to a new folder inside `out`, which
    defaults to the run's `eval/`; for a model without `out`, nothing is stored.
    """
    run = Run.open(Path(target)) if kind_of(target) == "run" else None
    chosen = validate(EvalSettings, merge(_defaults(run), settings or {}), "evaluation")
    if run is not None:
        data, out = data or run.data, out or run.folder / "eval"
    if data is None:
        raise InputError(f"Evaluating {target} needs a pairs folder. Give one with --data.")
    pairs = read_pairs(Path(data))
    if run is not None and run.config.data_digest != pairs.digest:
        notice(
            f"{target} was trained on other data than {pairs.folder} now holds. act cannot tell "
            "whether these held-out episodes were among them."
        )
    chosen = _with_simulator(chosen, pairs)
    episodes = pairs.episodes_in(chosen.split)[: chosen.episodes]
    if not episodes:
        raise InputError(
            f"{pairs.folder} has no {chosen.split} episodes. Evaluate another split, or build "
            "pairs that have this one."
        )
    source = run.finished_model() if run else target
    how = f", with the {chosen.judge} judge" if "judgment" in chosen.measures else ""
    notice(
        f"Evaluating {target} on the {chosen.split} split of {pairs.folder}: "
        f"{', '.join(chosen.measures)}{how}."
    )
    outcomes, played = _measure(source, chosen, pairs, episodes)
    arm = arm or ("+".join(run.config.stages) if run else str(target))
    env = pairs.manifest.get("env_label") or chosen.env or "logs"
    rows = summarise(outcomes, chosen.seed, arm=arm, env=env, split=chosen.split)
    if out is not None:
        folder = unused_name(Path(out, re.sub(r"[^\w.-]+", "_", f"{env}-{chosen.split}")))
        record = {"target": str(target), "data_digest": pairs.digest}
        _store(
            folder, record | {"settings": chosen.model_dump(mode="json")}, outcomes, played, rows
        )
    return rows


def _defaults(run: Run | None) -> dict[str, Any]:
    if run is None:
        return {}
    passed = {
        key: value for key, value in run.config.settings.items() if key in PASSED_TO_EVALUATION
    }
    return passed | {"measures": method_for(run.stage).measures}


def _with_simulator(settings: EvalSettings, pairs: PairSet) -> EvalSettings:
    """Fills in the data's environment, and tries its options before any slow work."""
    env = settings.env or pairs.env
    if pairs.env not in (None, env):
        raise InputError(
            f"{pairs.folder} comes from {pairs.env}, not {env}. Give pairs of {env} with --data."
        )
    options = merge(pairs.env_options, settings.env_options)
    measures = settings.measures
    if env is None:
        measures = tuple(measure for measure in measures if measure != "live")
        if not measures:
            raise InputError(f"{pairs.folder} names no simulator. Give one with --env.")
    elif "live" in measures:
        with closing(open_env(env, options)):
            pass
    return settings.model_copy(update={"env": env, "env_options": options, "measures": measures})


def _measure(
    source: str | Path, settings: EvalSettings, data: PairSet, episodes: Sequence[Episode]
) -> tuple[list[Outcome], list[Episode]]:
    model = settings.load(source)
    sampler = LocalSampler(model, settings.samples_per_batch)
    prompter = Prompter(
        model.chat, settings.max_prompt_tokens, model.context_tokens, settings.show_admissible
    )
    action_tokens = settings.max_action_tokens or _SPARE_ACTION_TOKENS + max(
        len(prompter.answer(episode.state(0), step.action))
        for episode in episodes
        for step in episode.steps
    )
    prompter.reserve(action_tokens)
    agent = PolicyAgent(sampler, prompter, action_tokens)
    outcomes: list[Outcome] = []
    played: list[Episode] = []
    if "judgment" in settings.measures:
        chosen = {episode.id for episode in episodes}
        pairs = [pair for pair in data.pairs_in(settings.split) if pair.episode_id in chosen]
        judge: PairJudge = DirectJudge(model, prompter, settings.microbatch(model))
        if settings.judge == "reasoned":
            prompter.reserve(settings.max_reply_tokens)
            judge = ReasonedJudge(sampler, prompter, settings.max_reply_tokens)
        prompter.require_pairs_fit(data.episodes, pairs, settings.judge)
        if pairs:
            outcomes += judgment_outcomes(judge, data, pairs)
        else:
            notice(f"These {len(episodes)} episodes have no pairs, so judgment is not measured.")
    if "action" in settings.measures:
        prompter.require_steps_fit(episodes)
        outcomes += action_outcomes(agent, episodes)
    if "live" in settings.measures and settings.env is not None:
        count = settings.episodes or len(episodes)
        played = play_split(
            agent, settings.env, settings.env_options, settings.split, count, settings.simulators
        )
        outcomes += live_outcomes(played)
    prompter.report()
    return outcomes, played


def _store(
    folder: Path,
    config: Mapping[str, Any],
    outcomes: Sequence[Outcome],
    played: Sequence[Episode],
    rows: Sequence[Mapping[str, Any]],
) -> None:
    with new_folder(folder) as partial:
        write_json(partial / "config.json", {"format_version": FORMAT_VERSION, **config})
        write_json(partial / "summary.json", {"format_version": FORMAT_VERSION, "rows": rows})
        append_jsonl(partial / "outcomes.jsonl", map(asdict, outcomes))
        if played:
            append_jsonl(partial / "episodes.jsonl", map(asdict, played))
    notice(f"Wrote {folder}.")
