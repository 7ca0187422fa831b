"""A help desk made of Python functions. Play it with --env examples.orders:Orders."""

from act.envs import ToolEnv, ToolTask


def get_order(state: dict[str, str], order: str) -> str:
    """Tells whether an order is pending or shipped."""
    return state[order]


def cancel_order(state: dict[str, str], order: str) -> str:
    """Cancels an order. Shipped orders must not be cancelled."""
    state[order] = f"{state[order]}, then cancelled"
    return "Cancelled."


def task(number: int) -> ToolTask:
    order, status = f"A{number}", "shipped" if number % 3 == 0 else "pending"
    calls = [("get_order", {"order": order}), ("cancel_order", {"order": order})]
    expert = [*calls, "It is cancelled."] if status == "pending" else [calls[0], "It has shipped."]
    return ToolTask(order, [f"Please cancel order {order}."], {order: status}, expert)


def score(task: ToolTask, state: dict[str, str]) -> float:
    return state[task.id] in ("shipped", "pending, then cancelled")


def Orders() -> ToolEnv:
    numbers = {"train": range(100, 300), "dev": range(300, 330), "id": range(330, 400)}
    tasks = {split: [*map(task, some)] for split, some in numbers.items()}
    return ToolEnv([get_order, cancel_order], tasks, score, system="You work at a help desk.")
