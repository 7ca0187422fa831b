"""ALFWorld with its commands offered as tools: --env examples.alfworld_tools:AlfWorldTools."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from act.data.records import Split
from act.data.tool_calls import format_calls, parse_calls
from act.envs import Observation, Task, open_env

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
_FIELD = re.compile(r"\{(\w+)\}")


def schema(name: str, command: str) -> dict[str, Any]:
    properties = {field: {"type": "string"} for field in _FIELD.findall(command)}
    return {"name": name, "parameters": {"type": "object", "properties": properties}}


def as_call(command: str) -> str | None:
    for name, form in COMMANDS.items():
        if found := re.fullmatch(_FIELD.sub(r"(?P<\1>.+)", form), command):
            return format_calls([(name, found.groupdict())])
    return None


class AlfWorldTools:
    system = "You act in a house."
    tools = tuple(schema(*entry) for entry in COMMANDS.items())
    lightweight = True

    def __init__(self, max_steps: int = 50) -> None:
        self._game: Any = open_env("alfworld")
        self.max_steps = max_steps

    def tasks(self, split: Split) -> Sequence[Task]:
        return list(self._game.tasks(split))

    def expert(self, task: Task) -> Sequence[str]:
        return list(filter(None, map(as_call, self._game.expert(task))))

    def reset(self, task: Task) -> Observation:
        self._seen = _with_calls(self._game.reset(task))
        return self._seen

    def step(self, action: str) -> Observation:
        results = []
        for name, arguments in parse_calls(action) or ():
            command = _FIELD.sub(
                lambda field, given=arguments: str(given.get(field[1])), COMMANDS[name]
            )
            if not self._seen.done:
                self._seen = _with_calls(self._game.step(command))
            results.append(self._seen.text)
        return replace(self._seen, text="" if results else "Call a tool.", results=tuple(results))

    def close(self) -> None:
        self._game.close()


def _with_calls(seen: Observation) -> Observation:
    return replace(seen, admissible=tuple(filter(None, map(as_call, seen.admissible or ()))))
