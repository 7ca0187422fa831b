"""Faults in the simulators' processes."""

import os
import signal


def freeze(pid):
    """Waits until the child has stopped. On a busy machine it could otherwise still answer."""
    os.kill(pid, signal.SIGSTOP)
    os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOWAIT)
