"""Offers a text environment's commands as tools, each with one string parameter per {field}."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from act.data.records import Split
from act.data.tool_calls import format_calls, parse_calls
from act.envs import Observation, Task

_FIELD = re.compile(r"\{(\w+)\}")


def schema(name: str, command: str) -> dict[str, Any]:
    properties = {field: {"type": "string"} for field in _FIELD.findall(command)}
    return {"name": name, "parameters": {"type": "object", "properties": properties}}


class CommandsAsTools:
    def __init__(self, game: Any, commands: Mapping[str, str], system: str, max_steps: int) -> None:
        self._game, self._commands = game, commands
        self.system, self.max_steps = system, max_steps
        self.tools = tuple(schema(*entry) for entry in commands.items())

    def tasks(self, split: Split) -> Sequence[Task]:
        return list(self._game.tasks(split))

    def expert(self, task: Task) -> Sequence[str]:
        commands = self._game.expert(task)
        if missing := [command for command in commands if not self._calls([command])]:
            raise ValueError(f"No tool offers the expert's command {missing[0]!r} in {task.id}.")
        return self._calls(commands)

    def reset(self, task: Task) -> Observation:
        self._seen = self._with_calls(self._game.reset(task))
        return self._seen

    def step(self, action: str) -> Observation:
        results = []
        for name, arguments in parse_calls(action) or ():
            command = _FIELD.sub(
                lambda field, given=arguments: str(given.get(field[1])), self._commands[name]
            )
            if not self._seen.done:
                self._seen = self._with_calls(self._game.step(command))
            results.append(self._seen.text)
        return replace(self._seen, text="" if results else "Call a tool.", results=tuple(results))

    def close(self) -> None:
        self._game.close()

    def _with_calls(self, seen: Observation) -> Observation:
        return replace(seen, admissible=seen.admissible and self._calls(seen.admissible))

    def _calls(self, commands: Sequence[str]) -> tuple[str, ...]:
        """Returns the call for each of the commands that is offered as a tool."""
        return tuple(
            format_calls([(name, found.groupdict())])
            for command in commands
            for name, form in self._commands.items()
            if (found := re.fullmatch(_FIELD.sub(r"(?P<\1>.+)", form), command))
        )
