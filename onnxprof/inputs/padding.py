"""Measures how much of the user's batches is padding, from their attention masks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxprof.inputs.declared import Declared
from onnxprof.inputs.samples import UserSample
from onnxprof.results.measurement import Padding
from onnxprof.text import named

# Other masks mark special tokens or a region of interest, or are 1 at the padding.
_ATTENTION_MASKS = "^masks?$|(attention|attn|input|text|seq|sequence)_?masks?"


def padding_of(samples: Sequence[UserSample], inputs: Sequence[Declared]) -> Padding | None:
    """Return the padding in the user's samples, or None if they have no attention mask."""
    declared = next((x for x in inputs if named(x.name, _ATTENTION_MASKS)), None)
    if not declared or not samples or not all(_has_mask(x, declared.name) for x in samples):
        return None
    masks = [np.asarray(sample.arrays[declared.name]) for sample in samples]
    lengths = [np.count_nonzero(mask, axis=1) / mask.shape[1] for mask in masks]
    shares, past_longest = [1 - x.mean() for x in lengths], [1 - x.max() for x in lengths]
    positions = [sample.calls * mask.size for sample, mask in zip(samples, masks, strict=True)]
    share, past = np.average([shares, past_longest], axis=1, weights=positions).tolist()
    is_fixed = isinstance((declared.dims or [None])[-1], int)
    ends = float(min(shares)), float(max(shares))
    return Padding(declared.name, len(samples), share, *ends, past, is_fixed)


def _has_mask(sample: UserSample, name: str) -> bool:
    """Return whether an array is one run of 1s in each row, over the positions of another input.

    The mask of a decoder's step fails that, since it also covers the cache.
    """
    mask: Any = sample.arrays.get(name)
    if not isinstance(mask, np.ndarray) or mask.ndim != 2 or mask.dtype.kind not in "fiub":
        return False
    others = (getattr(x, "shape", ())[:2] for key, x in sample.arrays.items() if key != name)
    is_one_run = np.count_nonzero(np.diff(mask != 0), axis=1).max(initial=0) <= 1
    return bool(mask.shape in others and is_one_run and mask.any() and np.isin(mask, (0, 1)).all())
