"""Reads and writes `search[text]` and `click[label]`."""


def parse(action: str) -> tuple[str, str] | None:
    """The verb and its lower-cased argument, or None for a text that is neither action.

    Only the first line counts. The argument is never empty, and what follows it is ignored.
    """
    line = action.partition("\n")[0]
    close = line.rfind("]")
    opening = line.rfind("[", 0, max(close - 1, 0))
    if opening < 0 or line[:opening] not in ("search", "click"):
        return None
    return line[:opening], line[opening + 1 : close].lower()


def click(label: str) -> str:
    return f"click[{label.lower()}]"


def search(query: str) -> str:
    """Brackets would make the action invalid, and the index ignores them."""
    return f"search[{' '.join(query.lower().replace('[', ' ').replace(']', ' ').split())}]"
