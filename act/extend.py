"""The public types for a method or a reward of your own. Importing them imports PyTorch."""

from act.config.settings import TrainSettings
from act.data.questions.question import Question
from act.data.records import Episode, Pair
from act.inference.protocol import Sample
from act.models.tree import Continuation
from act.rewards.custom import Completion
from act.training.example import Example
from act.training.losses import sft_examples
from act.training.method import (
    Method,
    TrainContext,
    Trajectory,
    plan_pairs,
    plan_questions,
    plan_states,
    plan_tasks,
)
from act.training.stage import Stateless, Update

__all__ = [
    "Completion",
    "Continuation",
    "Episode",
    "Example",
    "Method",
    "Pair",
    "Question",
    "Sample",
    "Stateless",
    "TrainContext",
    "TrainSettings",
    "Trajectory",
    "Update",
    "plan_pairs",
    "plan_questions",
    "plan_states",
    "plan_tasks",
    "sft_examples",
]
