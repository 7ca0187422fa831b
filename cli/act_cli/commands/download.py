"""`act download`"""

from pathlib import Path

import click

from act_cli.commands.options import PATH


@click.command()
@click.argument("env", metavar="ENV", type=click.Choice(["alfworld"]))
@click.option(
    "--out", type=PATH, metavar="DIR", help="[default: ALFWORLD_DATA, or ~/.cache/alfworld]"
)
@click.option("--mirror", metavar="URL", help="A copy of ALFWorld's releases.  [default: GitHub]")
@click.option("--force", is_flag=True, help="Fetch the games again, and set the old ones aside.")
def download(env: str, out: Path | None, mirror: str | None, force: bool) -> None:
    """Fetch an environment's data, and print its folder. ENV is alfworld.

    \b
    Example:
      act download alfworld
    """
    from act.envs.alfworld import download as games
    from act.envs.alfworld.catalogue import data_root
    from act.runtime.console import notice

    root = games.download(out and out.absolute(), mirror or games.RELEASES, force)
    if root != data_root():
        notice(f"Set ALFWORLD_DATA to {root}, so that act finds the games.")
    click.echo(root)
