"""Measures how far a changed decoder's choice of the next token is from the original's.

Both are fed the same tokens: the user's text, and then what the original generates from it.
"""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from scipy.special import softmax

from onnxprof.measure.outputs import Agreement
from onnxprof.measure.recipe import Recipe
from onnxprof.measure.untimed import UntimedWorker
from onnxprof.measure.worker.arrays import load_arrays
from onnxprof.prepare.checking import Check, Checker

MOST_PROMPTS = 32
# The positions that are judged over all prompts: those in the text, and those that are generated.
# A decoder that follows an encoder has only the second kind, so it gets more of them.
TEXT_POSITIONS, STEPS, STEPS_AFTER_ENCODER = 2000, 192, 640


class TokenChecker(Checker):
    def __init__(
        self,
        prompts: list[Check],
        decoder_feed: Callable[[Path], Path],
        original: Recipe,
        worker: UntimedWorker,
        scratch: Path,
    ) -> None:
        """`decoder_feed` gives the decoder's own inputs for a prompt, to calibrate on."""
        super().__init__(original, worker, scratch, random=False)
        assert original.loop
        self._prompts, self._decoder_feed = prompts, decoder_feed
        steps = STEPS_AFTER_ENCODER if "encoder" in original.loop.companions else STEPS
        self._steps = min(steps // len(prompts), original.loop.tokens)
        # Made-up tokens are no text, so only what follows them is judged.
        self._rows = TEXT_POSITIONS // len(prompts) if prompts[0].samples else 1

    def calibration(self) -> tuple[list[Path], str]:
        if not (chosen := self._prompts[1::2]):
            return [], "no prompt"
        return [
            self._decoder_feed(each.inputs) for each in chosen
        ], f"{len(chosen)} of your prompts"

    def checks(self, calibrated: bool) -> list[Check]:
        return self._prompts[:: 2 if calibrated else 1]

    def saved(
        self, worker: UntimedWorker, recipe: Recipe, inputs: Path, path: Path, like: Path | None
    ) -> Path:
        files = {"inputs": str(inputs), "path": str(path), "like": like and str(like)}
        worker.generate(recipe, "save_logits", steps=self._steps, rows=self._rows, **files)
        return path

    def judged(self, pairs: Iterable[tuple[Path, Path]]) -> Agreement | None:
        moved, same = [], []
        for pair in pairs:
            actual, expected = (load_arrays(path)["logits"] for path in pair)
            if actual.shape[1] != expected.shape[1]:
                return None
            # One of them may return the logits of the prompt's last position only.
            rows = min(len(actual), len(expected))
            actual, expected = actual[-rows:], expected[-rows:]
            distances = abs(softmax(actual, axis=1) - softmax(expected, axis=1)).sum(axis=1) / 2
            moved.append(np.nan_to_num(distances, nan=1))
            same.append(actual.argmax(1) == expected.argmax(1))
        if not same:
            return None
        distance, top1 = (float(np.concatenate(each).mean()) for each in (moved, same))
        return Agreement(max(distance, 1 - top1), None, top1)
