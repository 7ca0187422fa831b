"""Episodes from a user's own logs."""

from act_data_builders.logs.collect import Logs, read_logs

__all__ = ["Logs", "read_logs"]
