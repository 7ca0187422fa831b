"""Lets a stage check on `dev` that its method can work, before it trains for long."""

from typing import Annotated, Protocol, runtime_checkable

from pydantic import NonNegativeInt

from act.config import Mark, Settings


class PreconditionSettings(Settings):
    precondition_items: Annotated[NonNegativeInt, Mark.MAY_CHANGE] = 32
    """How many `dev` states or questions are used to check that the method can work. The stage
    stops if it cannot. With 0, nothing is checked."""


@runtime_checkable
class Preconditioned(Protocol):
    def unmet_precondition(self, step: int, items: int) -> str | None:
        """Returns why training from `step` on would be in vain, with the remedy, or else None."""
