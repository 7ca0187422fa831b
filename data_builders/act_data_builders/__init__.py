"""Turns expert episodes into pairs of actions."""

from act_data_builders.audit import inspect_pairs
from act_data_builders.build import build_pairs
from act_data_builders.settings import PairSettings

__all__ = ["PairSettings", "build_pairs", "inspect_pairs"]
