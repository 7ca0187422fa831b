import pytest

from act.data.records import SPLITS
from act.envs.guessing import GuessingGame
from act.envs.replay import replay


@pytest.mark.parametrize("things", [3, 5])
def test_only_the_right_question_beats_luck_and_no_held_out_list_is_trained_on(things):
    game = GuessingGame(things)
    tasks, lucky, asked = game.tasks("id"), 0, 0
    for task in tasks:
        goal = game.reset(task).goal
        feature, listed = goal.removeprefix("By ").split(": ")
        names = listed.split(", ")
        value = game.step(f"ask {feature}").text.removeprefix("It is ").rstrip(".")
        (named,) = (name for name in names if name.split()[0] == value)
        assert game.step(f"guess {named}").success
        other = "ask origin" if feature == "colour" else "ask colour"
        assert replay(game, task, [other]).seen.text[6:-1] not in goal.split()
        assert replay(game, task, [other, f"ask {feature}"]).seen.done
        lucky += replay(game, task, [f"guess {names[0]}"]).seen.success
        asked += len(actions := game.expert(task)) == 2
        assert replay(game, task, actions).seen.success
    assert lucky / len(tasks) == pytest.approx(1 / things, abs=0.07) and 4 * asked == len(tasks)
    goals = [game.reset(task).goal for split in SPLITS for task in game.tasks(split)]
    assert len(set(goals)) == len(goals)
