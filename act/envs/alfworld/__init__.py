"""ALFWorld (Shridhar et al., 2021), on a native engine or on the official one."""

from act.envs.alfworld.env import AlfWorld, AlfWorldOptions
from act.envs.alfworld.grammar import translate_action, translate_episode

__all__ = ["AlfWorld", "AlfWorldOptions", "translate_action", "translate_episode"]
