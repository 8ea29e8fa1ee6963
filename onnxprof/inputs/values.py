"""Decides what to fill each input with."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from onnxprof.errors import InputError
from onnxprof.graph.graph import Graph
from onnxprof.inputs.declared import Declared, compared_with, feeds_scales, table_rows
from onnxprof.inputs.dimensions import STATE_INPUT
from onnxprof.text import named

Array = np.ndarray[Any, Any]
WORDS = ("the", "quick", "model", "runs", "on", "Monday", "and", "every", "layer", "counts")
SAMPLE_RATE = 16_000
# A height and a width, or a depth too.
MAX_SIZE_ELEMENTS = 3


@dataclass(frozen=True)
class Fill:
    kind: Literal["normal", "below", "positions", "words", "constant", "state"]
    description: str
    values: tuple[Any, ...] = ()


# Values that steer the work are kept mild: at full scale, a speech model drew out every sound.
MILD = Fill("normal", "random normal, times 0.1", (0.1,))


def constant(value: Any, why: str = "") -> Fill:
    return Fill("constant", f"{value}{why and f' ({why})'}", (value,))


@dataclass(frozen=True)
class Facts:
    """What is known about an input, and about the call that it is part of."""

    # For one sample.
    elements: int
    length: int
    past: int
    # An operator whose work its values decide, if there is one.
    steers: str


@dataclass(frozen=True)
class Choices:
    """The values to use where nothing settles them."""

    unknown_integer: int
    size: int | None
    sample_rate: int


def guess_fill(each: Declared, graph: Graph, facts: Facts, choices: Choices) -> Fill:
    def called(pattern: str) -> bool:
        return named(each.name, pattern)

    kind, past = each.dtype.kind, facts.past
    if kind == "O":
        return Fill("words", "words")
    sized = facts.steers == "Resize" or (facts.steers and called("sizes?|shapes?|height|width|hw"))
    if sized and choices.size and kind != "b" and facts.elements <= MAX_SIZE_ELEMENTS:
        if not called("batch|scales?|factors?|ratios?") and not feeds_scales(graph, each.name):
            return constant(choices.size, "a size")
        if kind == "f":
            return constant(1.0)
    if called("(attention|attn|input)?masks?") and not called("padding_masks?"):
        return constant(1, "a mask")
    if kind == "b":
        if called("cache"):
            return constant(past > 0, "whether there is a cache")
        return constant(bool(choices.unknown_integer) and not called("padding_masks?"))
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
    if rows := table_rows(graph, each.name):
        rows = min(rows, np.iinfo(each.dtype).max)
        return Fill("below", f"random below {rows} (the table it indexes)", (rows,))
    if facts.elements == 1 and (value := compared_with(graph, each.name)) is not None:
        return constant(value, "what the model compares it with")
    if called(r"^sr$|sampl[a-z]*_?rate"):
        return constant(choices.sample_rate, "a sample rate")
    if called(r"(seq)?len(gth)?s?$|^len(gth)?s?"):
        return constant(past if called("past") else facts.length, "a length")
    if each.dtype.itemsize == 1:
        top = np.iinfo(each.dtype).max + 1
        return Fill("below", f"random below {top}", (top,))
    return constant(choices.unknown_integer)


def given_fill(each: Declared, values: tuple[Any, ...], shape: list[int]) -> Fill:
    """The user's `--value`, which may still be text."""
    try:
        typed = tuple(_parse(value, each.dtype) for value in values)
        np.broadcast_to(_arranged(typed, each.dtype, shape), shape)
    except (ValueError, KeyError, OverflowError) as error:
        raise InputError(
            f"--value {each.name}={','.join(map(str, values))} does not fit that input, which is "
            f"{each.dtype} with shape {shape}. Give one such value, or one for each element."
        ) from error
    return Fill("constant", f"{','.join(map(str, typed))} (given)", typed)


def _parse(value: Any, dtype: np.dtype[Any]) -> Any:
    text = str(value).strip()
    if dtype.kind == "b":
        return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
    return {"f": float, "O": str}.get(dtype.kind, int)(text)


def _arranged(values: tuple[Any, ...], dtype: np.dtype[Any], shape: list[int]) -> Array:
    """Values in the shape of the trailing axes that they fill."""
    array = np.array(values, dtype)
    fitting = (shape[i:] for i in range(len(shape), -1, -1) if np.prod(shape[i:]) == array.size)
    return array.reshape(next(fitting, [-1]))


def generate(
    fill: Fill, dtype: np.dtype[Any], shape: list[int], random: np.random.Generator, distinct: bool
) -> Array:
    """With `distinct`, samples differ wherever they validly can."""
    array: Array
    if fill.kind == "normal" or (fill.kind == "state" and distinct):
        array = np.asarray(random.standard_normal(shape, np.float32))
        array *= fill.values[0] if fill.values else 1
    elif fill.kind == "state":
        array = np.zeros(shape, dtype)
    elif fill.kind == "below":
        array = random.integers(0, fill.values[0], shape, dtype)
    elif fill.kind == "words":
        array = random.choice(WORDS, shape)
    elif fill.kind == "positions" and shape:
        array = np.broadcast_to(fill.values[0] + np.arange(shape[-1]), shape)
    else:
        array = np.broadcast_to(_arranged(fill.values, dtype, shape), shape)
    return np.asarray(array, dtype, order="C")
