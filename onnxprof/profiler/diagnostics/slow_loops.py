"""A Loop that does more work than its steps need.

Finds: `batch_steps` reports a Loop or Scan whose steps do not need each other. `scan_outputs`
reports a Loop that appends to a list. Each needs an experiment that saves 3% of a call.
Why it is slow: Small steps cannot use large kernels, and appending copies all the earlier results.
Example: A scripted `for` loop over frames that collects its results with `torch.cat`.
"""

from onnxprof.profiler.diagnostic import ExperimentDiagnostic

DIAGNOSTICS = [
    ExperimentDiagnostic(
        "batch_steps",
        "The steps of {detail} run one after another, though none needs an earlier one",
        "Running them as one batch gives the same outputs, and needs more memory.",
        fix="batch_steps",
    ),
    ExperimentDiagnostic(
        "scan_outputs",
        "A Loop copies all that it has collected in every step, in {layers}",
        "Collecting them as scan outputs gives the same outputs.",
        fix="scan_outputs",
    ),
]
