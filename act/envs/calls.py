"""What `CheckedEnv` does for an environment that declares tools."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from act.data.conversations.messages import read_tools
from act.data.tool_calls import format_calls, miswritten_call, parse_calls
from act.envs.protocol import Observation

_MISWRITTEN = 'Error: that call cannot be read. Write it as name({"argument": 1}).'


class Miscounted(Exception):
    def __init__(self, calls: int, results: tuple[str, ...]) -> None:
        super().__init__(f"step() must give {calls} results, one for each call")
        self.results = results


def declared_tools(env: Any) -> str | None:
    """The JSON of `env.tools`, as a log's is stored, unless it is something other than schemas."""
    tools = getattr(env, "tools", None)
    if not isinstance(tools, list | tuple):
        return None
    keys = {"function", "parameters", "input_schema", "inputSchema"}
    return (
        read_tools(list(tools))
        if all(isinstance(t, dict) and t.keys() & keys for t in tools)
        else None
    )


def step_with_tools(
    step: Callable[[str], Observation], tools: str, before: Observation, action: str
) -> Observation:
    """A call of an unknown tool gets an error as its result, and the environment never sees it.

    The text that is returned begins with the results, as in a `Step`.
    """
    if miswritten_call(action, tools):
        return replace(before, text=_MISWRITTEN, results=())
    calls = parse_calls(action) or []
    names = [tool["function"].get("name") for tool in json.loads(tools)]
    known = [call for call in calls if call[0] in names]
    if calls and not known:
        seen = replace(before, text="", results=())
    else:
        seen = step(format_calls(known) if len(known) < len(calls) else action)
    if len(known) == 1 and not seen.results:
        seen = replace(seen, text="", results=(seen.text,))
    if len(seen.results) != len(known):
        raise Miscounted(len(known), seen.results)
    own = iter(seen.results)
    results = tuple(
        next(own) if name in names else f"Error: there is no tool named {name}."
        for name, _ in calls
    )
    return replace(seen, text="\n".join([*results, *filter(None, [seen.text])]), results=results)
