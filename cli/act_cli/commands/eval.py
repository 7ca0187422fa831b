"""`act eval`"""

import re
from pathlib import Path
from typing import Any

import click

from act.errors import InputError
from act.methods import agents
from act_cli.commands.options import PATH, gather, setting_options


@click.command("eval")
@click.argument("target", metavar="[RUN | MODEL]", required=False)
@click.option("--ood", is_flag=True, help="Measure the held-out tasks, not the `id` split.")
@click.option("--env", metavar="ENV", help="The simulator.  [default: that of the pairs]")
@click.option("--data", type=PATH, metavar="DIR", help="Pairs or questions.  [default: the run's]")
@click.option("--episodes", type=int, metavar="N", help="[default: as many as the pairs have]")
@click.option("--agent", type=click.Choice(agents()), help="Who acts.  [default: policy]")
@click.option(
    "--decoding",
    type=click.Choice(["free", "valid"]),
    help="`valid` decodes among the environment's valid actions.  [default: free]",
)
@click.option("--critic", metavar="RUN", help="For an agent that reranks.  [default: the actor]")
@click.option(
    "--questions",
    metavar="FILE",
    help="Measure general reasoning instead: a GSM8K, MATH or multiple-choice file.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, not a table.")
@setting_options
def evaluate(
    target: str | None, ood: bool, data: Path | None, as_json: bool, **options: Any
) -> None:
    """Measure a run or a model; by default, the latest run.

    A critic run is measured on judging pairs, an agent on its next action and on live episodes,
    and a plain model on all three.

    \b
    Example:
      act eval runs/critic --ood
      act eval runs/imitation --decoding valid --set avoid_repeats=true
      act eval runs/imitation --agent judged --critic runs/critic
    """
    import act
    from act.data.runs import kind_of
    from act_cli.tables import print_json, print_results
    from act_cli.workspace import ROOT, latest_data, latest_run

    settings = gather(**options, split="ood" if ood else None)
    if target is None:
        run = latest_run()
        if run is None:
            raise InputError(
                "No finished run under runs/. Run `act train`, or name a run or model."
            )
        target = str(run.folder)
    out = None
    if kind_of(target) != "run":
        out = ROOT / "eval" / re.sub(r"\W+", "-", target).strip("-")
        if not settings.get("questions"):
            data = data or latest_data(("pairs", "questions"))
    rows = act.evaluate(target, data, settings=settings, out=out)
    (print_json if as_json else print_results)(rows)
