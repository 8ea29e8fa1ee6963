"""A worker's requests for a decoder: timing its steps, and saving their inputs and logits."""

from time import perf_counter
from typing import Any

import numpy as np

from . import sessions
from .arrays import load_arrays, save_arrays
from .generation import Generator


class GenerationRunner:
    def __init__(self, decoder: Any, generation: dict[str, Any]) -> None:
        companions = generation["companions"].items()
        others = {role: sessions.open_session(config) for role, config in companions}
        self._generator = Generator({"decoder": decoder} | others, generation["wiring"])
        self._count, self._wiring = generation["tokens"], generation["wiring"]
        # For each call since they were last taken, the time for each token.
        self.steps_ms: list[list[float]] = []

    def run(self, prompt: dict[str, Any]) -> list[Any]:
        stamps, tokens = [perf_counter()], []
        for step in self._generator.steps(prompt, self._count):
            stamps.append(perf_counter())
            tokens.append(step.tokens[0])
        self.steps_ms.append((np.diff(stamps) * 1e3).tolist())
        start = 1 if "encoder" in self._generator.sessions else prompt[self._wiring["ids"]].shape[1]
        self._last = start, tokens, sum(part.nbytes for part in step.cache.values())
        return [tokens]

    def last_call(self) -> list[Any]:
        """Return the last generation's prompt length, tokens, KV cache MB and in-place flag.

        The flag says whether the KV cache was updated in one fixed buffer.
        """
        start, tokens, size = self._last
        return [start, list(map(int, tokens)), size / 1e6, self._wiring["shared"]]

    def save_feeds(self, inputs: str, paths: list[tuple[int, str]]) -> None:
        """Generate from the prompt file `inputs`, and save the decoder's inputs at chosen steps.

        `paths` has a (step index, file to write) pair for each of those steps.
        """
        wanted, prompt = dict(paths), load_arrays(inputs)
        for index, step in enumerate(self._generator.steps(prompt, max(wanted) + 1)):
            if index in wanted:
                save_arrays(wanted[index], step.feed)

    def save_logits(self, inputs: str, path: str, steps: int, rows: int, like: str | None) -> None:
        """Generate `steps` tokens from the prompt file `inputs`, and save them with their logits.

        The logits of the prompt's last `rows` positions are included. If `like` names a file that
        this method saved for another model, that model's tokens are fed back instead (teacher
        forcing).
        """
        other = load_arrays(like) if like else {}
        tokens, logits = [], []
        for step in self._generator.steps(load_arrays(inputs), steps, other.get("tokens")):
            vocabulary = step.logits.shape[-1]
            logits.append(step.logits[0].reshape(-1, vocabulary)[-rows:].astype(np.float32))
            tokens.append(step.tokens)
            # Another vocabulary's tokens mean nothing to this model.
            if other and vocabulary != other["logits"].shape[-1]:
                break
        save_arrays(path, {"tokens": np.stack(tokens, 1), "logits": np.concatenate(logits)})
