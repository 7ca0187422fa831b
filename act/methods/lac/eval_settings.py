"""The settings of `act eval --agent lac`."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from act.config import Mark
from act.config.evaluation import EvalSettings

_ALPHAS = (0.1, 0.5, 1.0, 2.0, 5.0, 10.0)


class LacEvalSettings(EvalSettings):
    alpha: Annotated[NonNegativeFloat | tuple[NonNegativeFloat, ...] | None, Mark.NAMES_ARM] = None
    """How strongly LAC's critic counts against the policy. Given a list, act picks the value with
    the best next-action accuracy on `dev`. Unset, the list is 0.1, 0.5, 1, 2, 5 and 10."""
    dev_episodes: PositiveInt = 32
    """How many `dev` episodes `alpha` is chosen on."""
    prior: Annotated[bool, Mark.NAMES_ARM] = True
    """If false, LAC ignores the policy's probabilities, and its critic decides alone."""
    min_p: Annotated[float, Mark.NAMES_ARM] = Field(0.0, ge=0, le=1)
    """LAC leaves out a candidate whose probability is under this share of the likeliest one's. Its
    critic is then not asked where the policy is sure."""
    reflection: Annotated[bool, Mark.NAMES_ARM, Mark.FROM_CRITIC] = True
    """LAC's critic writes a reflection before each verdict."""
    imagined_steps: Annotated[NonNegativeInt, Mark.NAMES_ARM, Mark.FROM_CRITIC] = Field(4, le=1000)
    """How many steps LAC's critic may imagine after a candidate."""
    max_imagined_tokens: PositiveInt = 128
    """The longest line that LAC's critic may write. Lines that are cut are counted."""

    @model_validator(mode="after")
    def _lac_reads_them(self) -> Self:
        if self.agent != "lac":
            own = "alpha", "prior", "min_p", "max_imagined_tokens"
            self.require_defaults(own, "without --agent lac")
        if not self.alphas or not (self.prior or any(self.alphas)):
            raise ValueError("nothing is left to choose by. Give alpha above 0")
        return self

    @property
    def alphas(self) -> tuple[float, ...]:
        """The values of α to choose among. Without a prior, every α picks the same action."""
        if self.alpha is None:
            return _ALPHAS if self.prior else (1.0,)
        return self.alpha if isinstance(self.alpha, tuple) else (self.alpha,)


SETTINGS = LacEvalSettings
