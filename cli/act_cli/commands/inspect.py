"""`act inspect`"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from act_cli.commands.options import PATH, gather, setting_options


@click.command()
@click.argument("folder", metavar="[DIR]", type=PATH, required=False)
@click.option("--model", metavar="MODEL", help="Count its tokens, and try it as a reasoned judge.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, not a table.")
@setting_options
def inspect(folder: Path | None, as_json: bool, **options: Any) -> None:
    """Check whether pairs can teach; by default, the latest.

    Scores the shortcuts that need no state, and looks for leaks, repeats and long prompts.

    \b
    Example:
      act inspect runs/pairs --model Qwen/Qwen3-8B
    """
    from act.runtime.console import notice
    from act_cli.tables import print_audit
    from act_cli.workspace import latest_data
    from act_data_builders import inspect_pairs

    settings = gather(**options)
    folder = folder or latest_data()
    notice(f"Inspecting {folder}.")
    audit = inspect_pairs(folder, settings)
    if as_json:
        click.echo(json.dumps(asdict(audit)))
    else:
        print_audit(audit)
