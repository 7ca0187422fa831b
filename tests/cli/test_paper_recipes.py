"""Every arm of the paper-* recipes, with a tiny model and toy data."""

import json

import pytest

from act.methods import method_for
from act.recipes import load_recipe, shipped_recipes
from act_cli.study import run_recipe
from tests.support.results import read_summary
from tests.toy_env import Doors

GPQA = "Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2,Incorrect Answer 3\n"
SMALL = {
    **dict.fromkeys(["steps", "episodes_per_step", "states_per_episode", "replays_per_step"], 1),
    **dict.fromkeys(["max_reply_tokens", "max_critique_tokens", "max_answer_tokens"], 4),
    **dict.fromkeys(["samples_per_prompt", "eval_episodes"], 2),
}
# These have the arms of paper-alfworld, on other data.
ALIKE = ("paper-alfworld-4b", "paper-scienceworld", "paper-webshop")
SLOW = ("paper-alfworld", *ALIKE[1:])


def shrunk(recipe, model, folder):
    sums = [{"question": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(24)]
    files = {"train": sums[:20], "test": sums[20:22], "math": sums[22:]}
    for name, rows in files.items():
        (folder / f"{name}.json").write_text(json.dumps(rows))
    (folder / "gpqa_diamond.csv").write_text(GPQA + "Which is a metal?,iron,wood,salt,air\n")
    stages = {}
    for name, table in recipe.stages.items():
        if "-as-long-as-" in name:
            continue
        fields = method_for(table.get("stage", name)).settings.model_fields
        own = SMALL | {"task_model": model, "precondition_items": 0}
        own |= {"warm_start_steps": min(table.get("warm_start_steps", 0), 1)}
        unused = {"eval_episodes", "warm_start_steps"} - table.keys()
        if table.get("stage", name) in ("imitation", "dpo", "choice"):
            unused |= {"max_reply_tokens"} | ({"steps"} if "tokens_of" in table else set())
        if table.get("judge") == "direct" or table.get("ppo") is False:
            unused = own.keys() - table.keys() - ({"steps"} if "judge" in table else set())
        stages[name] = {key: own[key] for key in own.keys() & fields.keys() - unused}
    settings = {"model": model, "seeds": [0], "stages": stages, "splits": recipe.splits[:1]}
    settings["eval"] = {"max_reply_tokens": 4, "episodes": 1}
    if "env" in recipe.data:
        settings["data"] = {"episodes": 1, "train_episodes": 4}
        settings["data"] |= {"env": f"{__name__}:doors", "alternatives": ["policy", "admissible"]}
        settings["data"]["model"] = model
        settings["eval"]["max_action_tokens"] = 4
    elif "sources" in recipe.data:
        settings["data"] = {"sources": ["train.json"], "test": ["test.json"]}
    else:
        settings["data"] = {"questions": 2, "train_questions": 4}
    asked = [name for name, table in recipe.questions.items() if table["source"]]
    settings["questions"] = {name: {"max_reply_tokens": 4} for name in asked}
    settings["questions"].get("math", {})["source"] = "math.json"
    return settings


def doors(**options):
    """Stands in for a benchmark, whatever its options."""
    return Doors(max_steps=1)


def test_the_papers_tables_have_their_arms():
    recipes = [load_recipe(name) for name in ("paper-alfworld", *ALIKE)]
    assert all(recipe.arms == recipes[0].arms for recipe in recipes)
    assert recipes[0].arms["critic+rl"].versus == ("rl",)
    assert (recipes[1].model, recipes[1].data["model"]) == ("Qwen/Qwen3-4B", recipes[0].model)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name in SLOW else pytest.mark.long)
        for name in shipped_recipes()
        if name.startswith("paper-")
    ],
)
def test_every_arm_runs(name, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    # A random model never ends an explanation, and early experience needs one.
    monkeypatch.setattr("act.training.rationales._explanation", lambda reply: ("It wins.", ""))
    recipe = load_recipe(name)
    rows = run_recipe(name, "out", settings=shrunk(recipe, str(tiny_model), tmp_path))
    assert {row["arm"] for row in rows} == recipe.arms.keys()
    compared = {
        (row["arm"], row["versus"]) for row in read_summary(tmp_path / "out")["differences"]
    }
    assert compared == {(arm, other) for arm in recipe.arms for other in recipe.arms[arm].versus}
    assert ("gpqa_diamond" in {row["env"] for row in rows}) == (name == "paper-alfworld")
