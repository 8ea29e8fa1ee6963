"""Thread counts and session options that slow a model down.

Finds: `one_thread` reports layers that are faster on one thread. `thread_count` reports whole calls
that are faster with fewer threads, unless a program's calls overlap. `session_options` reports a
program that turns off the runtime's defaults. Each needs an experiment that saves 3% of a call.
Why it is slow: Splitting a small kernel among threads costs more than it gains, and the defaults
suit most models.
Example: A tiny model on 16 threads, or a script that sets `enable_cpu_mem_arena = False`.
"""

from onnxprof.profiler.diagnostic import ExperimentDiagnostic

DIAGNOSTICS = [
    ExperimentDiagnostic(
        "one_thread",
        "Sharing the work among threads slows down {layers} ({detail})",
        "Try --threads 1 on the whole model.",
    ),
    ExperimentDiagnostic(
        "thread_count",
        "The session has more threads than its calls can use on this machine",
        "Set intra_op_num_threads to the lower count.",
        fix="--threads",
    ),
    ExperimentDiagnostic(
        "session_options",
        "The program turns off session options that are on in ONNX Runtime's default settings: "
        "{detail}",
        "Remove the code that changes them.",
        fix="--session-option",
    ),
]
