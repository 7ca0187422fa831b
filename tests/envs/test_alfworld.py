import json
import os
import re
import signal
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from act.data.records import SPLITS, Episode, Step
from act.envs import Task, open_env
from act.envs.alfworld import AlfWorld, catalogue, translate_episode
from act.envs.alfworld.grammar import describe
from act.errors import InputError, SimulatorError
from act.runtime.extras import MODULES
from act_data_builders import PairSettings, build_pairs
from tests.support.alfworld import GAME, needs_official, replay, unpack
from tests.support.processes import freeze


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    return {
        grammar: unpack(grammar, tmp_path_factory.mktemp(grammar), lambda name: GAME in name)
        for grammar in ("move", "put")
    }


def test_the_example_offers_the_game_as_tools(roots, monkeypatch):
    from act.envs.checked import open_checked
    from act.envs.replay import replay
    from examples.alfworld_tools import COMMANDS

    monkeypatch.setenv("ALFWORLD_DATA", str(roots["move"]))
    env = open_checked("examples.alfworld_tools:AlfWorldTools")
    task = env.tasks("ood")[0]
    actions = env.expert(task)
    assert actions[0] in env.reset(task).admissible and actions[0].startswith('go({"to": ')
    assert replay(env, task, actions).seen.success
    monkeypatch.delitem(COMMANDS, "go")
    with pytest.raises(ValueError, match="No tool offers the expert's command 'go to "):
        env.expert(task)


@pytest.fixture(scope="module")
def opened(roots):
    """Opens environments that share one worker, since each takes seconds to start."""
    needs_official()
    workers = []

    def make(files, **options):
        options = {"engine": "official"} | options
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ALFWORLD_DATA", str(roots[files]))
            env = AlfWorld(**options)
        workers.append(env.worker)
        env.worker = workers[0]
        return env, env.tasks("ood")[0]

    yield make
    for worker in workers:
        worker.close()


@pytest.mark.env
@pytest.mark.parametrize(
    "expert",
    ["searcher", "explorer", "walkthrough", pytest.param("planner", marks=pytest.mark.slow)],
)
def test_each_expert_wins_a_real_game(opened, expert):
    env, task = opened("move", expert=expert, engine="native")
    seen = replay(env, task, env.expert(task))
    assert seen[-1].success and seen[-1].score == 1 and not any(one.done for one in seen[:-1])


@pytest.mark.env
def test_either_grammar_plays_either_file_alike(opened):
    played = {}
    for files in ("move", "put"):
        for grammar in ("move", "put"):
            env, task = opened(files, grammar=grammar)
            actions = env.expert(task)
            played[files, grammar] = seen = replay(env, task, actions)
            assert seen[-1].success and seen[-1].text.startswith(f"You {grammar} the pillow")
            shown = env.system.partition("Actions: ")[2].rstrip(".").split(", ")
            assert re.sub(r"\w+ \d+", "Y", re.sub(r"pillow \d", "X", actions[-1])) in shown
    assert played["move", "put"] == played["put", "put"]
    assert played["put", "move"] == played["move", "move"]


@pytest.mark.env
@pytest.mark.parametrize("grammar", ["move", "put"])
def test_every_form_in_the_prompt_is_in_the_games(roots, grammar):
    text = json.loads(next(roots[grammar].rglob("game.tw-pddl")).read_text())["grammar"]
    forms = {re.sub(r"\[.*\]|\{\w+\}", "_", t) for t in re.findall(r'template :: "(.*)"', text)}
    shown = describe(grammar).partition("Actions: ")[2].rstrip(".").split(", ")
    assert {re.sub("[XY]", "_", form) for form in shown} <= forms


@pytest.mark.env
def test_a_move_that_does_nothing_is_no_format_error(opened):
    from types import SimpleNamespace

    from act.agents.rollout import play
    from act.envs.pool import EnvPool

    env, task = opened("put", max_steps=3)
    agent = SimpleNamespace(act=lambda states: ["go to sofa 1"] * len(states))
    (episode,) = play(agent, EnvPool([env], map), [task], "ood")
    assert episode.steps[2].observation == "Nothing happens."
    assert episode.end_reason == "step_limit"


@pytest.mark.env
def test_a_missing_walkthrough_names_the_planner(opened):
    env, task = opened("put", expert="walkthrough")
    with pytest.raises(InputError, match="expert=planner"):
        env.expert(task)


@pytest.mark.env
def test_a_hung_worker_is_killed_and_replaced(opened):
    env, task = opened("put")
    first = env.reset(task)
    pid = env.worker.pid
    assert not any("libtorch" in one.path for one in psutil.Process(pid).memory_maps())
    freeze(pid)
    with pytest.raises(SimulatorError, match="no answer within"):
        env.worker.ask("step", "look", seconds=0.1)
    assert not psutil.pid_exists(pid)
    assert env.reset(task) == first
    os.kill(env.worker.pid, signal.SIGKILL)
    with pytest.raises(SimulatorError, match="process ended"):
        env.step("look")


@pytest.mark.env
def test_no_worker_outlives_its_owner(roots):
    needs_official()
    script = (
        "from act.envs.alfworld import AlfWorld; e = AlfWorld(); e.worker.start()\n"
        "print(e.worker.pid, flush=True); input()"
    )
    variables = os.environ | {"ALFWORLD_DATA": str(roots["put"])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=variables, **pipes) as owner:
        worker = psutil.Process(int(owner.stdout.readline()))
        owner.kill()
    _, alive = psutil.wait_procs([worker], timeout=2)
    assert all(one.status() == psutil.STATUS_ZOMBIE for one in alive)


@pytest.fixture
def listing(tmp_path, monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    monkeypatch.setitem(MODULES, "alfworld", [])
    for split, count in (("train", 30), ("valid_seen", 2), ("valid_unseen", 2)):
        for name in (f"{kind}-Egg-{n}" for kind in catalogue.TASK_TYPES for n in range(count)):
            for trial, solvable in (("a", True), ("b", True), ("c", False)):
                folder = tmp_path / catalogue.GAMES / split / name / trial
                folder.mkdir(parents=True)
                (folder / "traj_data.json").touch()
                (folder / "game.tw-pddl").write_text(json.dumps({"solvable": solvable}))


def test_splits_take_turns_over_types_and_dev_shares_no_task_with_train(listing):
    with closing(open_env("alfworld", {"engine": "official"})) as env:
        tasks = {split: env.tasks(split) for split in SPLITS}
        assert env.worker.pid is None
        with pytest.raises(InputError, match="no task"):
            env.reset(Task("nowhere"))
    train, dev = ({task.id[:-2] for task in tasks[split]} for split in ("train", "dev"))
    assert dev and not dev & train and len(tasks["train"]) + len(tasks["dev"]) == 360
    assert tuple(task.type for task in tasks["id"]) == catalogue.TASK_TYPES * 4
    assert all(task.id.startswith("valid_unseen/") for task in tasks["ood"])
    with pytest.raises(SimulatorError, match="closed"):
        env.reset(tasks["id"][0])


def test_missing_data_or_packages_give_the_command(tmp_path, monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    monkeypatch.setitem(MODULES, "alfworld", ["not_installed"])
    with pytest.raises(InputError, match="act download alfworld"):
        AlfWorld()
    for options in ({"engine": "official"}, {"expert": "planner"}):
        with pytest.raises(InputError, match=r"pip install .*\[alfworld\]"):
            AlfWorld(**options)


def test_an_episode_translates_both_ways():
    steps = (
        Step("A room.", "go to desk 1"),
        Step("You arrive at loc 4. A desk.", "put cd 1 in/on desk 1"),
        Step("You put the cd 1 in/on the desk 1.", "look"),
    )
    new = translate_episode(Episode("a", "id", "", steps, system=describe("put")), "move")
    assert new.steps[1] == Step("You arrive at desk 1. A desk.", "move cd 1 to desk 1")
    assert new.steps[2].observation == "You move the cd 1 to the desk 1."
    assert new.system == describe("move")
    assert translate_episode(new, "put").steps[1:] == (Step("A desk.", steps[1].action), steps[2])


def test_logs_in_the_old_grammar_are_translated_for_the_simulator(roots, tmp_path, monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(roots["move"]))
    log = tmp_path / "log.jsonl"
    steps = [{"observation": f"Room {n}", "action": f"put cup {n} in/on desk {n}"} for n in (1, 2)]
    log.write_text("".join(json.dumps({"steps": [step]}) + "\n" for step in steps))
    data = build_pairs(tmp_path / "pairs", PairSettings(env="alfworld", sources=[str(log)]))
    assert {pair.expert for pair in data.pairs} == {"move cup 1 to desk 1", "move cup 2 to desk 2"}
