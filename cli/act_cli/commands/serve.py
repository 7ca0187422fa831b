"""`act serve`"""

from pathlib import Path
from typing import Any

import click

from act_cli.commands.options import PATH, gather, setting_options


@click.command()
@click.argument("run", type=PATH)
@click.option("--port", type=int, metavar="N", help="[default: 8400]")
@click.option("--host", metavar="ADDRESS", help="[default: 127.0.0.1]")
@setting_options
def serve(run: Path, **options: Any) -> None:
    """Offer a critic run over HTTP.

    POST /score takes {"messages", "action", "tools", "system"} as JSON, of at most 1 MiB, and
    returns {"mistake", "flagged", "at_chance"}. To serve an agent, use `act export` and an
    inference server.

    \b
    Example:
      act serve runs/critic --port 8400
    """
    from act_cli.guard import critic_server

    with critic_server(run, settings=gather(**options)) as server:
        click.echo(f"http://{server.server_address[0]!s}:{server.server_port}/score")
        server.serve_forever()
