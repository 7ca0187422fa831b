"""`act export`"""

from pathlib import Path
from typing import Any

import click

from act_cli.commands.options import PATH, gather, setting_options


@click.command()
@click.argument("run", type=PATH)
@click.option("--out", type=PATH, required=True, metavar="DIR", help="A new folder.")
@click.option("--data", type=PATH, metavar="DIR", help="The run's pairs, if they have moved.")
@click.option(
    "--format",
    type=click.Choice(["merged", "adapter", "gguf"]),
    help="A whole model, the LoRA adapter alone, or a file for llama.cpp.  [default: merged]",
)
@setting_options
def export(run: Path, out: Path, data: Path | None, **options: Any) -> None:
    """Write a run as a model that transformers, vLLM or llama.cpp can serve.

    \b
    Example:
      act export runs/imitation --out my-agent --set dtype=bf16
    """
    import act

    click.echo(act.export(run, out, data=data, settings=gather(**options)))
