"""BabyAI's grid rooms, in text."""

from act.envs.babyai.env import BabyAi

__all__ = ["BabyAi"]
