import json

import pytest

from act.errors import InputError
from act.recipes import load_recipe, shipped_recipes
from act_cli.study.plan import plan_recipe
from act_cli.study.runner import run_recipe
from tests.support.run_folders import metrics

RECIPE = """
splits = ["id"]
data = { env = "tests.toy_env:Doors", episodes = 8 }
stages.critic = { judge = "direct", steps = 2 }
stages.imitation = { steps = 1, learning_rate = 0.002 }
eval = { max_action_tokens = 16, measures = ["action"] }
arms.imitation = { stages = ["imitation"] }
arms.act = { stages = ["critic", "imitation"], versus = ["imitation"] }
"""


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "r.toml").write_text(RECIPE)
    return tmp_path / "r.toml"


def tokens(*runs):
    return [row["computed_tokens"] for run in runs for row in metrics(run)]


@pytest.mark.long
def test_a_comparison_with_imitation_gets_a_control_with_equal_tokens(recipe, tiny_model, tmp_path):
    out = tmp_path / "out"
    run_recipe(recipe, out, settings={"model": str(tiny_model)})
    spent = sum(tokens(out / "critic", out / "critic+imitation"))
    control = tokens(out / "imitation-as-long-as-act")
    assert sum(control[:-1]) < spent <= sum(control)
    config = json.loads((out / "imitation-as-long-as-act/config.json").read_text())
    assert config["settings"]["learning_rate"] == 0.002
    compared = json.loads((out / "summary.json").read_text())["differences"]
    assert {row["versus"] for row in compared} == {"imitation", "imitation-as-long-as-act"}


def test_a_start_that_two_arms_share_is_not_matched_again(recipe, tmp_path):
    stages = {"longer": {"stage": "imitation", "tokens_of": "act"}}
    arms = {"longer": {"stages": ["critic", "longer"]}}
    jobs = plan_recipe(recipe, tmp_path, {"stages": stages, "arms": arms}).jobs
    assert jobs["critic+longer"].inputs == ["pairs", "critic", "critic+imitation"]


def test_the_control_can_be_declined(recipe):
    assert list(load_recipe(recipe, {"equal_tokens": False}).arms) == ["imitation", "act"]


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_control_is_added_only_once(name):
    loaded = load_recipe(name)
    assert loaded.with_equal_controls() == loaded


def test_few_demos_needs_another_control_only_for_its_longest_arm():
    arms = load_recipe("few-demos").arms
    assert list(arms) == ["imitation", "mirrored", "act", "best", "imitation-as-long-as-best"]


@pytest.mark.parametrize(
    "stages", [{"imitation": {"tokens_of": "act"}}, {"critic": {"teacher": "run:critic"}}]
)
def test_a_run_that_needs_itself_is_refused(stages, recipe, tmp_path):
    recipe.write_text(RECIPE.replace('judge = "direct"', 'rationales = "teacher"'))
    with pytest.raises(InputError, match="needs itself"):
        plan_recipe(recipe, tmp_path, {"stages": stages})


@pytest.mark.parametrize("order", [["harmed", "kept"], ["kept", "harmed"]])
def test_best_of_goes_on_from_the_run_that_wins_on_dev(order, recipe, agent, tmp_path):
    stages = {
        "kept": {"stage": "imitation", "steps": 1, "learning_rate": 1e-6},
        "harmed": {"stage": "imitation", "steps": 1, "learning_rate": 0.5},
        "chosen": {"best_of": order},
    }
    settings = {"model": str(agent), "stages": stages, "arms": {"best": {"stages": ["chosen"]}}}
    out = tmp_path / "out"
    run_recipe(recipe, out, settings=settings, arms=["best"])
    weights = [(out / run / "model/model.safetensors").read_bytes() for run in stages]
    assert weights[2] == weights[0] != weights[1]
    asked = json.loads((out / "eval/chosen.choice/kept/config.json").read_text())
    assert asked["split"] == "dev"
