"""A predicted action beside the expert's, and the metrics that compare the two."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from act.data.records import Episode, normalise
from act.data.tool_calls import parse_calls
from act.evaluation.summary import UNANSWERED, Outcome


@dataclass(frozen=True)
class Prediction:
    """`action` is None for a reply that named none."""

    episode: Episode
    step: int
    action: str | None

    def outcomes(self) -> Iterator[Outcome]:
        episode = self.episode
        unlisted = not (episode.tools or episode.steps[self.step].admissible)
        for metric, value in self._values().items():
            yield Outcome(
                *(metric, episode.id, episode.task, float(value), self.step),
                group=episode.group,
                flag=UNANSWERED if self.action is None else "",
                unlisted=float(unlisted and metric == "action_accuracy"),
            )

    def row(self) -> dict[str, Any]:
        taken = self.episode.steps[self.step]
        place = {"episode_id": self.episode.id, "step": self.step, "goal": self.episode.goal}
        texts = {"observation": taken.observation, "expert": taken.action, "predicted": self.action}
        return place | texts | self._values()

    def _values(self) -> dict[str, float]:
        expert, own = normalise(self.episode.steps[self.step].action), normalise(self.action or "")
        values: dict[str, float] = {"action_accuracy": own == expert}
        if self.episode.tools is None:
            return values
        wanted, made = parse_calls(expert), parse_calls(own)
        values["call_or_speak_accuracy"] = bool(own) and bool(made) == bool(wanted)
        if wanted:
            names = [[name for name, _ in calls] for calls in (wanted, made or [])]
            values["tool_name_accuracy"] = names[0] == names[1]
            right, given = _arguments(expert), _arguments(own)
            most = max(len(right), len(given))
            values["argument_accuracy"] = len(right & given) / most if most else own == expert
        return values


def _arguments(action: str) -> set[tuple[str, str, str]]:
    calls = parse_calls(action) or ()
    return {(name, key, repr(value)) for name, given in calls for key, value in given.items()}
