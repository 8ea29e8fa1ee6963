"""Computes the speed of a generation. Like latency, each figure is a median over the rounds."""

import statistics

import numpy as np

from onnxprof.results.measurement import Measurement


def first_token_ms(measurement: Measurement) -> float | None:
    times_ms = [turn.steps_ms[0] for turn in measurement.turns if turn.steps_ms]
    return statistics.median(times_ms) if times_ms else None


def tokens_per_s(measurement: Measurement) -> float | None:
    """Return the tokens per second of the whole batch, leaving out the first token."""
    later = [turn.steps_ms[1:] for turn in measurement.turns if turn.steps_ms[1:]]
    rates = [(measurement.case.batch or 1) * 1e3 / statistics.fmean(steps) for steps in later]
    return statistics.median(rates) if rates else None


def step_rows(measurement: Measurement) -> list[dict[str, float]]:
    """Return a row for each step. Its `context` is the number of tokens that it attends to."""
    if not (generation := measurement.generation) or not measurement.turns:
        return []
    times_ms = np.median([turn.steps_ms for turn in measurement.turns], axis=0)
    start = generation.prompt_tokens
    return [
        {"step": step + 1, "context": start + step, "latency_ms": ms, "token": token}
        for step, (ms, token) in enumerate(zip(times_ms.tolist(), generation.tokens, strict=True))
    ]
