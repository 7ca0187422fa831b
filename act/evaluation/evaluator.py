"""Evaluates a run or a model on one split, and stores what the figures come from."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from act.agents import PolicyAgent
from act.config import merge, validate
from act.console import notice
from act.envs import open_env
from act.errors import InputError
from act.evaluation.live import live_outcomes, play_split
from act.evaluation.offline import DirectJudge, ReasonedJudge, action_outcomes, judgment_outcomes
from act.evaluation.questions import label_of, read_questions
from act.evaluation.settings import QUESTIONS, EvalSettings
from act.evaluation.stored import Evaluation, Measured
from act.evaluation.summary import summarise
from act.files import unused_name
from act.methods import method_for
from act.pairs import PairSet, read_pairs
from act.recipes import folder_name
from act.records import Pair
from act.runs import PASSED_TO_EVALUATION, Run, kind_of, model_source
from act.sampling.local import LocalSampler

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
    result = measure(target, data, settings or {}, arm)
    if out is None and kind_of(target) == "run":
        out = Path(target, "eval")
    if out is not None:
        name = folder_name(f"{result.config['env']}-{result.config['split']}")
        result.store(unused_name(Path(out, name)))
    return result.rows


def measure(
    target: str | Path, data: str | Path | None, settings: Mapping[str, Any], arm: str | None
) -> Evaluation:
    run = Run.open(Path(target)) if kind_of(target) == "run" else None
    # Every run gets questions on the same terms, whatever limits it was trained under.
    defaults = {} if settings.get("questions") else _defaults(run)
    chosen = validate(EvalSettings, merge(defaults, settings), "evaluation")
    if chosen.questions:
        measured, digest = _on_questions(target, chosen.questions, chosen)
        env, split = label_of(chosen.questions), QUESTIONS
    else:
        pairs = _pairs_for(target, run, data)
        chosen = _with_simulator(chosen, pairs)
        measured, digest = _on_split(target, chosen, pairs), pairs.held_out_digest
        env, split = pairs.manifest.get("env_label") or chosen.env or "logs", chosen.split
    arm = arm or ("+".join(run.config.stages) if run else str(target))
    rows = summarise(measured.outcomes, chosen.seed, arm=arm, env=env, split=split)
    config = {"target": str(target), "env": env, "split": split, "items_digest": digest}
    return Evaluation(config | {"settings": chosen.model_dump(mode="json")}, measured, rows)


def _pairs_for(target: str | Path, run: Run | None, data: str | Path | None) -> PairSet:
    data = data or (run.data if run else None)
    if data is None:
        raise InputError(f"Evaluating {target} needs a pairs folder. Give one with --data.")
    pairs = read_pairs(Path(data))
    if run is not None and run.config.held_out_digest != pairs.held_out_digest:
        notice(
            f"{target} was trained beside other held-out data than {pairs.folder} now holds. act "
            "cannot tell whether it has seen these episodes."
        )
    return pairs


def _on_questions(target: str | Path, source: str, settings: EvalSettings) -> tuple[Measured, str]:
    # math-verify loads SymPy's parsers, which nothing else needs.
    from act.evaluation.reasoning import question_outcomes

    questions = read_questions(source)
    asked = questions[: settings.episodes]
    notice(
        f"Evaluating {target} on {len(asked):,} of the {len(questions):,} questions in {source}."
    )
    model = settings.load(model_source(target))
    sampler, prompter = LocalSampler(model, settings.samples_per_batch), settings.prompter(model)
    outcomes, replies = question_outcomes(sampler, prompter, asked, settings.max_reply_tokens)
    digest = hashlib.sha256(ascii(questions).encode()).hexdigest()
    return Measured(outcomes, replies=replies), digest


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


def _on_split(target: str | Path, settings: EvalSettings, data: PairSet) -> Measured:
    episodes = data.episodes_in(settings.split)[: settings.episodes]
    if not episodes:
        raise InputError(
            f"{data.folder} has no {settings.split} episodes. Evaluate another split, or build "
            "pairs that have this one."
        )
    source = model_source(target)
    how = f", with the {settings.judge} judge" if "judgment" in settings.measures else ""
    notice(
        f"Evaluating {target} on the {settings.split} split of {data.folder}: "
        f"{', '.join(settings.measures)}{how}."
    )
    model = settings.load(source)
    sampler, prompter = LocalSampler(model, settings.samples_per_batch), settings.prompter(model)
    action_tokens = settings.max_action_tokens or _SPARE_ACTION_TOKENS + max(
        len(prompter.answer(episode.state(0), step.action))
        for episode in episodes
        for step in episode.steps
    )
    action_tokens += settings.think * settings.max_reply_tokens
    prompter.reserve(action_tokens)
    agent = PolicyAgent(sampler, prompter, action_tokens, think=settings.think)
    measured = Measured()
    if "judgment" in settings.measures:
        judge: DirectJudge | ReasonedJudge
        judge = DirectJudge(model, prompter, settings.microbatch(model))
        if settings.judge == "reasoned":
            prompter.reserve(settings.max_reply_tokens)
            judge = ReasonedJudge(sampler, prompter, settings.max_reply_tokens)
        chosen = {episode.id for episode in episodes}
        pairs = [pair for pair in data.pairs_in(settings.split) if pair.episode_id in chosen]
        prompter.require_pairs_fit(data.episodes, pairs, settings.judge)
        if pairs:
            measured = _judged(judge, data, pairs)
        else:
            notice(f"These {len(episodes)} episodes have no pairs, so judgment is not measured.")
    if "action" in settings.measures:
        prompter.require_steps_fit(episodes, settings.think)
        measured.outcomes += action_outcomes(agent, episodes)
    if "live" in settings.measures and settings.env is not None:
        count = settings.live_episodes or settings.episodes or len(episodes)
        measured.episodes = play_split(
            agent, settings.env, settings.env_options, settings.split, count, settings.simulators
        )
        measured.outcomes += live_outcomes(measured.episodes)
    prompter.report()
    return measured


def _judged(judge: DirectJudge | ReasonedJudge, data: PairSet, pairs: Sequence[Pair]) -> Measured:
    outcomes = list(judgment_outcomes(judge, data, pairs))
    values = [outcome.value for outcome in outcomes if outcome.metric == "judgment_accuracy"]
    written = judge.replies if isinstance(judge, ReasonedJudge) else []
    replies = [
        data.describe(pair) | {"replies": written[2 * i : 2 * i + 2], "value": value}
        for i, (pair, value) in enumerate(zip(pairs, values, strict=True))
    ]
    return Measured(outcomes, replies=replies)
