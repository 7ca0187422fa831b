"""Turns expert episodes into pairs of actions, and single-turn tasks into questions."""

from act_data_builders.audit import inspect_pairs
from act_data_builders.build import build_pairs
from act_data_builders.questions import QuestionSettings, build_questions
from act_data_builders.settings import PairSettings

__all__ = ["PairSettings", "QuestionSettings", "build_pairs", "build_questions", "inspect_pairs"]
