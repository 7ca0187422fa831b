"""`act report`"""

from pathlib import Path

import click

from act_cli.commands.options import PATH


@click.command()
@click.argument("paths", metavar="PATH...", type=PATH, nargs=-1, required=True)
@click.option(
    "--out",
    type=PATH,
    metavar="FILE",
    help="An .html, .md or .csv file.  [default: report.html in the first PATH]",
)
def report(paths: tuple[Path, ...], out: Path | None) -> None:
    """Write results as one self-contained page.

    PATH is a study, a run or an evaluation. Runs and evaluations are compared with the first.

    \b
    Example:
      act report runs/imitation runs/critic+imitation --out report.html
    """
    import act

    click.echo(act.report(paths, out))
