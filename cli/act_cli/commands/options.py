"""Command-line options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

PATH = click.Path(path_type=Path)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class ChoiceOrImport(click.Choice[str]):
    """One of the choices, or `package.module:name`, which is checked when it is imported."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return str(value) if ":" in value else super().convert(value, param, ctx)


def setting_options(command: F) -> F:
    options = [
        click.option("--seed", type=int, help="Seed of every random choice.  [default: 0]"),
        click.option("--config", type=PATH, metavar="FILE.toml", help="Read settings from a file."),
        click.option(
            "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Change one setting."
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def gather(config: Path | None, assignments: tuple[str, ...], **flags: Any) -> dict[str, Any]:
    """Merges the user's settings. Flags win over `--set`, which wins over the file."""
    from act.config import parse_overrides, read_toml
    from act.config.lengths import merge_training

    # click gives a repeatable option as a tuple, which is empty if the option was left out.
    given = {
        k: list(v) if isinstance(v, tuple) else v for k, v in flags.items() if v not in (None, ())
    }
    assigned = (parse_overrides([assignment]) for assignment in assignments)
    return merge_training(read_toml(config) if config else {}, *assigned, given)
