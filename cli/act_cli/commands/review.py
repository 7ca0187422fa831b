"""`act review`"""

from pathlib import Path
from typing import Any

import click

from act_cli.commands.options import PATH, gather, setting_options


@click.command()
@click.argument("log")
@click.option("--critic", type=PATH, required=True, metavar="RUN", help="A critic run.")
@click.option(
    "--false-alarm-rate",
    type=float,
    metavar="SHARE",
    help="The share of right actions that may be flagged.  [default: 0.05]",
)
@click.option("--json", "as_json", is_flag=True, help="Print every step as JSON, not a table.")
@click.option("--out", type=PATH, metavar="FILE.html", help="Also write a page to read them on.")
@setting_options
def review(log: str, critic: Path, as_json: bool, out: Path | None, **options: Any) -> None:
    """Rank a log's episodes and steps by the probability of a mistake.

    \b
    Example:
      act review today.jsonl --critic runs/critic --out review.html
    """
    from act.reporting.review import caveats, scored
    from act.runtime.console import printable
    from act_cli.guard import review_log
    from act_cli.tables import print_json, print_review

    rows = review_log(log, critic, settings=gather(**options), out=out)
    if as_json:
        print_json(rows)
        return
    print_review(scored(rows))
    for caveat in caveats(rows):
        click.echo(printable(caveat))
