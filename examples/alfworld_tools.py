"""ALFWorld with its commands offered as tools: --env examples.alfworld_tools:AlfWorldTools."""

from act.envs import open_env
from examples.commands_as_tools import CommandsAsTools

COMMANDS = {
    "go": "go to {to}",
    "open": "open {place}",
    "take": "take {item} from {place}",
    "move": "move {item} to {place}",
    "clean": "clean {item} with {place}",
    "heat": "heat {item} with {place}",
    "cool": "cool {item} with {place}",
    "use": "use {item}",
    "examine": "examine {place}",
}


class AlfWorldTools(CommandsAsTools):
    lightweight = True

    def __init__(self, max_steps: int = 50, **options: object) -> None:
        super().__init__(open_env("alfworld", options), COMMANDS, "You act in a house.", max_steps)
