"""Decides which values to fill each generated input with."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from onnxprof.errors import InputError
from onnxprof.graph.graph import Graph
from onnxprof.inputs.declared import (
    Declared,
    compared_with,
    feeds_scales,
    generation_setting,
    table_rows,
)
from onnxprof.inputs.dimensions import STATE_INPUT
from onnxprof.inputs.workload import Fill, Guess, arranged
from onnxprof.text import named

# A height and a width, or a depth too.
MAX_SIZE_ELEMENTS = 3
# For an operator that generates text by itself.
NEW_TOKENS, BEAMS = 32, 4
# Values that decide the amount of work are kept small. Large ones make a speech model, for example,
# draw out every sound.
MILD = Fill("normal", "random normal, times 0.1", (0.1,))


def constant(value: Any, why: str = "") -> Fill:
    return Fill("constant", f"{value}{why and f' ({why})'}", (value,))


@dataclass(frozen=True)
class InputFacts:
    """What is known about a model input, such as its size, for guessing values to fill it with."""

    # The input's elements for one sample, the call's sequence length, and its cache's length.
    elements: int
    length: int
    past: int
    # An operator whose amount of work the input's values decide, if there is one.
    steers: str


def guess_fill(declared: Declared, graph: Graph, facts: InputFacts, guess: Guess) -> Fill:
    name, kind, past = declared.name, declared.dtype.kind, facts.past
    called = partial(named, name)
    if declared.keys:
        return Fill("map", "a map with keys that the model knows")
    if kind == "O":
        return Fill("words", "words")
    if setting := generation_setting(graph, name):
        usual = {"max_length": min(facts.length, Guess.sequence) + NEW_TOKENS, "num_beams": BEAMS}
        return constant(usual.get(setting, 1), f"the search's {setting}")
    sized = facts.steers == "Resize" or (facts.steers and called("sizes?|shapes?|height|width|hw"))
    if sized and guess.size_value and kind != "b" and facts.elements <= MAX_SIZE_ELEMENTS:
        if not called("batch|scales?|factors?|ratios?") and not feeds_scales(graph, name):
            return constant(guess.size_value, "a size")
        if kind == "f":
            return constant(1.0)
    if called("(attention|attn|input)?masks?") and not called("padding_masks?"):
        return constant(1, "a mask")
    if kind == "b":
        if called("cache"):
            return constant(past > 0, "whether there is a cache")
        return constant(bool(guess.unknown_integer) and not called("padding_masks?"))
    if kind == "f":
        if called("scales?|speeds?|temperatures?|ratios?"):
            return constant(1.0)
        if called(STATE_INPUT) and not called("hidden_states?"):
            return Fill("state", "0 (a starting state)")
        return MILD if facts.steers else Fill("normal", "random normal", (1.0,))
    if called("token_types?|segments?"):
        return constant(0, "one segment")
    if called("positions?"):
        return Fill("positions", f"positions from {past}", (past,))
    if rows := table_rows(graph, name):
        rows = min(rows, np.iinfo(declared.dtype).max)
        return Fill("below", f"random below {rows} (the table it indexes)", (rows,))
    if facts.elements == 1 and (value := compared_with(graph, name)) is not None:
        return constant(value, "what the model compares it with")
    if called(r"^sr$|sampl[a-z]*_?rate"):
        return constant(guess.sample_rate, "a sample rate")
    if called(r"(seq)?len(gth)?s?$|^len(gth)?s?"):
        return constant(past if called("past") else facts.length, "a length")
    if declared.dtype.itemsize == 1:
        top = np.iinfo(declared.dtype).max + 1
        return Fill("below", f"random below {top}", (top,))
    return constant(guess.unknown_integer)


def given_fill(declared: Declared, values: tuple[Any, ...], shape: list[int]) -> Fill:
    """Parse the user's `--value` for an input, and check that it fits the type and the shape."""
    dtype = declared.dtype
    if declared.keys:
        raise InputError(f"{declared.name} is a map, which --value cannot set. Use onnxprof run.")
    try:
        typed = tuple(_parse(value, dtype) for value in values)
        np.broadcast_to(arranged(typed, dtype, shape), shape)
    except (ValueError, KeyError, OverflowError) as error:
        raise InputError(
            f"--value {declared.name}={','.join(map(str, values))} does not fit that input, "
            f"which is {dtype} with shape {shape}. Give one such value, or one for each element."
        ) from error
    return Fill("constant", f"{','.join(map(str, typed))} (given)", typed)


def _parse(value: Any, dtype: np.dtype[Any]) -> Any:
    text = str(value).strip()
    if dtype.kind == "b":
        return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
    return {"f": float, "O": str}.get(dtype.kind, int)(text)
