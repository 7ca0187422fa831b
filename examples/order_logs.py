"""Prints a log in τ-bench's form, of a help-desk agent that now and then cancels a shipped order.

Run it as `python -m examples.order_logs SPLIT`.
"""

import json
import sys
from typing import Any

from act.data.tool_calls import parse_calls
from examples.orders import Orders


def logged(split: Any) -> list[dict[str, Any]]:
    env, records = Orders(), []
    for number, task in enumerate(env.tasks(split)):
        careless = [
            *env.expert(task)[:1],
            f'cancel_order({{"order": "{task.id}"}})',
            "It is cancelled.",
        ]
        for trial, actions in enumerate([env.expert(task), careless][: 1 + number % 2]):
            seen = env.reset(task)
            chat: list[dict[str, Any]] = [{"role": "system", "content": env.system}]
            chat.append({"role": "user", "content": seen.text})
            for action in actions:
                seen = env.step(action)
                for name, arguments in parse_calls(action) or ():
                    function = {"name": name, "arguments": json.dumps(arguments)}
                    call = {"id": f"call{len(chat)}", "type": "function", "function": function}
                    chat.append({"role": "assistant", "content": None, "tool_calls": [call]})
                    chat.append(
                        {"role": "tool", "tool_call_id": call["id"], "content": seen.results[0]}
                    )
                if not seen.results:
                    chat.append({"role": "assistant", "content": action})
            about = {"task_id": task.id, "trial": trial, "reward": float(seen.success)}
            records.append(about | {"tools": env.tools, "traj": chat})
    return records


if __name__ == "__main__":
    json.dump(logged(sys.argv[1]), sys.stdout)
