"""How an exported critique writer is prompted."""

from typing import Any

from act.methods.rl4f.task_model import writer_chat


def prompt_format(asked: str) -> dict[str, Any]:
    return {"messages": writer_chat(asked, "{answer}"), "enable_thinking": False}
