"""The quickstart's task as tools: --env examples.scienceworld_tools:ScienceWorldTools."""

from act.envs import open_env
from act.recipes import load_recipe
from examples.commands_as_tools import CommandsAsTools

COMMANDS = {
    "teleport": "teleport to {room}",
    "look": "look around",
    "focus": "focus on {thing}",
    "pick_up": "pick up {thing}",
    "move": "move {thing} to {place}",
}


class ScienceWorldTools(CommandsAsTools):
    def __init__(self, **options: object) -> None:
        game = open_env("scienceworld", load_recipe("quickstart").data["env_options"] | options)
        super().__init__(game, COMMANDS, "You act in a text world.", game.max_steps)
