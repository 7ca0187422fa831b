"""`act build-pairs`"""

from pathlib import Path
from typing import Any

import click

from act_cli.options import PATH, gather, setting_options


@click.command("build-pairs")
@click.option("--env", metavar="ENV", help="scienceworld, or package.module:Class.")
@click.option("--model", metavar="MODEL", help="The model that proposes `policy` alternatives.")
@click.option(
    "--alternatives",
    metavar="KIND[,KIND]",
    help="policy, matched or admissible.  [default: policy with --model, else matched]",
)
@click.option("--episodes", type=int, metavar="N", help="Expert episodes for each split.")
@click.option("--out", type=PATH, metavar="DIR", help="A new folder.  [default: runs/pairs]")
@setting_options
def build_pairs(out: Path | None, **options: Any) -> None:
    """Pair each expert action with an alternative.

    Without --env, builds the quickstart's ScienceWorld pairs.

    \b
    Example:
      act build-pairs --env scienceworld --episodes 60
    """
    import act_data_builders
    from act.config import merge, validate
    from act.console import notice
    from act.recipes import load_recipe
    from act_cli.workspace import new_output

    values = gather(**options)
    if "env" not in values:
        quickstart = load_recipe("quickstart").data
        if "episodes" in values:
            del quickstart["train_episodes"]
        values = merge(quickstart, values)
        notice("No --env was given, so these are the quickstart's ScienceWorld tasks.")
    settings = validate(act_data_builders.PairSettings, values, "build-pairs")
    click.echo(act_data_builders.build_pairs(out or new_output("pairs"), settings).folder)
