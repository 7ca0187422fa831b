"""`act train`"""

from pathlib import Path
from typing import Any

import click

from act.errors import InputError
from act.judges import JUDGES
from act.methods import STAGES, method_for
from act_cli.commands.options import PATH, ChoiceOrImport, gather, setting_options


@click.command()
@click.option(
    "--stage",
    required=True,
    type=ChoiceOrImport(list(STAGES)),
    help="Or package.module:METHOD, for a method of your own.",
)
@click.option("--data", type=PATH, metavar="DIR", help="Pairs or questions.  [default: the latest]")
@click.option("--model", metavar="MODEL", help="Start from this Hugging Face name or folder.")
@click.option("--init", type=PATH, metavar="RUN", help="Start from this run's model.")
@click.option(
    "--judge",
    type=ChoiceOrImport(JUDGES),
    help="How the critic judges, or package.module:JUDGE for a judge of your own.  "
    "[default: reasoned for a model that you name, else direct]",
)
@click.option("--steps", type=int, metavar="N", help="Train for N steps, not for whole epochs.")
@click.option("--checkpoint-every", type=int, metavar="N", help="0 is never.  [default: 50]")
@click.option("--out", type=PATH, metavar="RUN", help="A new folder.  [default: runs/STAGE]")
@click.option("--resume", is_flag=True, help="Continue --out, or the latest unfinished run.")
@click.option(
    "--dry-run", is_flag=True, help="Take a few steps, and print what the run would cost."
)
@setting_options
def train(
    stage: str,
    data: Path | None,
    model: str | None,
    init: Path | None,
    out: Path | None,
    resume: bool,
    dry_run: bool,
    **options: Any,
) -> None:
    """Train one stage into a run folder.

    Without --model or --init, the critic starts from the quickstart's model, and imitation from
    the latest critic run.

    \b
    Example:
      act train --stage critic --model Qwen/Qwen3-8B --set learning_rate=1e-5
    """
    import act
    from act.data.runs import Run, kind_of
    from act.runtime.console import notice
    from act_cli.tables import print_estimate
    from act_cli.workspace import latest_data, latest_run, new_output

    settings = gather(**options)
    if dry_run and (resume or (model and init)):
        raise InputError("--dry-run estimates a new run, from --model or --init. Remove the rest.")
    if model is not None and init is None and kind_of(model) == "run":
        init, model = Path(model), None
    # A command that names its model and its folder also serves as the first launch.
    if resume and not (out and (model or init) and kind_of(out) != "run"):
        run = Run.open(out) if out else latest_run(stage, finished=False)
        if run is None:
            raise InputError(f"No unfinished {stage} run under runs/. Name one with --out.")
        data, out = data or run.data, run.folder
    elif stage == "imitation" and model is None and init is None:
        critic = latest_run("critic")
        if critic is None:
            notice("No finished critic run under runs/, so imitation starts from the base model.")
        else:
            init = critic.folder
    data = data or (Run.open(init).data if init else latest_data(method_for(stage).kinds))
    if dry_run:
        print_estimate(act.dry_run(stage, data, model=init or model, settings=settings))
        return
    out = out or new_output(stage.partition(":")[0])
    click.echo(
        act.train(stage, data, out, model=model, init=init, settings=settings, resume=resume)
    )
