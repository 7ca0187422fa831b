"""`act build-questions`"""

from pathlib import Path
from typing import Any

import click

from act_cli.commands.options import PATH, gather, setting_options


@click.command("build-questions")
@click.option(
    "--from",
    "sources",
    multiple=True,
    metavar="FILE",
    help="Questions with their answers: a file or a Hub data set. May be repeated.",
)
@click.option("--test", multiple=True, metavar="FILE", help="The `id` split.  [default: a tenth]")
@click.option(
    "--generate", type=click.Choice(["sorting", "numbers"]), help="Make up questions instead."
)
@click.option(
    "--checker",
    metavar="NAME",
    help="math, choice, exact, rouge, edit or package.module:function.  [default: math]",
)
@click.option("--out", type=PATH, metavar="DIR", help="A new folder.  [default: runs/questions]")
@setting_options
def build_questions(
    out: Path | None, sources: tuple[str, ...], test: tuple[str, ...], **options: Any
) -> None:
    """Split single-turn tasks for critique-grpo, rl4f or nlac.

    \b
    Example:
      act build-questions --from train.jsonl --test test.jsonl
      act build-questions --from faq.csv --checker rouge --set columns.answer=Reply
    """
    import act_data_builders
    from act_cli.workspace import new_output

    settings = gather(**options, sources=list(sources) or None, test=list(test) or None)
    click.echo(act_data_builders.build_questions(out or new_output("questions"), settings).folder)
