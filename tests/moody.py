"""A user's checker that fails in every way."""

import os
import time


def check(question, reference, reply):
    if reply == "hang":
        time.sleep(60)
    if reply == "die":
        os._exit(1)
    return {"right": True, "half": 0.5, "huge": 7}[reply]
