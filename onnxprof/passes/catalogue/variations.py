"""Causes that only an experiment shows, and for which no changed model is the cure."""

from onnxprof.passes.base import Match, Rule


def _shown_by(key: str, cause: str, experiment: str, advice: str, **more: bool) -> Rule:
    return Rule(key, lambda _: Match([]), cause, advice, experiment=experiment, **more)  # type: ignore[arg-type]


RULES = [
    _shown_by(
        "weight_values",
        "The values of the weights are what slows down {layers} ({detail})",
        "with fresh weights of the same shape",
        "Look for weights that are tiny, infinite or NaN.",
        lifted=True,
    ),
    _shown_by(
        "input_values",
        "The values of the inputs are what slows down {layers} ({detail})",
        "with fresh inputs of the same shape",
        "Look for inputs that are tiny or huge, or that the work depends on.",
        lifted=True,
    ),
    _shown_by(
        "awkward_sizes",
        "The runtime has a slow kernel for {layers} at these sizes",
        "with larger sizes ({detail})",
        "Choose or pad to such sizes.",
        lifted=True,
    ),
    _shown_by(
        "one_thread",
        "Sharing the work among threads slows down {layers} ({detail})",
        "on one thread",
        "Try --threads 1 on the whole model.",
        lifted=True,
    ),
    _shown_by(
        "thread_count",
        "The session has more threads than its calls can use on this machine",
        "with {detail}",
        "Set intra_op_num_threads.",
        tuned=True,
    ),
    # A program may hold its threads back on purpose, so this is a note and no finding.
    _shown_by("more_threads", "", "with {detail}", ""),
    _shown_by(
        "session_options",
        "The program turns off what the runtime does by default: {detail}",
        "with the defaults",
        "Leave those options as they are.",
        tuned=True,
    ),
    _shown_by(
        "unsorted_batches",
        "Its batches mix short rows with long ones, so {detail} of their positions are padding",
        "with the same rows sorted by length",
        "Sort by length before batching.",
    ),
    _shown_by(
        "repeated_prefix",
        "Its calls feed {detail} again from the start each time that it has grown",
        "with only the last position",
        "Keep the model's keys and values, and feed only what is new. Attending to those will "
        "take back some of the gain.",
    ),
    _shown_by(
        "small_batches",
        "Its batches of {detail} are too small to keep the runtime busy",
        "with several calls' rows in one batch",
        "Use a larger batch.",
    ),
]
