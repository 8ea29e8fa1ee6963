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
        "Each time {detail} grows, the program feeds all of it to the model again",
        "Use a key-value cache, and feed only the new positions. The gain will be smaller than "
        "this, because attention must still read the cache.",
    ),
]
