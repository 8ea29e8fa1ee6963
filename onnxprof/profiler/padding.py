"""Measures how much of the user's batches is padding, from their attention masks."""

import numpy as np

from onnxprof.inputs.samples import evenly
from onnxprof.results.measurement import Padding
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.workers.script.arrays import load_arrays
from onnxprof.text import named

MOST_CALLS = 32


def is_mask_name(name: str) -> bool:
    """Return whether an input is named like a mask that is 1 at real positions, and not at pads."""
    return named(name, "mask") and not named(name, "pad|padding")


def padding_of(plan: Plan) -> Padding | None:
    """Return the padding in a plan's samples, or None if they are not the user's or have no mask.

    The mask must cover exactly the positions of another input, which that of a cache does not.
    """
    inputs = plan.measurement.inputs
    masks = [x for x in inputs if is_mask_name(x.name) and x.shape and len(x.shape) == 2]
    covered = [x.shape[:2] for x in inputs if x.shape and x not in masks]
    if len(masks) != 1 or masks[0].values != "your data" or masks[0].shape not in covered:
        return None
    files = zip(plan.sample_files or [plan.inputs], plan.weights, strict=True)
    loaded = ((load_arrays(x)[masks[0].name], weight) for x, weight in evenly([*files], MOST_CALLS))
    calls = [(mask, weight * mask.size) for mask, weight in loaded if mask.size]
    # A mask of other values is added to the scores, or weighs them.
    if not calls or not all(mask.any() and np.isin(mask, (0, 1)).all() for mask, _ in calls):
        return None
    lengths = [mask.astype(int).sum(1) / mask.shape[1] for mask, _ in calls]
    shares, past_longest = [1 - x.mean() for x in lengths], [1 - x.max() for x in lengths]
    means = np.average([shares, past_longest], axis=1, weights=[weight for _, weight in calls])
    return Padding(*map(float, (means[0], min(shares), max(shares), means[1])))
