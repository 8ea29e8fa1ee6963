"""Session options that slow a model down."""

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
        "Set intra_op_num_threads.",
        fix="--threads",
    ),
    ExperimentDiagnostic(
        "session_options",
        "The program turns off what the runtime does by default: {detail}",
        "Leave those options as they are.",
        fix="--session-option",
    ),
]
