"""ScienceWorld (Wang et al., 2022), on the simulator in the `scienceworld` package."""

from act.envs.scienceworld.env import ScienceWorld, ScienceWorldOptions

__all__ = ["ScienceWorld", "ScienceWorldOptions"]
