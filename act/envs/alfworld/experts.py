"""The experts. Only the worker process imports this module."""

import json
import random
from pathlib import Path

from alfworld.agents.expert import HandCodedAgentFailed, HandCodedAgentTimeout, HandCodedTWAgent
from alfworld.gen.constants import VAL_RECEPTACLE_OBJECTS

from act.envs.alfworld.game import Game
from act.envs.alfworld.grammar import translate_action
from act.envs.alfworld.searcher import Searcher
from act.envs.protocol import Observation
from act.errors import InputError

_EXPLORER_STEPS = 150


def demonstrate(game: Game, path: Path, expert: str) -> list[str]:
    """The expert's actions, in either grammar. They may fail to win."""
    seen = game.begin(path, "move")
    if expert == "planner":
        return game.plan()
    if expert == "walkthrough":
        return _walkthrough(game)
    if expert == "explorer":
        return _explore(game, path, seen)
    task = json.loads(path.with_name("traj_data.json").read_bytes())
    thing = task["pddl_params"]["object_target"]
    target = task["pddl_params"]["parent_target"] or task["pddl_params"]["toggle_target"]
    holders = {kind.lower() for kind, things in VAL_RECEPTACLE_OBJECTS.items() if thing in things}
    searcher = Searcher(seen, game.play, thing.lower(), holders)
    return searcher.solve(task["task_type"], target.lower())


def _walkthrough(game: Game) -> list[str]:
    if not game.walkthrough:
        raise InputError(
            f"{game.path} stores no walkthrough. Use --set env_options.expert=planner, "
            "which finds the same kind of solution."
        )
    # Those of valid_unseen hold internal ids, which the game does not accept.
    return [" ".join(map(game.name, action.split())) for action in game.walkthrough]


def _explore(game: Game, path: Path, seen: Observation) -> list[str]:
    # The agent draws from the global generator, which nothing else in this process uses.
    random.seed(path.parent.name)
    agent = HandCodedTWAgent(max_steps=_EXPLORER_STEPS)
    agent.reset(str(path))
    # It reads the furniture only from a text that welcomes it.
    agent.observe(f"Welcome. {seen.text}")
    actions = ["look"]
    while not (seen := game.play(actions[-1])).done:
        valid = list(seen.admissible or ())
        view = {"feedback": seen.text, "admissible_commands": valid, "facts": game.readable_facts()}
        try:
            # It says `move`, yet notices that its hands are empty only after a `put`.
            action = agent.act(view, 0, False, translate_action(actions[-1], "put"))
        except (HandCodedAgentFailed, HandCodedAgentTimeout):
            break
        actions.append(action if action in valid else "look")
    return actions
