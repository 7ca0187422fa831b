"""`act preview`"""

from itertools import islice
from pathlib import Path
from typing import Any

import click

from act.judges import JUDGES
from act.methods import STAGES
from act_cli.commands.options import PATH, ChoiceOrImport, gather, setting_options

_SHOWN = 3


@click.command()
@click.option("--stage", default="imitation", show_default=True, type=ChoiceOrImport(list(STAGES)))
@click.option("--data", type=PATH, metavar="DIR", help="Pairs.  [default: the latest]")
@click.option("--model", metavar="MODEL", help="A model or a run.  [default: the quickstart's]")
@click.option("--judge", type=ChoiceOrImport(JUDGES), help="As in `act train`.")
@click.option(
    "--rows",
    type=click.IntRange(min=1),
    metavar="N",
    help=f"How many examples to show.  [default: {_SHOWN}, or all with --json]",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@setting_options
def preview(
    stage: str,
    data: Path | None,
    model: str | None,
    rows: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Show the exact text that a stage would train on.

    Only the part between ⟦ and ⟧ is learnt. No weights are loaded.

    \b
    Example:
      act preview --model Qwen/Qwen3-8B --set think=true
    """
    import act
    from act.runtime.console import printable
    from act_cli.tables import print_json
    from act_cli.workspace import latest_data

    found = act.preview(stage, data or latest_data(), model=model, settings=gather(**options))
    if as_json:
        print_json(list(islice(found, rows)))
        return
    for row in islice(found, rows or _SHOWN):
        title = f"--- {row['episode_id']}, step {row['step']} ---"
        click.echo(printable(f"{title}\n{row['prompt']}⟦{row['reply']}⟧\n"))
