"""A critic at work: on a finished log, and behind HTTP."""

from act_cli.guard.review import review_log
from act_cli.guard.server import critic_server

__all__ = ["critic_server", "review_log"]
