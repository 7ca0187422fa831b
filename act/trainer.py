"""Trains one stage into a run folder."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from act.config import Mark, merge, validate
from act.config.settings import TrainSettings, ValidationSettings
from act.data.folders import Data, read_data
from act.data.identity import model_change, model_content, require_same_base
from act.data.pairs import PairSet, read_pairs
from act.data.provenance import Provenance
from act.data.runs import Run, RunConfig, kind_of, model_source, relative, trained_with
from act.envs.pool import watching_tasks
from act.errors import InputError
from act.inference.loading import load_renderer, with_prompt_limit
from act.methods import method_for
from act.models.saving import saved_base
from act.recipes import DEFAULT_MODEL, default_stage_settings
from act.runtime import ranks
from act.runtime.console import notice
from act.runtime.files import require_unused, sole_writer
from act.training.estimate import estimate
from act.training.loop import run_stage
from act.training.method import TrainContext
from act.training.setup import set_up
from act.training.stage import Stateless
from act.training.tracking import require_trackers
from act.training.validation import Validation


def train(
    stage: str,
    data: str | Path,
    out: str | Path,
    *,
    model: Any = None,
    init: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
    tokenizer: Any = None,
) -> Path:
    """Trains `stage` on the pairs or questions in `data`, and returns the run folder `out`.

    It starts from `model`, or from the run `init`, or else from the quickstart's model with the
    quickstart's settings. With `resume`, it continues `out`, whose settings it keeps; given a
    model or `init` too, it starts `out` if that does not exist yet.

    A `model` that is already loaded is left as it is. A copy of it, with `tokenizer` or else its
    own, is saved beside the run as `OUT.base`.
    """
    ranks.join_ranks()
    method = method_for(stage)
    out = Path(out)
    if not isinstance(model, str | PathLike | None):
        with saved_base(model, tokenizer, out) as base:
            return train(stage, data, out, model=base, init=init, settings=settings)
    if tokenizer is not None:
        raise InputError("`tokenizer` goes with a model that is already loaded. Remove it.")
    if model is not None and init is not None:
        raise InputError("Both --model and --init were given. Start from one of them.")
    if model is not None and kind_of(Path(model)) == "run":
        model, init = None, model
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
    parent = None if init is None else Run.open(Path(init))
    dataset = read_data(Path(data), method.kinds)
    config = _describe(stage, dataset, out, model, parent)
    if resumed is not None:
        inherited = resumed.config.settings
    else:
        inherited = _starting_settings(stage, dataset, config.default_model, init)
    resolved = validate(method.settings, merge(inherited, settings or {}), f"the {stage} stage")
    if resumed is not None:
        _require_same(resumed, config, resolved)
        if resumed.model.is_dir():
            if (config.data, config.parent) != (resumed.config.data, resumed.config.parent):
                resumed.record(config)
            notice(f"{out} has already finished.")
            return out
    if parent is not None and resolved.lora_rank and parent.config.settings.get("lora_rank"):
        _require_same_adapter(parent, resolved)

    require_trackers(resolved.track)
    source = model_source(config.model) if parent is None else parent.finished_model()
    resolved = _with_tool_template(resolved, dataset, resumed or parent)
    if resumed is not None and "text_only" not in resumed.config.settings:
        resolved = resolved.model_copy(update={"text_only": False})
    resolved = with_prompt_limit(resolved, source, dataset)
    provenance = Provenance.of(source, out if resumed else None, data=dataset)
    provenance.learn(dataset, dict(resolved))
    with ExitStack() as exit_stack, watching_tasks(provenance.play):
        if resumed is not None:
            exit_stack.enter_context(sole_writer(out))
        values = bool(method.needs_values and method.needs_values(resolved))
        resolved, context = set_up(source, resolved, dataset, out, exit_stack, values)
        built = method.build(resolved, context)
        validation = _validation(resolved, context, provenance)
        # Only now is a Hub model's revision known, since loading brings it up to date.
        require_same_base(source)
        config.inputs = _models_used(source, resolved, resumed)
        config.settings = resolved.model_dump(mode="json")
        run = resumed or Run.create(out, config)
        if resumed is None:
            exit_stack.enter_context(sole_writer(out))
        else:
            run.record(config)
        provenance.save(run)
        policy = context.learner.model
        spread = f"{ranks.size()} ranks, " if ranks.size() > 1 else ""
        notice(
            f"Training {stage} for {built.steps} steps on {dataset.folder}, from "
            f"{parent.folder if parent else source}, into {out} ({spread}{policy.device.type}, "
            f"{str(policy.dtype).removeprefix('torch.')}, {_summary(resolved)})."
        )
        run_stage(built, context.learners, resolved, run, provenance, validation)
    context.renderer.report()
    return out


def dry_run(
    stage: str,
    data: str | Path,
    *,
    model: Any = None,
    settings: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
) -> dict[str, Any]:
    """What `train` would take, from a few real steps. `model` is a model or a run. Nothing is kept.

    The keys are `steps`, `examples`, `tokens`, `seconds`, `peak_bytes`, `measured_steps`, and
    `shortened`, the share of prompts that lose their oldest steps. What the template cannot show
    is said in notices. Loading, checkpoints and measurements on `dev` are not in `seconds`.
    `fits` has the tokens that a GPU's free memory is enough for, by their use.
    """
    ranks.join_ranks()
    if not isinstance(model, str | PathLike | None):
        with (
            TemporaryDirectory() as held_in,
            saved_base(model, tokenizer, Path(held_in, "r")) as base,
        ):
            return dry_run(stage, data, model=base, settings=settings)
    method, name = method_for(stage), fspath(model or DEFAULT_MODEL)
    dataset, parent = read_data(Path(data), method.kinds), _run_or_none(name)
    default = parent.config.default_model if parent else model is None
    inherited = _starting_settings(stage, dataset, default, parent.folder if parent else None)
    resolved = validate(method.settings, merge(inherited, settings or {}), f"the {stage} stage")
    source = model_source(name)
    resolved = with_prompt_limit(_with_tool_template(resolved, dataset, parent), source, dataset)
    with TemporaryDirectory() as scratch, ExitStack() as held:
        values = bool(method.needs_values and method.needs_values(resolved))
        resolved, context = set_up(source, resolved, dataset, Path(scratch, "run"), held, values)
        built = method.build(resolved, context)
        if getattr(built, "explains_first", False):
            raise InputError(
                "This stage has every pair explained before its first step, so a dry run would "
                "cost as much as that. To try it, train with --steps 4."
            )
        context.folder.mkdir()
        any_order = bool(method.preview or isinstance(built, Stateless) or hasattr(built, "phases"))
        found = estimate(built, context.learners, any_order)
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
    dataset, source = read_pairs(Path(data)), model or DEFAULT_MODEL
    inherited = _starting_settings(stage, dataset, model is None, model)
    resolved = validate(method.settings, merge(inherited, settings or {}), f"the {stage} stage")
    resolved = _with_tool_template(resolved, dataset, _run_or_none(source))
    renderer = load_renderer(model_source(source), with_prompt_limit(resolved, source, dataset))
    for episode_id, step, shown in method.preview(resolved, dataset, renderer):
        prompt, reply = map(renderer.chat.spell, (shown.prompt, shown.tokens))
        yield {"episode_id": episode_id, "step": step, "prompt": prompt, "reply": reply}
    renderer.report()


def _starting_settings(
    stage: str, dataset: Data, default_model: bool, init: str | Path | None
) -> dict[str, Any]:
    defaults = default_stage_settings(stage, dataset) if default_model else {}
    method = method_for(stage)
    inherited = trained_with(init, method.settings.marked(Mark.INHERITED)) if init else {}
    return merge(method.defaults_for(dataset), defaults, inherited)


def _run_or_none(name: str | Path) -> Run | None:
    return Run.open(Path(name)) if kind_of(name) == "run" else None


def _with_tool_template(settings: TrainSettings, data: Data, earlier: Run | None) -> TrainSettings:
    """A run that is older than this setting has learnt tags."""
    episodes = data.episodes.values() if isinstance(data, PairSet) else ()
    if settings.add_tool_template is not None or all(one.tools is None for one in episodes):
        return settings
    added = earlier is None or earlier.config.settings.get("add_tool_template", False) is not False
    return settings.model_copy(update={"add_tool_template": added})


def _validation(
    settings: TrainSettings, context: TrainContext, provenance: Provenance
) -> Validation | None:
    if not (isinstance(settings, ValidationSettings) and settings.eval_every):
        return None
    # pandas and scipy take a second to import.
    from act.evaluation.validation import DevEvaluation

    evaluation = DevEvaluation(
        settings, context.data, context.policy, provenance, context.exit_stack
    )
    return Validation(settings, evaluation, context.learner)


def _describe(
    stage: str, dataset: Data, out: Path, model: str | Path | None, parent: Run | None
) -> RunConfig:
    name = DEFAULT_MODEL if model is None else str(model)
    base = str(Path(name).resolve()) if name and Path(name).is_dir() else name
    return RunConfig(
        stages=[*parent.config.stages, stage] if parent else [stage],
        model=parent.config.model if parent else base,
        default_model=parent.config.default_model if parent else model is None,
        parent=relative(parent.folder, out) if parent else None,
        data=relative(dataset.folder, out),
        data_digest=dataset.digest,
        held_out_digest=dataset.held_out_digest,
        checker=dataset.manifest.get("checker"),
        measures=method_for(stage).measures,
        settings={},
    )


def _require_same(run: Run, config: RunConfig, settings: TrainSettings) -> None:
    fixed = {"stages", "model", "parent", "data_digest"}
    # What is no longer where it was may be named at its new place.
    if Path(run.config.model).is_absolute() and not Path(run.config.model).exists():
        fixed.remove("model")
    if run.parent is not None and config.parent and kind_of(run.parent) != "run":
        fixed.remove("parent")
    # A setting that is newer than the run had its default there.
    stored = validate(type(settings), run.config.settings, str(run.folder))
    before = run.config.model_dump(include=fixed) | stored.model_dump(mode="json")
    now = config.model_dump(include=fixed) | settings.model_dump(mode="json")
    for key in sorted(before.keys() - settings.marked(Mark.MAY_CHANGE)):
        if key == "data_digest" and before[key] != now[key]:
            raise InputError(
                f"Cannot resume {run.folder}: the data in {(run.folder / config.data).resolve()} "
                "is not what it began with (its data_digest differs). Restore it, or start a "
                "new run."
            )
        if before[key] != now.get(key):
            raise InputError(
                f"Cannot resume {run.folder}: its {key} was {before[key]!r} and is now "
                f"{now.get(key)!r}. Restore it, or start a new run."
            )


def _models_used(
    source: str | Path, settings: TrainSettings, resumed: Run | None
) -> dict[str, dict[str, str]]:
    """The content of each, which must be what it was when the run began."""
    named = {key: getattr(settings, key, None) for key in ("teacher", "task_model")}
    found = {}
    for role, name in {"model": source, **named}.items():
        before = resumed.config.inputs.get(role, {}) if resumed else {}
        if resumed and name and (fault := model_change(before, name)):
            raise InputError(
                f"Cannot resume {resumed.folder}: its {role}, {name}, has changed since it began: "
                f"{fault}. Restore it, or start a new run."
            )
        if content := before or (name and model_content(name)):
            found[role] = content
    return found


def _require_same_adapter(parent: Run, settings: TrainSettings) -> None:
    for key, value in settings.model_dump(
        mode="json", include=settings.marked(Mark.ADAPTER)
    ).items():
        if value != parent.config.settings.get(key, value):
            raise InputError(
                f"This run continues the adapter of {parent.folder}, whose {key} is "
                f"{parent.config.settings[key]!r}. Leave {key} unset, or start afresh with --model."
            )


def _summary(settings: TrainSettings) -> str:
    shown = settings.model_dump(include={"judge", "mode", "lora_rank", "learning_rate"})
    return ", ".join(f"{key}={value}" for key, value in shown.items())
