"""The critic stage's settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from act.config.settings import TrainSettings
from act.config.stages import WithoutSampling
from act.judges import check_judge_name, judge_for
from act.judges.reasoned import ReasonedJudge
from act.training.mirroring import MirrorSettings
from act.training.refinement import RefinementSettings

_OF_THE_WARM_START = ("warm_start_steps", "warm_start_learning_rate")


class CriticSettings(RefinementSettings, MirrorSettings):
    judge: Annotated[str, AfterValidator(check_judge_name)] = "reasoned"
    """`reasoned` samples a thought and a choice. `direct` scores both choices, and samples
    nothing. `pointwise` says of one action whether it is right. `package.module:JUDGE` is
    your own."""
    format_steps: NonNegativeInt | None = Field(None, le=1_000_000)
    """Supervised steps that teach the reply format first. Unset, there are 8 if needed."""

    rationales: Literal["none", "mirrored", "simulator", "teacher"] = "none"
    """Where the thoughts come from that the reasoned judge learns by SFT before GRPO. `mirrored`
    has it quote the value that tells a mirrored pair's actions apart. `simulator` has it foresee
    what each candidate really leads to, and recall whether it was tried before. `teacher` has a
    model explain each pair."""
    warm_start_steps: PositiveInt | None = Field(None, le=10**8)
    """How many steps train on the rationales. Unset, it is one pass over the pairs."""
    warm_start_learning_rate: PositiveFloat = 1e-4
    """The peak learning rate of those steps."""

    @property
    def samples(self) -> bool:
        """Whether the judge is trained on replies that it samples."""
        return isinstance(judge_for(self.judge), ReasonedJudge)

    @property
    def asks_teacher(self) -> bool:
        return super().asks_teacher or self.rationales == "teacher"

    @model_validator(mode="after")
    def _only_reasoning_samples(self) -> Self:
        if not self.samples:
            shared = {"judge", "mirror", *WithoutSampling.model_fields}
            sampling = [name for name in CriticSettings.model_fields if name not in shared]
            self.require_defaults(sampling, f"on the {self.judge} judge. Add --judge reasoned")
        elif self.rationales == "none":
            self.require_defaults(_OF_THE_WARM_START, "without rationales")
        else:
            self.require_defaults(["format_steps"], "with rationales. Set warm_start_steps")
        return self

    def suited(self, parameters: int) -> Self:
        fitted = super().suited(parameters)
        unread = {name: getattr(self, name) for name in _OF_THE_WARM_START}
        return fitted.model_copy(update=unread) if self.rationales == "none" else fitted

    def _defaults(self, small: bool) -> dict[str, Any]:
        if not self.samples:
            return TrainSettings._defaults(self, small)
        return super()._defaults(small) | ({"warm_start_learning_rate": 7e-4} if small else {})
