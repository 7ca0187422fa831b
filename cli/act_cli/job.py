"""The process in which `act run --jobs` does one job of a study."""

import json
import sys
from pathlib import Path

import click

from act.recipes import Recipe
from act_cli.main import cli, main
from act_cli.study.plan import plan_jobs


@click.command()
def _job() -> None:
    recipe, out, name = json.load(sys.stdin)
    plan_jobs(Recipe.model_validate(recipe), Path(out)).jobs[name].work()


if __name__ == "__main__":
    # As a subcommand, it gets the command's handling of errors and signals.
    cli.add_command(_job, "job")
    sys.argv.append("job")
    main()
