"""Turns a recipe into jobs. It lives here because it needs both the builders and the trainer."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import act
from act.config import Mark, Settings, merge, validate
from act.config.lengths import merge_training
from act.data.folders import QUESTIONS
from act.data.runs import WINNER, kind_of, trained_with
from act.envs import BUILT_IN, Demonstrator
from act.envs.checked import open_checked
from act.envs.openings import USUAL_TASKS
from act.envs.replay import Adviser
from act.errors import InputError
from act.evaluation.comparison import UNSEEDED
from act.evaluation.studies import Replicate, Study, StudyArm
from act.methods import STAGES, eval_settings, method_for
from act.recipes import RUN, Arm, Recipe, Resource, folder_name, load_recipe
from act.runtime.console import notice
from act.runtime.files import read_jsonl
from act_cli.study.evaluating import evaluate_into, evaluate_with_shared_limit, keep_best
from act_cli.study.folds import add_folds, with_folds_if_few
from act_data_builders import PairSettings, QuestionSettings, build_pairs, build_questions

_PAIRS = "pairs"
_RESOURCES = {
    "demonstrations": "demonstrations alone",
    "simulator": "a simulator",
    "expert": "an expert that can be asked",
}


@dataclass(frozen=True)
class Job:
    """One piece of a study's work, which writes one folder and is finished once `marker` exists.

    `definition` holds all that decides its result, and `inputs` names the jobs that it needs. Jobs
    of one `kind` take about as long. `settings` is the class that validates its settings.
    """

    description: str
    kind: tuple[str, ...]
    definition: dict[str, Any]
    marker: Path
    work: Callable[[], object]
    settings: type[Settings]

    @property
    def inputs(self) -> list[str]:
        return list(self.definition.get("inputs", ()))


@dataclass
class Plan:
    """Holds a recipe's jobs in the order that they run, keyed by their folders' names in `out`."""

    recipe: Recipe
    out: Path
    jobs: dict[str, Job] = field(default_factory=dict)
    arms: dict[str, StudyArm] = field(default_factory=dict)
    begun: set[str] = field(default_factory=set)
    """The runs whose planning has begun, kept to detect circular dependencies."""

    @property
    def data(self) -> str:
        """The data's folder, which is named after its kind."""
        return str(self.recipe.data.get("kind", _PAIRS))

    def study(self) -> Study:
        return Study(seed=self.recipe.seed, primary=self.recipe.primary, arms=[*self.arms.values()])

    def narrowed(self, names: Collection[str]) -> "Plan":
        """Returns the plan for only the named arms, the finished arms, and their baselines."""
        _require_arms(names, self.arms)
        results = {
            name: [job for replicate in arm.replicates for job in replicate.evaluations]
            for name, arm in self.arms.items()
        }
        finished = (a for a in results if all(self.jobs[job].marker.exists() for job in results[a]))
        arms = _reached([*names, *finished], lambda name: self.arms[name].versus)
        jobs = _reached([job for a in arms for job in results[a]], lambda j: self.jobs[j].inputs)
        return replace(
            self,
            jobs={name: job for name, job in self.jobs.items() if name in jobs},
            arms={name: arm for name, arm in self.arms.items() if name in arms},
        )


def _require_arms(names: Collection[str], arms: Collection[str]) -> None:
    if unknown := [name for name in names if name not in arms]:
        raise InputError(f"The recipe has no arm {unknown[0]!r}. Its arms are {', '.join(arms)}.")


def _reached(names: list[str], needs: Callable[[str], Iterable[str]]) -> set[str]:
    reached: set[str] = set()
    while names:
        if (name := names.pop()) not in reached:
            reached.add(name)
            names += needs(name)
    return reached


def plan_recipe(
    name: str | Path, out: Path, settings: Mapping[str, Any], arms: Collection[str] = ()
) -> Plan:
    recipe = load_recipe(name, dict(settings))
    _require_used(recipe, settings.get("stages", ()))
    if any(arm.needs for arm in recipe.arms.values()):
        recipe = with_folds_if_few(_for_the_data(recipe, name, settings, arms), out)
    if recipe.decide:
        _require_arms(arms, recipe.arms)
        return plan_jobs(recipe.decided(), out)
    plan = plan_jobs(recipe, out)
    return plan.narrowed(arms) if arms else plan


def _require_used(recipe: Recipe, changed: Collection[str]) -> None:
    """Refuses a table of `stages` that nothing trains, if the user has just `changed` it, or if it
    is for no kind of stage. Its name is then likely to be misspelt."""
    used = {stage for arm in recipe.arms.values() for stage in arm.stages}
    evaluations = (recipe.eval, *(arm.eval for arm in recipe.arms.values()))
    for table in (*recipe.stages.values(), *recipe.questions.values(), *evaluations):
        used.update(*(recipe.rival(entry) for entry in table.get("best_of", ())))
        used.update(*(recipe.chain_of(value) for value in table.values() if _is_run(value)))
    for name, table in recipe.stages.items():
        is_stage = name in STAGES or not {"stage", "best_of"}.isdisjoint(table)
        if name not in used and (name in changed or not is_stage):
            raise InputError(
                f"No arm trains [stages.{name}]. Correct its name, or add it to an arm's `stages`."
            )


def _for_the_data(
    recipe: Recipe, name: str | Path, settings: Mapping[str, Any], asked: Collection[str]
) -> Recipe:
    """Fits a recipe to the user's logs or simulator, dropping arms and splits they cannot
    support."""
    env, logs = recipe.data.get("env"), recipe.data.get("sources")
    if not (env or logs):
        raise InputError(f"The recipe {name} trains on your own data. Give --env or --from.")
    resource: Resource = "demonstrations"
    held_out = bool(recipe.data.get("ood_field"))
    if env:
        with closing(open_checked(env, recipe.data.get("env_options"))) as opened:
            resource = "expert" if isinstance(opened, Adviser) else "simulator"
            held_out = held_out if logs else bool(opened.tasks("ood"))
            if not (logs or recipe.data.get("expert") or isinstance(opened, Demonstrator)):
                notice(f"{env} has no expert, so the model's own wins are the demonstrations.")
                own = {"data": {"expert": recipe.model}}
                recipe = load_recipe(name, merge_training(recipe.without_expert, own, settings))
    needs = {label: recipe.arms[label].needs for label in asked if label in recipe.arms}
    recipe = recipe.given(resource, asked)
    for label, need in needs.items():
        if need and label not in recipe.arms:
            remedy = "an environment with advise()" if need == "expert" else "--env"
            raise InputError(f"The arm {label!r} needs {_RESOURCES[need]}. Give it {remedy}.")
    splits = tuple(split for split in recipe.splits if held_out or split != "ood")
    notice(f"With {_RESOURCES[resource]}, the arms are {', '.join(recipe.arms)}.")
    update: dict[str, Any] = {"splits": splits or recipe.splits}
    if env and logs:
        update["eval"] = {"live_episodes": recipe.budget or USUAL_TASKS} | recipe.eval
    elif env and "episodes" not in recipe.data:
        notice(f"A split gets up to {USUAL_TASKS} episodes. --set budget=N changes that.")
        update["data"] = {"episodes": USUAL_TASKS} | recipe.data
    return recipe.model_copy(update=update)


def plan_jobs(recipe: Recipe, out: Path) -> Plan:
    """Turns a recipe into ordered jobs, validating every setting. Arms share common stages."""
    plan = Plan(recipe, out)
    plan.jobs[plan.data] = _building(plan, plan.data, {})
    plan.arms = {name: StudyArm(name=name, versus=arm.versus) for name, arm in recipe.arms.items()}
    replicates = [
        (rank, label, seed)
        for label, arm in recipe.arms.items()
        for rank, seed in enumerate(recipe.seeds_of(arm) if _trains(recipe, arm) else [UNSEEDED])
    ]
    for _, label, seed in sorted(replicates, key=lambda replicate: replicate[0]):
        runs = _chain(plan, recipe.arms[label].stages, seed)
        evaluations = list(_evaluations(plan, label, seed, runs))
        plan.arms[label].replicates.append(Replicate(seed=seed, runs=runs, evaluations=evaluations))
    add_folds(plan, plan_jobs)
    return plan


def _trains(recipe: Recipe, arm: Arm) -> bool:
    """Returns whether an arm needs any training: it has stages of its own, or its evaluation uses a
    trained run, for example as a critic."""
    tables = [recipe.eval | arm.eval, *recipe.questions.values()]
    return bool(arm.stages) or any(_is_run(value) for table in tables for value in table.values())


def _is_run(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(RUN)


def _building(plan: Plan, name: str, changes: Mapping[str, Any]) -> Job:
    values = merge({"seed": plan.recipe.seed}, plan.recipe.data, changes)
    values.pop("kind", None)
    folder, where = plan.out / name, "the recipe's [data]"
    work: Callable[[], object]
    kind = PairSettings if plan.data == _PAIRS else QuestionSettings
    if plan.data == _PAIRS:
        pairs = validate(PairSettings, values, where)
        if pairs.env and ":" not in pairs.env and pairs.env not in BUILT_IN:
            known = ", ".join(BUILT_IN)
            raise InputError(f"The `env` of {where} must be {known} or package.module:Class.")
        origin = ", ".join(pairs.sources) or pairs.mine or pairs.env
        work = partial(build_pairs, folder, pairs)
    elif plan.data == QUESTIONS:
        questions = validate(QuestionSettings, values, where)
        origin = ", ".join(questions.sources) or questions.generate
        work = partial(build_questions, folder, questions)
    else:
        raise InputError(f"The `kind` of {where} must be {_PAIRS} or {QUESTIONS}.")
    return Job(f"Build {name} from {origin}", (plan.data,), values, folder, work, kind)


def _named_runs(plan: Plan, settings: Mapping[str, Any], seed: int) -> dict[str, str]:
    """Plans each run that a setting names with `run:`, and maps the setting to its folder."""
    return {
        key: _chain(plan, plan.recipe.chain_of(value), seed)[-1]
        for key, value in settings.items()
        if _is_run(value)
    }


def _suffix(recipe: Recipe, seed: int) -> str:
    """Returns a seed's folder suffix. It is empty for the recipe's main seed."""
    return "" if seed in (recipe.seed, UNSEEDED) else f".seed{seed}"


def _chain(plan: Plan, stages: Sequence[str], seed: int) -> list[str]:
    """Adds any missing jobs that train `stages` in order, and returns all their folder names."""
    names: list[str] = []
    for length, entry in enumerate(stages, 1):
        name = "+".join(stages[:length]) + _suffix(plan.recipe, seed)
        if name not in plan.jobs:
            if name in plan.begun:
                raise InputError(
                    f"The run {name} needs itself. Name another run in its settings, or in "
                    "tokens_of or best_of."
                )
            plan.begun.add(name)
            if "best_of" in plan.recipe.stages[entry]:
                plan.jobs[name] = _choosing(plan, name, stages[:length], seed)
            else:
                plan.jobs[name] = _training(plan, name, entry, names, seed)
        names.append(name)
    return names


def _training(plan: Plan, name: str, entry: str, earlier: list[str], seed: int) -> Job:
    where, out, before = f"the recipe's [stages.{entry}]", plan.out, earlier[-1:]
    settings = {"seed": seed} | plan.recipe.stages[entry]
    stage = str(settings.pop("stage", entry))
    source = str(out / before[0]) if before else plan.recipe.model
    mine, rival = settings.pop("mine", False), settings.pop("tokens_of", None)
    if rival is not None and settings.get("tokens") is not None:
        raise InputError(f"`tokens` and `tokens_of` both set the length of {where}. Remove one.")
    data = plan.data
    if (changes := settings.pop("data", None)) is not None:
        if mine or not isinstance(changes, dict):
            raise InputError(f"`data` in {where} must be a table, and cannot go with `mine`.")
        data = f"{entry}.{plan.data}"
        plan.jobs[data] = _building(plan, data, changes)
    elif mine is not False:
        data = _mining(plan, name, source, before, mine, seed)
    matched = [] if rival is None else _chain(plan, plan.recipe.chain_of(rival), seed)
    # A start that both arms share has already cost them the same.
    matched = [run for run in matched if run not in earlier] or matched
    method = method_for(stage)
    validate(method.settings, settings | ({"tokens": 1} if matched else {}), where)
    if plan.data not in method.kinds or (mine and plan.data != _PAIRS):
        raise InputError(f"The recipe's [data] gives {plan.data}, which {where} cannot use.")
    named = _named_runs(plan, settings, seed)
    given = settings | {key: str(out / run) for key, run in named.items()}

    def work() -> Path:
        logs = (row for run in matched for row in read_jsonl(out / run / "metrics.jsonl"))
        spent = int(sum(row.get("computed_tokens", 0) for row in logs))
        budget = {"tokens": spent} if matched else {}
        begun = (out / name).exists()
        asked = ({} if begun else _of_other_seeds(out, name)) | given | budget
        return act.train(stage, out / data, out / name, model=source, settings=asked, resume=begun)

    definition = {"stage": stage, "model": plan.recipe.model, **settings}
    definition["inputs"] = [data, *before, *matched, *named.values()]
    description = f"Train {name} from {before[0] if before else source}"
    return Job(
        description, ("train", entry), definition, out / name / "model", work, method.settings
    )


def _of_other_seeds(out: Path, name: str) -> dict[str, Any]:
    """Returns the learning rate and batch size that run `name` had under another seed, if any."""
    chain = name.partition(".")[0]
    runs = [path for path in (out / chain, *out.glob(f"{chain}.seed*")) if kind_of(path) == "run"]
    return trained_with(runs[0], ("episodes_per_step", "learning_rate")) if runs else {}


def _choosing(plan: Plan, name: str, stages: Sequence[str], seed: int) -> Job:
    recipe, (*earlier, entry) = plan.recipe, stages
    rivals = [recipe.rival(rival, earlier) for rival in recipe.stages[entry]["best_of"]]
    runs = [_chain(plan, rival, seed)[-1] for rival in rivals]
    settings = {"seed": recipe.seed} | recipe.eval | {"split": "dev"}
    validate(eval_settings(), settings, f"the evaluation of {entry!r}")
    # Without `dev`, a study tests the recipe's last method, and not a control against itself.
    controls = {arm.stages for arm in recipe.arms.values()}
    methods = [run for run, rival in zip(runs, rivals, strict=True) if rival not in controls]
    default = methods[-1] if methods and recipe.decide and entry == WINNER else runs[0]
    work = partial(keep_best, plan.out, runs, name, plan.data, settings, recipe.primary, default)
    definition = settings | {"model": recipe.model, "inputs": [plan.data, *runs]}
    description = f"Choose {name} on dev, from {', '.join(runs)}"
    marker = plan.out / name / "model"
    return Job(description, ("choose", entry), definition, marker, work, eval_settings())


def _mining(plan: Plan, run: str, model: str, before: list[str], given: Any, seed: int) -> str:
    if given is not True and not isinstance(given, dict):
        raise InputError("A stage's `mine` must be true, or a table of build-pairs settings.")
    values = {"seed": seed} | ({} if given is True else given)
    origin = {"mine": str(plan.out / _PAIRS), "model": model}
    settings = validate(PairSettings, values | origin, f"the `mine` of {run}")
    definition = values | {"model": plan.recipe.model, "inputs": [_PAIRS, *before]}
    name = f"{run}.{_PAIRS}"
    for other, job in plan.jobs.items():
        # Stages that mine the same model in the same way share one folder.
        if (
            job.kind == ("mine",)
            and job.definition == definition
            and not (plan.out / name).exists()
        ):
            return other
    work = partial(build_pairs, plan.out / name, settings)
    description = f"Mine pairs for {run}"
    plan.jobs[name] = Job(description, ("mine",), definition, plan.out / name, work, PairSettings)
    return name


def _evaluations(plan: Plan, label: str, seed: int, runs: list[str]) -> Iterator[str]:
    recipe, arm = plan.recipe, plan.recipe.arms[label]
    # With `decide`, the untrained model keeps its default prompt, not that of training.
    defaults = {} if runs or recipe.decide else _as_trained(recipe)
    asked = {
        str(split): merge(defaults, recipe.eval, arm.eval, {"split": split})
        for split in recipe.splits
    }
    # On questions a model thinks first, unless its arm rules that out.
    silent = {"think": False} if arm.eval.get("think") is False else {}
    for title, table in recipe.questions.items():
        if not table["source"]:
            continue
        asked[f"questions-{title}"] = silent | {
            "questions" if key == "source" else key: value for key, value in table.items()
        }
    target = plan.out / runs[-1] if runs else recipe.model
    suffix = _suffix(recipe, seed)
    last = recipe.stages[arm.stages[-1]] if runs else {}
    inherited = _passed_on(last)
    is_set = any("max_prompt_tokens" in table for table in recipe.stages.values())
    shared = partial(evaluate_with_shared_limit, recipe.model)
    for place, values in asked.items():
        settings = {"seed": recipe.seed} | values
        validate(eval_settings(), inherited | settings, f"the evaluation of {label!r}")
        name = f"eval/{folder_name(label)}{suffix}/{place}"
        named = _named_runs(plan, settings, seed)
        inputs = [plan.data, *runs, *named.values()]
        definition = settings | {"model": recipe.model, "inputs": inputs}
        settings |= {key: str(plan.out / run) for key, run in named.items()}
        evaluate = (
            shared if recipe.decide and not is_set and place in recipe.splits else evaluate_into
        )
        work = partial(evaluate, target, plan.out / plan.data, settings, label, plan.out / name)
        kind = ("evaluate", label, place)
        description = f"Evaluate {label}{suffix} on {place}"
        plan.jobs[name] = Job(description, kind, definition, plan.out / name, work, eval_settings())
        yield name


def _passed_on(table: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of a stage's settings that its evaluation inherits."""
    names = eval_settings().marked(Mark.INHERITED, Mark.EVALUATED_AS_TRAINED)
    return {key: value for key, value in table.items() if key in names}


def _as_trained(recipe: Recipe) -> dict[str, Any]:
    """Returns the settings that give an untrained baseline the same prompts as the trained arms."""
    own = "max_reply_tokens" if recipe.data.get("kind") == QUESTIONS else "think"
    layers = []
    for name, table in recipe.stages.items():
        if "best_of" in table:
            continue
        fields = method_for(table.get("stage", name)).settings.model_fields
        layers.append({"judge": fields["judge"].default} if "judge" in fields else {})
        layers[-1] |= {key: value for key, value in _passed_on(table).items() if key != own}
    return merge(*reversed(layers))
