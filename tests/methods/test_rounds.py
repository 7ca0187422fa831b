"""DAgger, self-imitation and step advantages, each on a task that the starting policy loses."""

from itertools import product

import pytest

import act
from act.data.pairs import read_pairs
from act.data.records import Episode, State, Step
from act.envs import Observation, Task
from act.methods.action_rl import step_advantages
from act.methods.self_imitation import (
    Exploration,
    Exploring,
    SelfImitation,
    rejected,
    winning,
    without_loops,
    without_needless,
)
from act.prompts.messages import tagged
from act.training import rounds
from act_data_builders import build_pairs
from tests.support.run_folders import metrics
from tests.support.teaching import MEASURING, assert_resumes_exactly, state_after, taught, totals
from tests.support.tiny import FAST
from tests.toy_env import Doors


@pytest.mark.parametrize(
    ("stage", "change"),
    [
        ("dagger", {"decoding": "valid"}),
        ("self-imitation", {"rounds": 5, "episodes_per_round": 96}),
    ],
)
@pytest.mark.long
def test_it_beats_the_imitation_that_it_starts_from(stage, change, few_demos, tmp_path):
    data, start, before = few_demos
    settings = {"rounds": 3, "steps_per_round": 40, "episodes_per_round": 48, "simulators": 48}
    settings |= {"episodes_per_step": 6, "learning_rate": 2e-3, "dtype": "fp32"} | change
    run = act.train(stage, data, tmp_path / "r", init=start, settings=settings)
    after = totals(run, **MEASURING)["success"]
    assert before < 0.6 and after > before + 0.25
    if stage == "dagger":
        added = len(read_pairs(run / "pairs").pairs) - len(read_pairs(data).pairs)
        assert added == sum(row.get("disagreements", 0) for row in metrics(run)) > 0


def test_dagger_needs_an_expert_that_can_be_asked(novice, toy_pairs, tmp_path):
    with pytest.raises(act.InputError, match=r"no advise\(\)"):
        act.train("dagger", toy_pairs, tmp_path, init=novice)


def test_loops_and_invalid_actions_are_cut():
    way = [("a", "1"), ("b", "2"), ("c", "3"), ("b", "4"), ("d", ""), ("d", "9"), ("d", "5")]
    steps = [Step(seen, action, tuple("12345")) for seen, action in way]
    assert without_loops(steps) == ["1", "4", "5"]


class Cupboards:
    """The coin is in the third cupboard. Taking the cup, or going back, only wastes steps."""

    def reset(self, task):
        self.place = None
        return Observation("A room.")

    def step(self, action):
        verb, what = action.split()
        self.place = what if verb == "open" else self.place
        won = action == "take coin" and self.place == "3"
        return Observation(f"You {action}.", done=won, success=won)


def test_needless_steps_are_cut_unless_the_expert_explores_so_too():
    env, task = Cupboards(), Task("t")
    played = ["open 1", "take cup", "open 2", "open 1", "drop cup", "open 3", "take coin"]
    searching = Exploration.of([(task, ["open 1"])])
    kept, cut = without_needless(env, task, winning(env, task, played), searching)
    assert [step.action for step in kept] == ["open 1", "open 2", "open 3", "take coin"]
    assert rejected(kept, cut) == {1: "take cup", 2: "open 1"}
    kept, _ = without_needless(env, task, winning(env, task, played), Exploration.of([]))
    assert [step.action for step in kept] == ["open 3", "take coin"]


def test_only_the_last_slip_of_a_lost_try_is_paired_with_the_try_that_won():
    env, task = Doors(), Task("train/1", "enter")
    take, open_door, enter = env.expert(task)

    def played(*actions):
        seen, steps = env.reset(task), []
        for action in actions:
            steps.append(seen.step(action))
            seen = env.step(action)
        return Episode(task.id, "train", "", tuple(steps), success=seen.success)

    won, lost = played(take, open_door, enter), played(take, "knock", open_door, "wait")
    stage = object.__new__(SelfImitation)
    stage._exploration, stage._lost = None, {}
    assert stage.label(env, task, won).rejected == {} and stage.label(env, task, lost) is None
    stage._lost = {task.id: lost}
    assert stage.label(env, task, won).rejected == {2: "wait"}


def test_step_advantages_by_hand():
    """Both win, one by a detour. Returns from `a` are 0.5, 0.125 and 0.5, and from `b` 1 and 1."""
    found = step_advantages([["a", "b"], ["a", "c", "a", "b"]], [1.0, 1.0], discount=0.5)
    third = 3**-0.5
    assert found[0] == pytest.approx([third, 0], abs=1e-4)
    assert found[1] == pytest.approx([-2 * third, 0, third, 0], abs=1e-4)


@pytest.mark.long
def test_step_credit_turns_a_losing_policy_into_a_winning_one(tmp_path):
    def lessons(renderer):
        for actions in (way for n in range(3) for way in product(("red", "blue"), repeat=n)):
            for colour in ("red", "red", "blue", "blue", "blue"):
                yield renderer.acting(state_after(*actions)), tagged(colour)

    data = build_pairs(tmp_path / "p", {"env": "tests.toy_env:Chain", "alternatives": "admissible"})
    model = taught(tmp_path / "model", lessons, 60, per_step=35)
    assert totals(model, data.folder, **MEASURING, episodes=1)["success"] == 0
    settings = FAST | {"mode": "online", "advantage": "step", "max_reply_tokens": 12}
    settings |= {"steps": 8, "episodes_per_step": 4, "simulators": 32, "learning_rate": 5e-4}
    run = act.train("action-rl", data.folder, tmp_path / "r", model=model, settings=settings)
    assert totals(run, **MEASURING, episodes=1)["success"] == 1
    short = settings | {"steps": 2, "episodes_per_step": 1, "checkpoint_every": 1}
    assert_resumes_exactly("action-rl", data.folder, model, short, tmp_path, after_updates=1)


def test_an_exploring_agent_repeats_nothing_until_it_has_made_progress():
    valid = ("open 1", "open 2", "open 3", "take coin")
    decoding = Exploring(valid=True, avoid_repeats=True, progress=frozenset({"take"}))

    def allowed(*actions):
        history = tuple(Step(f"room {at}", action, valid) for at, action in enumerate(actions))
        return decoding.allowed(State("Find it.", "now", history, valid))

    assert allowed("open 1", "open 2") == ["open 3", "take coin"]
    assert allowed("open 1", "take coin", "open 2") == ["open 1", "open 3", "take coin"]


def test_a_later_stage_explores_the_tasks_of_the_next_round(few_demos, tmp_path, monkeypatch):
    data, start, _ = few_demos
    played, play = [], rounds.Rounds.played

    def watched(stage, tasks, name, sample=False):
        if not sample:
            played.append((type(stage.decoding), [task.id for task in tasks]))
        return play(stage, tasks, name, sample)

    monkeypatch.setattr(rounds.Rounds, "played", watched)
    first = {"rounds": 2, "steps_per_round": 1, "episodes_per_round": 4, "decoding": "valid"}
    later = first | {"rounds": 1, "rounds_played": 1, "prune": "needless", "explore": True}
    for name, settings in (("first", first), ("later", later)):
        act.train("self-imitation", data, tmp_path / name, init=start, settings=settings)
    assert played[2] == (Exploring, played[1][1]) and played[0][1] != played[1][1]
    assert played[1][0] is not Exploring


@pytest.mark.parametrize(("prefix", "replays"), [("", True), ("other-", False)])
def test_logs_that_name_their_tasks_show_what_is_needless(
    prefix, replays, tiny_model, tmp_path, capsys
):
    from examples.order_logs import logged

    records = [one | {"task_id": prefix + one["task_id"]} for one in logged("train")[:12]]
    data = build_pairs(tmp_path / "p", {"sources": records, "env": "examples.orders:Orders"})
    settings = {"prune": "needless", "rounds": 1, "steps_per_round": 1, "episodes_per_round": 1}
    act.train("self-imitation", data, tmp_path / "r", model=tiny_model, settings=settings)
    assert ("only loops are cut" not in capsys.readouterr().err) == replays
