"""Decides what to fill each input with."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from onnxprof.errors import InputError
from onnxprof.model.graph import Graph
from onnxprof.prepare.declared import Declared, compared_with, table_rows
from onnxprof.prepare.dimensions import STATE_INPUT

Array = np.ndarray[Any, Any]
WORDS = ("the", "quick", "model", "runs", "on", "Monday", "and", "every", "layer", "counts")
SAMPLE_RATE = 16_000


@dataclass(frozen=True)
class Fill:
    kind: Literal["normal", "below", "positions", "words", "constant", "state"]
    description: str
    values: tuple[Any, ...] = ()


# Values that steer the work are kept mild: at full scale, a speech model drew out every sound.
MILD = Fill("normal", "random normal, times 0.1", (0.1,))


def constant(value: Any, why: str = "") -> Fill:
    return Fill("constant", f"{value}{why and f' ({why})'}", (value,))


def guess_fill(
    each: Declared, graph: Graph, elements: int, length: int, past: int, unknown: int
) -> Fill:
    """`elements` is for one sample. `unknown` is the value of an integer that nothing explains."""

    def named(pattern: str) -> bool:
        return bool(re.search(pattern, each.name, re.IGNORECASE))

    kind = each.dtype.kind
    if kind == "O":
        return Fill("words", "words")
    if named("mask") and not named("padding_mask"):
        return constant(1, "a mask")
    if kind == "b":
        if named("cache"):
            return constant(past > 0, "whether there is a cache")
        return constant(bool(unknown) and not named("padding_mask"))
    if kind == "f":
        if named("scale|speed|temperature|ratio"):
            return constant(1.0)
        if STATE_INPUT.search(each.name) and not named("hidden_state"):
            return Fill("state", "0 (a starting state)")
        return Fill("normal", "random normal", (1.0,))
    if named("token_type|segment"):
        return constant(0, "one segment")
    if named("position"):
        return Fill("positions", f"positions from {past}", (past,))
    if rows := table_rows(graph, each.name):
        rows = min(rows, np.iinfo(each.dtype).max)
        return Fill("below", f"random below {rows} (the table it indexes)", (rows,))
    if elements == 1 and (value := compared_with(graph, each.name)) is not None:
        return constant(value, "what the model compares it with")
    if named(r"^sr$|sampl\w*_?rate"):
        return constant(SAMPLE_RATE, "a sample rate")
    if named(r"len(gth)?s?$|^len"):
        return constant(past if named("past") else length, "a length")
    if each.dtype.itemsize == 1:
        top = np.iinfo(each.dtype).max + 1
        return Fill("below", f"random below {top}", (top,))
    return constant(unknown)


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
