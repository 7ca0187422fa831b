"""`act run`"""

from pathlib import Path
from typing import Any

import click

from act.errors import InputError
from act_cli.commands.options import PATH, gather, setting_options


@click.command()
@click.argument("recipe")
@click.option(
    "--out",
    type=PATH,
    metavar="DIR",
    help="A new folder, or a study to go on with.  [default: runs/RECIPE]",
)
@click.option("--env", metavar="ENV", help="Your environment, for a recipe that has no data.")
@click.option("--from", "sources", multiple=True, metavar="FILE", help="Your agent's logs.")
@click.option("--model", metavar="MODEL", help="The model, in place of the recipe's.")
@click.option("--dry-run", is_flag=True, help="Check the recipe and print its plan.")
@click.option(
    "--jobs",
    type=click.IntRange(min=1),
    default=1,
    show_default=True,
    metavar="N",
    help="Runs and evaluations to do at once, sharing the cores.",
)
@click.option(
    "--arm",
    "arms",
    multiple=True,
    metavar="NAME",
    help="Run only this arm and its controls. Repeat it for more.  [default: every arm]",
)
@setting_options
def run(
    recipe: str,
    out: Path | None,
    env: str | None,
    sources: tuple[str, ...],
    dry_run: bool,
    jobs: int,
    arms: tuple[str, ...],
    **options: Any,
) -> None:
    """Build pairs, train and evaluate every arm of a recipe, and write a report.

    RECIPE is a shipped name, such as quickstart, or a TOML file. Run again, it skips finished work.

    \b
    Example:
      act run quickstart --set stages.critic.steps=20
      act run alfworld-135m --arm imitation
      act run improve --env alfworld --set data.train_episodes=20
    """
    from act.evaluation.studies import read_summary
    from act.recipes import load_recipe
    from act.reporting import report
    from act.runtime.console import printable
    from act_cli.study import run_recipe
    from act_cli.study.plan import plan_recipe
    from act_cli.tables import print_comparison, print_differences, print_findings
    from act_cli.workspace import ROOT

    data = {key: value for key, value in (("env", env), ("sources", [*sources])) if value}
    if data and load_recipe(recipe).data.keys() & {"env", "sources", "generate"}:
        raise InputError(
            f"The recipe {recipe} has data of its own, so it takes no --env or --from. Use "
            "`act run improve`, or a copy of the recipe."
        )
    settings = gather(**options, data=data or None)
    out = out or ROOT / Path(recipe).stem
    if dry_run:
        for number, job in enumerate(plan_recipe(recipe, out, settings, arms).jobs.values(), 1):
            click.echo(printable(f"{number}. {job.description}"))
    else:
        print_comparison(run_recipe(recipe, out, settings=settings, jobs=jobs, arms=arms))
        print_differences(read_summary(out))
        print_findings(out)
        click.echo(printable(f"Report: {report(out)}"))
