"""`act doctor`"""

from typing import Any

import click

from act_cli.commands.options import gather, setting_options


@click.command()
@click.option("--env", metavar="ENV", help="Check only that this environment conforms.")
@setting_options
def doctor(**options: Any) -> None:
    """Check Java, the simulators, their data, the GPU and the kernel.

    Exits with 1 on a fault, and with 0 if only optional parts are missing.

    \b
    Example:
      act doctor --env examples.safe:Safe
    """
    from act.config import validate
    from act.runtime.console import printable
    from act_cli.checkup import DoctorSettings, diagnose

    faulty = False
    for found in diagnose(validate(DoctorSettings, gather(**options), "doctor")):
        click.echo(printable(f"{found.status:8}{found.part}: {found.detail}"))
        faulty |= found.status == "fault"
    if faulty:
        raise click.exceptions.Exit(1)
