"""A stage refuses what it does not read, and runs that stored such settings still work."""

import json
import pickle
import shutil

import pytest
import torch

import act
from act.config import validate
from act.data.pairs import read_pairs, write_pairs
from act.data.questions.folder import write_questions
from act.data.questions.question import Question
from act.data.runs import Run
from act.evaluation.conditions import stages_of
from act.methods import eval_settings, method_for
from act.recipes import load_recipe
from act_cli.commands.options import gather
from act_cli.settings import default_settings
from act_cli.study import run_recipe
from act_cli.study.plan import plan_recipe
from tests.support.run_folders import weights

SERVER = {"server": "http://unused.invalid", "concurrent_requests": 2, "request_retries": 1}
SAMPLING = SERVER | {"samples_per_batch": 3}
STATES = {"show_admissible": False, "states_per_episode": 3, "add_tool_template": True}
UNREAD = [
    ("dpo", {}, SAMPLING),
    ("choice", {}, SAMPLING),
    ("lac", {}, SAMPLING),
    ("critic", {"judge": "direct"}, SAMPLING),
    ("critic", {"judge": "pointwise"}, SAMPLING),
    ("imitation", {}, SERVER),
    ("critique-grpo", {"max_reply_tokens": 2}, STATES),
    ("rl4f", {"task_model": "x"}, STATES),
    ("critic", {}, {"warm_start_steps": 2, "teacher": "x"}),
    ("action-rl", {}, {"advantage": "step", "discount": 0.5}),
    ("dagger", {}, {"epochs": 2}),
    ("nlac", {}, {"think": True}),
]


@pytest.fixture
def questions(tmp_path):
    splits = dict.fromkeys(("train", "id"), (Question("Open", "red"),))
    return write_questions(tmp_path / "q", splits, {"checker": "edit", "env_label": "x"}).folder


@pytest.mark.parametrize(("stage", "needed", "unread"), UNREAD)
def test_a_setting_without_effect_is_refused(stage, needed, unread):
    kind = method_for(stage).settings
    assert not unread.keys() & type(validate(kind, needed, "it")).model_fields.keys()
    for key, value in unread.items():
        with pytest.raises(act.InputError, match=f"{key}'? has no effect"):
            validate(kind, needed | {key: value}, "it")


@pytest.mark.parametrize(("stage", "needed", "unread"), [UNREAD[i] for i in (0, 3, 5, 6)])
def test_a_run_that_stored_one_resumes_and_is_continued(
    stage, needed, unread, tiny_model, toy_pairs, questions, tmp_path
):
    data = questions if stage == "critique-grpo" else toy_pairs
    settings = needed | {"steps": 2, "checkpoint_every": 1, "episodes_per_step": 1}
    run = act.train(stage, data, tmp_path / "run", model=tiny_model, settings=settings)
    expected, config = weights(run), json.loads((run / "config.json").read_text())
    config["settings"] |= unread | {"torch_compile": True}
    if stage == "critic":
        config["settings"] |= {"critique": "none", "shaping_gamma": 0.1}
    (run / "config.json").write_text(json.dumps(config))
    act.train("imitation", toy_pairs, tmp_path / "next", init=run, settings={"steps": 1})
    shutil.rmtree(run / "model")
    shutil.rmtree(run / "checkpoints/step_000002")
    act.train(stage, data, run, resume=True)
    torch.testing.assert_close(weights(run), expected, atol=0, rtol=0)


def test_the_listed_defaults_can_be_passed_to_any_judge():
    listed = {key: large for key, (large, _) in default_settings("critic").items()}
    settings = validate(method_for("critic").settings, listed | {"judge": "direct"}, "it")
    assert "temperature" not in dict(settings)


def test_a_run_that_used_critiques_is_continued_but_not_resumed(tiny_model, toy_pairs, tmp_path):
    settings = {"steps": 1, "max_reply_tokens": 2, "episodes_per_step": 1}
    run = act.train("action-rl", toy_pairs, tmp_path / "run", model=tiny_model, settings=settings)
    config = json.loads((run / "config.json").read_text())
    config["settings"] |= {"critique": "answer", "shaping_gamma": 0.1, "teacher": None}
    (run / "config.json").write_text(json.dumps(config))
    act.train("imitation", toy_pairs, tmp_path / "next", init=run, settings={"steps": 1})
    shutil.rmtree(run / "model")
    with pytest.raises(act.InputError, match=r"critique=answer.*release that began it"):
        act.train("action-rl", toy_pairs, run, resume=True)


def test_imitation_without_pairs_claims_no_judge(tiny_model, toy_pairs, tmp_path, capsys):
    given = read_pairs(toy_pairs)
    manifest = {key: value for key, value in given.manifest.items() if key != "kept"}
    data = write_pairs(tmp_path / "pairs", [*given.episodes.values()], [], manifest).folder
    settings = {"steps": 1, "judge_weight": 1}
    run = act.train("imitation", data, tmp_path / "run", model=tiny_model, settings=settings)
    assert "gives judge_weight nothing to work on" in capsys.readouterr().err
    assert stages_of([run]) == "imitation"
    assert act.train("imitation", data, run, settings=settings, resume=True) == run


def test_a_plain_evaluation_has_no_settings_of_a_method():
    assert not {"alpha", "task_model"} & eval_settings({"split": "dev"}).model_fields.keys()
    assert "alpha" in eval_settings({"agent": "lac"}).model_fields
    with pytest.raises(act.InputError, match="alpha has no effect"):
        validate(eval_settings({"alpha": 1}), {"alpha": 1}, "it")


def test_an_evaluations_settings_can_be_sent_to_other_ranks():
    settings = eval_settings({"agent": "lac"})(agent="lac", alpha=2)
    assert dict(pickle.loads(pickle.dumps(settings))) == dict(settings)


def test_a_recipe_extends_another(tmp_path):
    (tmp_path / "base.toml").write_text('extends = "quickstart"\nstages.critic.steps = 7')
    (tmp_path / "own.toml").write_text('extends = "base.toml"\nsplits = ["dev"]')
    own, shipped = load_recipe(tmp_path / "own.toml"), load_recipe("quickstart")
    assert own.stages["critic"] == shipped.stages["critic"] | {"steps": 7}
    assert (own.splits, own.data) == (("dev",), shipped.data)
    (tmp_path / "base.toml").write_text('extends = "own.toml"')
    with pytest.raises(act.InputError, match="extends itself"):
        load_recipe(tmp_path / "own.toml")


def test_a_stage_on_questions_passes_on_how_states_are_shown(
    tiny_model, toy_pairs, questions, tmp_path
):
    settings = {"steps": 1, "show_admissible": False}
    run = act.train("imitation", toy_pairs, tmp_path / "a", model=tiny_model, settings=settings)
    settings = {"steps": 1, "max_reply_tokens": 2}
    run = act.train("critique-grpo", questions, tmp_path / "b", init=run, settings=settings)
    assert "Valid actions" not in next(act.preview("imitation", toy_pairs, model=run))["prompt"]
    assert "Valid actions" in next(act.preview("imitation", toy_pairs, model=tiny_model))["prompt"]


def test_a_study_is_kept_once_such_a_setting_leaves_its_recipe(tiny_model, tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(f"""
        model = '{tiny_model}'
        splits = ["id"]
        data = {{ env = "tests.toy_env:Doors", episodes = 2, alternatives = ["admissible"] }}
        stages.choice = {{ steps = 1 }}
        arms.choice = {{ stages = ["choice"] }}
    """)
    rows = run_recipe(recipe, tmp_path / "study")
    path = tmp_path / "study/manifest.json"
    manifest = json.loads(path.read_text())
    manifest["jobs"]["choice"]["definition"] |= SAMPLING | {"torch_compile": True}
    path.write_text(json.dumps(manifest))
    assert run_recipe(recipe, tmp_path / "study") == rows


def test_a_preview_shows_the_judge_that_training_would_use(
    tiny_model, toy_pairs, tmp_path, monkeypatch
):
    """A run of the quickstart's model is continued with the quickstart's judge."""
    monkeypatch.setattr("act.trainer.DEFAULT_MODEL", str(tiny_model))
    first = act.train("imitation", toy_pairs, tmp_path / "a", settings={"steps": 1})
    second = act.train("critic", toy_pairs, tmp_path / "b", init=first, settings={"steps": 1})
    assert Run.open(second).config.settings["judge"] == "direct"
    assert "Which is better?" in next(act.preview("critic", toy_pairs, model=first))["prompt"]


def test_the_checkers_time_limit_is_part_of_a_result():
    assert "checker_seconds" in method_for("critique-grpo").settings().definition()


def lengths(table):
    return {key: table[key] for key in ("epochs", "steps", "tokens", "tokens_of") if key in table}


@pytest.mark.parametrize(
    ("recipe", "stage", "length"),
    [
        ("quickstart", "critic", {"epochs": 3}),
        ("quickstart", "control", {"epochs": 3}),
        ("quickstart", "control", {"steps": 3}),
        ("few-demos", "imitation", {"tokens": 5000}),
    ],
)
def test_a_length_that_a_user_gives_replaces_the_recipes(recipe, stage, length, tmp_path):
    assert lengths(load_recipe(recipe, {"stages": {stage: length}}).stages[stage]) == length
    [(key, value)] = length.items()
    (tmp_path / "own.toml").write_text(f'extends = "{recipe}"\nstages.{stage}.{key} = {value}')
    assert lengths(load_recipe(tmp_path / "own.toml").stages[stage]) == length


def test_a_length_replaces_only_that_of_its_own_stage():
    recipe = load_recipe("improve", {"budget": 10, "stages": {"act": {"epochs": 2}}})
    assert lengths(recipe.stages["act"]) == {"epochs": 2}
    assert lengths(recipe.stages["imitation"]) == {"tokens_of": "run:act"}
    assert load_recipe("improve", {"budget": 10}).stages["act"]["steps"] == 6


def test_a_control_with_a_length_of_its_own_gets_a_second_with_equal_tokens():
    recipe = load_recipe("quickstart", {"stages": {"control": {"epochs": 1}}})
    assert recipe.arms["act"].versus == ("imitation", "imitation-as-long-as-act")


def test_epochs_on_the_command_line_replace_the_steps_of_a_file(tmp_path):
    (tmp_path / "own.toml").write_text("steps = 7\nlora_rank = 4")
    assert gather(tmp_path / "own.toml", ("epochs=2",)) == {"epochs": 2, "lora_rank": 4}
    assert gather(tmp_path / "own.toml", ("rounds=2",)) == {"rounds": 2, "lora_rank": 4}
    assert gather(None, ("steps=7", "epochs=2")) == {"epochs": 2}


def test_a_recipe_that_extends_another_overrules_its_budget(tmp_path):
    own = tmp_path / "own.toml"
    own.write_text('extends = "improve"\nstages.act.epochs = 2\ndata.episodes = 7')
    recipe = load_recipe(own, {"budget": 40})
    assert (lengths(recipe.stages["act"]), recipe.data["episodes"]) == ({"epochs": 2}, 7)
    assert recipe.stages["dagger"]["steps_per_round"] == 16
    own.write_text('extends = "improve"\nper_budget.stages.act.epochs = 0.1')
    assert lengths(load_recipe(own, {"budget": 40}).stages["act"]) == {"epochs": 4}


def test_a_misspelt_stage_in_a_file_is_refused_and_a_spare_one_is_not(tmp_path):
    own = tmp_path / "own.toml"
    own.write_text('extends = "quickstart"\nstages.critc.epochs = 2')
    with pytest.raises(act.InputError, match="critc"):
        plan_recipe(own, tmp_path / "out", {})
    own.write_text('extends = "quickstart"\nstages.dagger.rounds = 2')
    assert "dagger" not in plan_recipe(own, tmp_path / "out", {}).jobs


def test_setting_the_recipes_length_again_plans_a_stage_that_had_ignored_its_epochs(tmp_path):
    given = gather(None, ("stages.critic.epochs=3", "stages.critic.steps=8"))
    planned = plan_recipe("quickstart", tmp_path, given).jobs["critic"].definition
    assert lengths(planned) == {"epochs": 3, "steps": 8}


def test_a_run_that_stored_epochs_beside_its_steps_resumes_with_those_steps(
    tiny_model, toy_pairs, tmp_path
):
    run = tmp_path / "run"
    act.train("imitation", toy_pairs, run, model=tiny_model, settings={"epochs": 5, "steps": 2})
    before = weights(run)
    shutil.rmtree(run / "model")
    act.train("imitation", toy_pairs, run, model=tiny_model, settings={"epochs": 5}, resume=True)
    torch.testing.assert_close(weights(run), before, rtol=0, atol=0)


def test_epochs_replace_the_steps_that_a_bare_command_takes_from_the_quickstart(
    tiny_model, toy_pairs, tmp_path, monkeypatch
):
    monkeypatch.setattr("act.trainer.DEFAULT_MODEL", str(tiny_model))
    monkeypatch.setattr("act.trainer.default_stage_settings", lambda *_: {"steps": 1})
    whole = {"epochs": 2, "episodes_per_step": 1000}
    act.train("imitation", toy_pairs, tmp_path / "run", settings=whole)
    rows = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert [row["step"] for row in rows if row["role"] == "policy"] == [1, 2]
