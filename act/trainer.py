"""Trains one stage into a run folder."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from act.config import Mark, merge, validate
from act.config.lengths import merge_training
from act.config.settings import KeepBestSettings, PromptSettings, ValidationSettings
from act.data.folders import Data, read_data
from act.data.identity import require_same_base
from act.data.pairs import PairSet, write_pairs
from act.data.provenance import Provenance
from act.data.records import SPLITS
from act.data.runs import Run, RunConfig, kind_of, model_source, relative
from act.envs.openings import tasks_alone
from act.envs.pool import watching_tasks
from act.errors import InputError
from act.inference.loading import load_renderer, with_prompt_limit
from act.methods import method_for
from act.models.saving import saved_base
from act.recipes import DEFAULT_MODEL, default_stage_settings
from act.runtime import ranks
from act.runtime.console import notice
from act.runtime.files import require_unused, sole_writer
from act.runtime.journal import digest
from act.training.estimate import estimate
from act.training.loop import run_stage
from act.training.method import Method, TrainContext
from act.training.resuming import (
    models_used,
    require_same_adapter,
    require_same_run,
    resumed_settings,
    stored_settings,
)
from act.training.settings import StageSettings, StateSettings
from act.training.setup import set_up
from act.training.stage import Stage, Stateless
from act.training.tracking import require_trackers
from act.training.validation import Evaluation, Validation

_HOW_STATES_ARE_SHOWN = {*PromptSettings.model_fields, "add_tool_template"}


@dataclass(frozen=True)
class RunPlan:
    """Everything about a run that is known before its model is loaded.

    The run starts from `parent` if it has one, and else from `model`. `passed_on` has the
    settings that this stage does not take, which it stores for evaluations and later stages.
    """

    stage: str
    method: Method
    data: Data
    settings: StageSettings
    passed_on: dict[str, Any]
    model: str
    default_model: bool
    parent: Run | None

    @property
    def source(self) -> str | Path:
        """The name or folder of the weights to load."""
        return self.parent.finished_model() if self.parent else model_source(self.model)

    def config(self, out: Path) -> RunConfig:
        """Returns the `config.json` for a run in `out`. The caller adds the settings and inputs."""
        return RunConfig(
            stages=[*self.parent.config.stages, self.stage] if self.parent else [self.stage],
            model=self.model,
            default_model=self.default_model,
            parent=relative(self.parent.folder, out) if self.parent else None,
            data=relative(self.data.folder, out),
            data_digest=self.data.digest,
            held_out_digest=self.data.held_out_digest,
            checker=self.data.manifest.get("checker"),
            measures=self.method.measures,
            settings={},
        )


def resolve(
    stage: str,
    data: str | Path,
    model: str | PathLike[str] | None,
    given: Mapping[str, Any] | None,
    init: str | PathLike[str] | None = None,
    resumed: Run | None = None,
) -> RunPlan:
    """Resolves a run's method, data, model and settings, without loading weights.

    A setting comes from the first of these that has it: `given`, the run that is resumed, the
    parent run, the quickstart, the defaults for this data, and the stage's own defaults.
    """
    method = method_for(stage)
    if model is not None and kind_of(Path(model)) == "run":
        model, init = None, model
    parent = None if init is None else Run.open(Path(init))
    dataset = read_data(Path(data), method.kinds)
    if parent:
        name, default_model = parent.config.model, parent.config.default_model
    else:
        name, default_model = DEFAULT_MODEL if model is None else fspath(model), model is None
        if name and Path(name).is_dir():
            name = str(Path(name).resolve())

    earlier_run = resumed or parent
    earlier = stored_settings(earlier_run) if earlier_run else {}
    if resumed:
        values = merge(resumed_settings(resumed, method.settings), given or {})
    else:
        quickstart = default_stage_settings(stage, dataset) if default_model else {}
        inherited = {k: earlier[k] for k in method.settings.marked(Mark.INHERITED) if k in earlier}
        values = merge_training(method.defaults_for(dataset), quickstart, inherited, given or {})
    asked = validate(method.settings, values, f"the {stage} stage")
    settings = asked.for_data(dataset)
    for key, value in settings:
        if value != getattr(asked, key):
            notice(f"{dataset.folder} gives {key} nothing to work on, so it is {value:g}.")
    passed_on = settings.constants | {
        key: earlier.get(key, getattr(settings.complete(), key))
        for key in sorted(settings.unread() & _HOW_STATES_ARE_SHOWN)
    }
    plan = RunPlan(stage, method, dataset, settings, passed_on, name, default_model, parent)
    if resumed:
        return plan

    if parent:
        require_same_adapter(parent, settings)
    if not isinstance(settings, StateSettings):
        return plan
    episodes = dataset.episodes.values() if isinstance(dataset, PairSet) else ()
    if settings.add_tool_template is None and any(e.tools is not None for e in episodes):
        learnt_tags = earlier.get("add_tool_template") is False
        settings = settings.model_copy(update={"add_tool_template": not learnt_tags})
    return replace(plan, settings=with_prompt_limit(settings, plan.source, dataset))


def _from_simulator(given: Mapping[str, Any] | None, folder: Path) -> tuple[Path, dict[str, Any]]:
    """Writes a data folder of the tasks of the simulator `given["env"]`, unless it exists. Returns
    its path, and the settings without `env` and `env_options`."""
    settings = dict(given or {})
    if "env" not in settings:
        raise InputError("Training needs data or a simulator. Give --data or --env.")
    data = tasks_alone(settings.pop("env"), settings.pop("env_options", {}), SPLITS)
    path = folder / f"tasks-{digest((data.digest, data.manifest))[:8]}"
    if not path.exists():
        write_pairs(path, data.episodes.values(), [], data.manifest)
    return path, settings


def train(
    stage: str,
    data: str | Path | None,
    out: str | Path,
    *,
    model: Any = None,
    init: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
    tokenizer: Any = None,
) -> Path:
    """Trains `stage` on the pairs or questions in `data`, and returns the run folder `out`.

    Training starts from `model`, or from the run `init`, or else from the quickstart's model with
    the quickstart's settings. With `resume`, the run in `out` continues with its saved settings. If
    there is no run there yet, and `model` or `init` is given, a new one starts.

    Without `data`, a stage that learns by playing takes the settings `env` and `env_options`.

    A `model` that is already loaded is left as it is. A copy of it, with `tokenizer` or else its
    own, is saved beside the run as `OUT.base`.
    """
    ranks.join_ranks()
    out = Path(out)
    if data is None:
        data, settings = _from_simulator(settings, out.parent)
    if not isinstance(model, str | PathLike | None):
        with saved_base(model, tokenizer, out) as base:
            return train(stage, data, out, model=base, init=init, settings=settings)
    if tokenizer is not None:
        raise InputError("`tokenizer` goes with a model that is already loaded. Remove it.")
    if model is not None and init is not None:
        raise InputError("Both --model and --init were given. Start from one of them.")
    is_new = (model or init) and not (out.is_dir() and any(out.iterdir()))
    resumed = Run.open(out) if resume and not is_new else None
    if resumed is None:
        require_unused(out)
    elif resumed.stage != stage:
        raise InputError(
            f"{out} is a run of the {resumed.stage} stage, not {stage}. "
            f"Use {resumed.how_to_resume}."
        )
    elif model is None and init is None:
        init = resumed.parent
        model = None if init or resumed.config.default_model else resumed.config.model
    plan = resolve(stage, data, model, settings, init, resumed)
    config = plan.config(out)
    if resumed is not None:
        kind = plan.method.settings
        stored = validate(kind, resumed_settings(resumed, kind), str(out)).for_data(plan.data)
        require_same_run(resumed, config, stored, plan.settings)
        if resumed.model.is_dir():
            if (config.data, config.parent) != (resumed.config.data, resumed.config.parent):
                resumed.record(config)
            notice(f"{out} has already finished.")
            return out

    require_trackers(plan.settings.track)
    source = plan.source
    provenance = Provenance.of(source, out if resumed else None, data=plan.data)
    provenance.learn(plan.data, dict(plan.settings))
    with ExitStack() as exit_stack, watching_tasks(provenance.play):
        if resumed is not None:
            exit_stack.enter_context(sole_writer(out))
        fitted, context, built = _build(plan, out, exit_stack)
        validation = _validation(fitted, context, built, provenance)
        # Only now is a Hub model's revision known, since loading brings it up to date.
        require_same_base(source)
        config.inputs = models_used(source, fitted, resumed)
        config.settings = fitted.model_dump(mode="json") | plan.passed_on
        run = resumed or Run.create(out, config)
        if resumed is None:
            exit_stack.enter_context(sole_writer(out))
        else:
            run.record(config)
        provenance.save(run)
        policy = context.learner.model
        spread = f"{ranks.size()} ranks, " if ranks.size() > 1 else ""
        notice(
            f"Training {stage} for {built.steps} steps on {plan.data.folder}, from "
            f"{plan.parent.folder if plan.parent else source}, into {out} "
            f"({spread}{policy.device.type}, {str(policy.dtype).removeprefix('torch.')}, "
            f"{_summary(fitted)})."
        )
        run_stage(built, context.learners, fitted, run, provenance, validation)
    context.renderer.report()
    return out


def dry_run(
    stage: str,
    data: str | Path | None,
    *,
    model: Any = None,
    settings: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
) -> dict[str, Any]:
    """Estimates what `train` would cost, by taking a few real steps. Nothing is kept.

    `model` is a model or a run. The result has `steps`, `examples`, `tokens`, `seconds`,
    `peak_bytes`, `measured_steps`, and `shortened`, the share of prompts that lose their oldest
    steps. Its `fits` says how many tokens fit in free GPU memory, in a micro-batch and in the
    sampler's cache. `seconds` leaves out loading, checkpoints and measurements on `dev`. A notice
    reports anything that the model's chat template cannot show.
    """
    ranks.join_ranks()
    if data is None:
        with TemporaryDirectory() as held_in:
            data, settings = _from_simulator(settings, Path(held_in))
            return dry_run(stage, data, model=model, settings=settings, tokenizer=tokenizer)
    if not isinstance(model, str | PathLike | None):
        with (
            TemporaryDirectory() as held_in,
            saved_base(model, tokenizer, Path(held_in, "r")) as base,
        ):
            return dry_run(stage, data, model=base, settings=settings)
    plan = resolve(stage, data, model, settings)
    with TemporaryDirectory() as scratch, ExitStack() as held:
        _, context, built = _build(plan, Path(scratch, "run"), held)
        if getattr(built, "explains_first", False):
            raise InputError(
                "This stage has every pair explained before its first step, so a dry run would "
                "cost as much as that. To try it, train with --steps 4."
            )
        context.folder.mkdir()
        any_order = isinstance(built, Stateless) or hasattr(built, "phases")
        found = estimate(built, context.learners, any_order or bool(plan.method.preview))
    counts = context.renderer.counts
    return found | {"shortened": counts["shortened"] / (counts["prompts"] or 1)}


def preview(
    stage: str,
    data: str | Path,
    *,
    model: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Iterator[dict[str, Any]]:
    """Yields the exact text of each example that `stage` would train on, without loading weights.

    `model` is a model or a run, as in `train`. A row has `episode_id`, `step`, `prompt` and
    `reply`. Only the reply is trained on, and it is empty where the stage samples one.
    """
    method = method_for(stage)
    if method.preview is None:
        raise InputError(
            f"The {stage} stage makes its examples as it trains. Train it with --steps 1, and read "
            "the run's samples folder."
        )
    plan = resolve(stage, data, model, settings)
    assert isinstance(plan.data, PairSet)
    renderer = load_renderer(plan.source, plan.settings.complete())
    for episode_id, step, shown in method.preview(plan.settings, plan.data, renderer):
        prompt, reply = map(renderer.chat.spell, (shown.prompt, shown.tokens))
        yield {"episode_id": episode_id, "step": step, "prompt": prompt, "reply": reply}
    renderer.report()


def _build(
    plan: RunPlan, out: Path, exit_stack: ExitStack
) -> tuple[StageSettings, TrainContext, Stage]:
    """Loads the model, applies the defaults that depend on its size, and builds the stage."""
    values = bool(plan.method.needs_values and plan.method.needs_values(plan.settings))
    settings, context = set_up(plan.source, plan.settings, plan.data, out, exit_stack, values)
    built = plan.method.build(settings, context)
    # Mirroring changes the examples each time, so caching their activations would not help.
    repeats = built.steps > getattr(built, "steps_per_epoch", built.steps)
    if repeats and not getattr(settings, "mirror", 0):
        context.learner.model.expect_repeats()
    return settings, context, built


def _validation(
    settings: StageSettings, context: TrainContext, stage: Stage, provenance: Provenance
) -> Validation | None:
    if isinstance(settings, KeepBestSettings) and isinstance(stage, Evaluation):
        return Validation(settings, stage, context.learner)
    if not (isinstance(settings, ValidationSettings) and settings.eval_every):
        return None
    # pandas and scipy take a second to import.
    from act.evaluation.validation import DevEvaluation

    evaluation = DevEvaluation(
        settings, context.data, context.policy, provenance, context.exit_stack
    )
    return Validation(settings, evaluation, context.learner)


def _summary(settings: StageSettings) -> str:
    shown = settings.model_dump(include={"judge", "mode", "lora_rank", "learning_rate"})
    return ", ".join(f"{key}={value}" for key, value in shown.items())
