"""Runs one of the reported programs for three seconds: NAME FOLDER [fixed]."""

import sys
import time
from pathlib import Path

sys.path[:0] = map(str, Path(__file__).resolve().parents[1:3])
import reported_programs  # noqa: F401
from slow_work import PROGRAMS

*versions, feed = PROGRAMS[sys.argv[1]](Path(sys.argv[2]))
end = time.perf_counter() + 3
while time.perf_counter() < end:
    versions["fixed" in sys.argv](feed)
