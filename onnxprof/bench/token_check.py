"""Measures how far a changed decoder's choice of the next token is from the original's.

Both are fed the same tokens: the user's text, and then what the original generates from it.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxprof.bench.metrics.scorer import paired_score
from onnxprof.bench.output_check import Check, Checker, Evaluation, Results
from onnxprof.inputs.dataset import Dataset, Split
from onnxprof.inputs.samples import evenly
from onnxprof.runtime.output_error import Agreement, top_class
from onnxprof.runtime.session_config import SessionConfig
from onnxprof.runtime.workers.script.arrays import load_arrays
from onnxprof.runtime.workers.untimed import UntimedWorker

# A check uses at most the first number of prompts. Only a validation may use all that are kept.
CHECKED_PROMPTS, MAX_PROMPTS = 32, 1024
# The positions that are compared over all prompts: those in the text, and those that are generated.
# A decoder that follows an encoder has only the second kind, so it gets more of them.
TEXT_POSITIONS, STEPS, STEPS_AFTER_ENCODER = 2000, 192, 640


@dataclass(eq=False)
class TokenChecker(Checker):
    """A checker that compares a decoder's logits for the next token."""

    prompts: list[Check]
    # Gives the decoder's own inputs for a prompt, to calibrate on.
    decoder_feed: Callable[[Path], Path]

    def __post_init__(self) -> None:
        super().__post_init__()
        generation, count = self.original.generation, min(len(self.prompts), CHECKED_PROMPTS)
        assert generation
        steps = STEPS_AFTER_ENCODER if "encoder" in generation.companions else STEPS
        self._steps = min(steps // count, generation.tokens)
        # How many positions of each prompt are compared. A prompt of random tokens is no text, so
        # only its last position is. A validation on many prompts compares fewer of each.
        usual = TEXT_POSITIONS // count if self.prompts[0].samples else 1
        self._rows: dict[Path, int] = defaultdict(lambda: usual)

    def calibration(self, most: int) -> tuple[list[Path], str]:
        if not (chosen := evenly(Dataset(self.prompts).calibration, min(most, CHECKED_PROMPTS))):
            return [], "no prompt"
        files = [self.decoder_feed(check.inputs) for check in chosen]
        return files, f"{len(chosen)} of your prompts"

    def checks(self, batch: int | None, calibrated: bool, split: Split, most: int) -> list[Check]:
        most = most if split == "validation" else min(most, CHECKED_PROMPTS)
        checks = evenly(Dataset(self.prompts).split(split, calibrated), most)
        if len(checks) > CHECKED_PROMPTS:
            for check in checks:
                self._rows.setdefault(check.inputs, TEXT_POSITIONS // len(checks))
        return checks

    def count(self, calibrated: bool, split: Split) -> int:
        return sum(check.samples for check in Dataset(self.prompts).split(split, calibrated))

    def saved(
        self, worker: UntimedWorker, config: SessionConfig, feed: Path, to: Path, like: Path | None
    ) -> Path:
        files = {"inputs": str(feed), "path": str(to), "like": like and str(like)}
        worker.generate(config, "save_logits", steps=self._steps, rows=self._rows[feed], **files)
        return to

    def evaluation(self, checks: Sequence[Check], pairs: Sequence[Results]) -> Evaluation:
        # This import would add 0.15 s to every command.
        from scipy.special import softmax

        moved, same, samples = [], [], sum(check.samples for check in checks)
        for pair in pairs:
            actual, expected = (load_arrays(path)["logits"] for path in pair)
            if actual.shape[1] != expected.shape[1]:
                return Evaluation(None, None, samples)
            # One of them may return the logits of the prompt's last position only.
            rows = min(len(actual), len(expected))
            actual, expected = actual[-rows:], expected[-rows:]
            distances = abs(softmax(actual, axis=1) - softmax(expected, axis=1)).sum(axis=1) / 2
            moved.append(np.nan_to_num(distances, nan=1))
            same.append(top_class(actual) == top_class(expected))
        if not same:
            return Evaluation(None, None, samples)
        distance, top1 = (float(np.concatenate(rows).mean()) for rows in (moved, same))
        after = [(float(prompt.mean()), float(len(prompt))) for prompt in same]
        before = [(1.0, positions) for _, positions in after]
        paired = paired_score("top1", ("logits",), before, after, counts=True)
        assert paired
        errors = [max(a.mean(), 1 - b.mean()) for a, b in zip(moved, same, strict=True)]
        agreed = Agreement(max(distance, 1 - top1), None, top1)
        return Evaluation(agreed, paired[0], samples, None, paired[1:], list(map(float, errors)))
