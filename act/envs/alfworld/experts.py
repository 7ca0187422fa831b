"""The official engine's experts. Only the worker process imports this module."""

import random
from pathlib import Path

from alfworld.agents.expert import HandCodedAgentFailed, HandCodedAgentTimeout, HandCodedTWAgent

from act.envs.alfworld.game import Game
from act.envs.alfworld.grammar import translate_action
from act.envs.protocol import Observation

_EXPLORER_STEPS = 150


def demonstrate(game: Game, path: Path, expert: str) -> list[str]:
    """The expert's actions, in either grammar. They may fail to win."""
    seen = game.begin(path, "move")
    return game.plan() if expert == "planner" else _explore(game, path, seen)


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
