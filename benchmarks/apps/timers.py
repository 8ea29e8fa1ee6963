"""Timers of the kind that a user would put around a session, to check the recorder against."""

import atexit
import json
import os
import time
from pathlib import Path

totals = {}


def time_calls(name, session):
    run, own = session.run, totals.setdefault(name, {"calls": 0, "total_ms": 0.0})

    def timed(*args, **kwargs):
        start = time.perf_counter()
        result = run(*args, **kwargs)
        own["total_ms"] += (time.perf_counter() - start) * 1e3
        own["calls"] += 1
        return result

    session.run = timed


atexit.register(lambda: Path(os.environ["TIMERS"]).write_text(json.dumps(totals)))
