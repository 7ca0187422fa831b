"""`act settings`"""

import json
from typing import Any

import click

from act.errors import InputError
from act.methods import STAGES
from act_cli.commands.options import ChoiceOrImport

COMMANDS = ("build-pairs", "build-questions", "eval")


def default_settings(name: str) -> dict[str, tuple[Any, Any]]:
    """Each setting of a stage or command, with its defaults for a large and a small model.

    A setting that must be given has `...` for both.
    """
    from act.methods import eval_settings, method_for
    from act_data_builders import PairSettings, QuestionSettings

    if name in STAGES or ":" in name:
        blank = method_for(name).settings.model_construct()
        large, small = (blank.suited(weights).model_dump() for weights in (10**10, 1))
        fields = type(blank).model_fields
    elif name in COMMANDS:
        fields = (PairSettings, QuestionSettings, eval_settings())[
            COMMANDS.index(name)
        ].model_fields
        large = small = {k: one.get_default(call_default_factory=True) for k, one in fields.items()}
    else:
        raise InputError(
            f"{name!r} has no settings. Use one of: {', '.join([*STAGES, *COMMANDS])}."
        )
    return {
        key: (..., ...) if fields[key].is_required() else (large[key], small[key])
        for key in sorted(fields)
    }


@click.command()
@click.argument("name", metavar="STAGE", type=ChoiceOrImport([*STAGES, *COMMANDS]))
def settings(name: str) -> None:
    """List what --set can change, with the defaults, as TOML.

    STAGE is one of `act train`, or build-pairs, build-questions or eval.

    \b
    Example:
      act settings critic
    """
    for key, (large, small) in default_settings(name).items():
        if isinstance(large, bool | int | float | str | list | tuple):
            note = f"  # under a billion parameters, {json.dumps(small)}" * (small != large)
            click.echo(f"{key} = {json.dumps(large)}{note}")
        else:
            click.echo(f"# {key} {'must be given' if large is ... else 'is unset'}")
