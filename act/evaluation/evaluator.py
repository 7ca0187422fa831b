"""Evaluates a run or a model on one split, and stores what the figures come from."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from act import ranks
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
    judge_pairs,
    judgment_outcomes,
)
from act.evaluation.questions import Question, label_of, read_questions
from act.evaluation.settings import QUESTIONS, EvalSettings
from act.evaluation.stored import Evaluation, Measured
from act.evaluation.summary import summarise
from act.files import unused_name
from act.journal import Journal, journal_in
from act.methods import method_for
from act.pairs import PairSet, read_pairs
from act.recipes import folder_name
from act.records import Episode, Pair
from act.runs import ENDPOINT, PASSED_TO_EVALUATION, Run, kind_of, model_stamp
from act.settings import FREE_TO_CHANGE
from act.speakers import LocalSpeaker, Speaker, open_speaker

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
    defaults to the run's `eval/`; for a model without `out`, nothing is stored. A call that was
    cut short goes on from where it stopped.
    """
    ranks.join_ranks()
    if out is None and kind_of(target) == "run":
        out = Path(target, "eval")
    return measure(target, data, settings or {}, arm, None if out is None else Path(out))


def measure(
    target: str | Path,
    data: str | Path | None,
    settings: Mapping[str, Any],
    arm: str | None,
    out: Path | None,
    name: str | None = None,
) -> list[dict[str, Any]]:
    """As `evaluate`. The new folder is called `name`, or else after what was measured."""
    run = Run.open(Path(target)) if kind_of(target) == "run" else None
    # Every run gets questions on the same terms, whatever limits it was trained under.
    defaults = {} if settings.get("questions") else _defaults(target, run)
    chosen = validate(EvalSettings, merge(defaults, settings), "evaluation")
    work: Callable[[Journal], Measured]
    if chosen.questions:
        questions = read_questions(chosen.questions)
        work = partial(_on_questions, target, chosen, questions)
        items = hashlib.sha256(ascii(questions).encode()).hexdigest()
        env, split = label_of(chosen.questions), QUESTIONS
    else:
        pairs = _pairs_for(target, run, data)
        chosen = _with_simulator(chosen, pairs)
        work = partial(_on_split, target, chosen, pairs)
        items = pairs.held_out_digest
        env, split = pairs.manifest.get("env_label") or chosen.env or "logs", chosen.split
    arm = arm or ("+".join(run.config.stages) if run else str(target))
    named = {"target": str(target), "env": env, "split": split, "items_digest": items}
    config = {**named, "settings": chosen.model_dump(mode="json")}
    definition = model_stamp(target), items, chosen.model_dump(exclude=FREE_TO_CHANGE)
    with journal_in(out, definition) as journal:
        measured = work(journal)
        rows = summarise(measured.outcomes, chosen.seed, arm=arm, env=env, split=split)
        if out is not None:
            folder = out / name if name else unused_name(out / folder_name(f"{env}-{split}"))
            Evaluation(config, measured, rows).store(folder)
    return rows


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


def _on_questions(
    target: str | Path, settings: EvalSettings, questions: Sequence[Question], journal: Journal
) -> Measured:
    # math-verify loads SymPy's parsers, which nothing else needs.
    from act.evaluation.reasoning import question_outcomes

    asked = questions[: settings.episodes]
    notice(
        f"Evaluating {target} on {len(asked):,} of the {len(questions):,} questions in "
        f"{settings.questions}."
    )
    with open_speaker(target, settings) as speaker:
        outcomes, replies = question_outcomes(speaker, asked, settings.max_reply_tokens, journal)
    return Measured(outcomes, replies=replies)


def _defaults(target: str | Path, run: Run | None) -> dict[str, Any]:
    if str(target).startswith(ENDPOINT):
        return {"judge": "reasoned"}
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


def _on_split(
    target: str | Path, settings: EvalSettings, data: PairSet, journal: Journal
) -> Measured:
    episodes = data.episodes_in(settings.split)[: settings.episodes]
    if not episodes:
        raise InputError(
            f"{data.folder} has no {settings.split} episodes. Evaluate another split, or build "
            "pairs that have this one."
        )
    how = f", with the {settings.judge} judge" if "judgment" in settings.measures else ""
    notice(
        f"Evaluating {target} on the {settings.split} split of {data.folder}: "
        f"{', '.join(settings.measures)}{how}."
    )
    with open_speaker(target, settings) as speaker:
        agent = _agent(speaker, settings, episodes)
        measured = Measured()
        if "judgment" in settings.measures:
            chosen = {episode.id for episode in episodes}
            pairs = [pair for pair in data.pairs_in(settings.split) if pair.episode_id in chosen]
            if pairs:
                measured = _judged(_judge(speaker, settings, data, pairs), data, pairs, journal)
            else:
                notice(f"These {len(episodes)} episodes have no pairs: judgment is not measured.")
        if "action" in settings.measures:
            if isinstance(speaker, LocalSpeaker):
                speaker.prompter.require_steps_fit(episodes, settings.think)
            measured.outcomes += action_outcomes(agent, episodes, journal)
        if "live" in settings.measures and settings.env is not None:
            count = settings.live_episodes or settings.episodes or len(episodes)
            where = settings.env, settings.env_options, settings.split
            measured.episodes = play_split(agent, *where, count, settings.simulators, journal)
            measured.outcomes += live_outcomes(measured.episodes)
    return measured


def _agent(speaker: Speaker, settings: EvalSettings, episodes: Sequence[Episode]) -> PolicyAgent:
    # An endpoint may think before it acts, whatever the prompt says.
    tokens = settings.max_action_tokens or settings.max_reply_tokens
    if isinstance(speaker, LocalSpeaker) and not settings.max_action_tokens:
        answer = speaker.prompter.answer
        longest = max(len(answer(e.state(0), step.action)) for e in episodes for step in e.steps)
        tokens = longest + _SPARE_ACTION_TOKENS
    tokens += settings.think * settings.max_reply_tokens
    speaker.reserve(tokens)
    return PolicyAgent(speaker, tokens, think=settings.think)


def _judge(
    speaker: Speaker, settings: EvalSettings, data: PairSet, pairs: Sequence[Pair]
) -> PairJudge:
    judge: PairJudge
    if settings.judge == "reasoned":
        speaker.reserve(settings.max_reply_tokens)
        judge = ReasonedJudge(speaker, settings.max_reply_tokens)
    elif isinstance(speaker, LocalSpeaker):
        judge = DirectJudge(speaker.model, speaker.prompter, settings.microbatch(speaker.model))
    else:
        raise InputError("The direct judge needs a model's weights. Use --set judge=reasoned.")
    if isinstance(speaker, LocalSpeaker):
        speaker.prompter.require_pairs_fit(data.episodes, pairs, settings.judge)
    return judge


def _judged(judge: PairJudge, data: PairSet, pairs: Sequence[Pair], journal: Journal) -> Measured:
    judgments = judge_pairs(judge, data, pairs, journal)
    outcomes = list(judgment_outcomes(data, pairs, [one.verdicts for one in judgments]))
    values = [outcome.value for outcome in outcomes if outcome.metric == "judgment_accuracy"]
    replies = [
        data.describe(pair) | {"replies": list(judgment.replies), "value": value}
        for pair, judgment, value in zip(pairs, judgments, values, strict=True)
    ]
    return Measured(outcomes, replies=replies)
