"""A decoder that is called without a key-value cache.

Finds: A program that feeds a growing text again and again, if an experiment with only the last
position saves 3% of a call.
Why it is slow: Every call computes all the earlier positions again.
Example: A generation loop that appends each new token to `input_ids` and feeds them all.
"""

from onnxprof.profiler.diagnostic import ExperimentDiagnostic

DIAGNOSTICS = [
    ExperimentDiagnostic(
        "repeated_prefix",
        "Its calls feed {detail} again from the start each time that it has grown",
        "Keep the model's keys and values, and feed only what is new. Attending to those will "
        "take back some of the gain.",
    ),
]
