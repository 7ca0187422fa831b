"""`act build-pairs`"""

from pathlib import Path
from typing import Any

import click

from act_cli.commands.options import PATH, gather, setting_options


@click.command("build-pairs")
@click.option(
    "--env",
    metavar="ENV",
    help="scienceworld, alfworld, webshop, babyai, bfcl, openenv:URL or package.module:Class.",
)
@click.option(
    "--from",
    "sources",
    multiple=True,
    metavar="FILE",
    help="Your agent's logs: a file, a folder or a Hub data set. May be repeated.",
)
@click.option("--model", metavar="MODEL", help="The model that proposes `policy` alternatives.")
@click.option(
    "--alternatives",
    metavar="KIND[,KIND]",
    help="policy, matched, admissible or mirrored.  [default: policy with --model, else matched]",
)
@click.option("--episodes", type=int, metavar="N", help="Expert episodes for each split.")
@click.option(
    "--ood-field", metavar="FIELD", help="Hold out some values of this field of the logs."
)
@click.option(
    "--group-field", metavar="FIELD", help="Names the task, which then lies in one split."
)
@click.option("--reader", metavar="MODULE:FUNCTION", help="Converts each record of the logs.")
@click.option("--mine", metavar="DIR", help="Give these pairs new alternatives from --model.")
@click.option("--skip-broken", is_flag=True, help="Leave out and count lines that cannot be read.")
@click.option("--out", type=PATH, metavar="DIR", help="A new folder.  [default: runs/pairs]")
@setting_options
def build_pairs(
    out: Path | None, sources: tuple[str, ...], skip_broken: bool, **options: Any
) -> None:
    """Pair each expert action with an alternative.

    Without --env or --from, builds the quickstart's ScienceWorld pairs. With both, reads the logs
    and records the simulator for live evaluation.

    \b
    Example:
      act build-pairs --env scienceworld --episodes 60
      act build-pairs --from logs.jsonl --ood-field domain
    """
    import act_data_builders
    from act.config import merge, validate
    from act.recipes import load_recipe
    from act.runtime.console import notice
    from act_cli.workspace import new_output

    values = gather(**options, sources=list(sources) or None, skip_broken=skip_broken or None)
    if "env" not in values and not (values.get("sources") or values.get("mine")):
        quickstart = load_recipe("quickstart").data
        if "episodes" in values:
            del quickstart["train_episodes"]
            # A few episodes may have too few values to mirror.
            quickstart["alternatives"] = ["mirrored", "matched"]
        values = merge(quickstart, values)
        notice("No --env was given, so these are the quickstart's ScienceWorld tasks.")
    settings = validate(act_data_builders.PairSettings, values, "build-pairs")
    click.echo(act_data_builders.build_pairs(out or new_output("pairs"), settings).folder)
