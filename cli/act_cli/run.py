"""`act run`"""

from pathlib import Path
from typing import Any

import click

from act_cli.options import PATH, gather, setting_options


@click.command()
@click.argument("recipe")
@click.option("--out", type=PATH, metavar="DIR", help="A new folder.  [default: runs/RECIPE]")
@click.option("--dry-run", is_flag=True, help="Check the recipe and print its plan.")
@setting_options
def run(recipe: str, out: Path | None, dry_run: bool, **options: Any) -> None:
    """Build pairs, train and evaluate every arm of a recipe.

    RECIPE is a shipped name, such as quickstart, or a TOML file.

    \b
    Example:
      act run quickstart --set stages.critic.steps=20
    """
    from act.console import printable
    from act_cli.study import plan_recipe, run_recipe
    from act_cli.tables import print_comparison
    from act_cli.workspace import new_output

    settings = gather(**options)
    out = out or new_output(Path(recipe).stem)
    if dry_run:
        for number, job in enumerate(plan_recipe(recipe, out, settings), 1):
            click.echo(printable(f"{number}. {job.description}"))
    else:
        print_comparison(run_recipe(recipe, out, settings=settings))
