"""Greedy generation with a key-value cache. `tune` copies this file into best.py."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort


class DecodeStep(NamedTuple):
    tokens: Any
    logits: Any
    # What the decoder was given, and its cache afterwards.
    feed: dict[str, Any]
    cache: dict[str, Any]


class Generator:
    """Generates tokens greedily from the sessions `decoder` and, if given, `encoder` and `first`.

    `first` is a separate decoder for the first token. `wiring` says what each input and output is
    for. For each cache input it gives the output that updates it, its shape, its type, and whether
    it grows.
    """

    def __init__(self, sessions: dict[str, Any], wiring: dict[str, Any]) -> None:
        self.sessions, self.wiring = sessions, wiring

    def generate(self, prompt: dict[str, Any], count: int) -> Any:
        """Generate exactly `count` tokens for each row of the prompt, which must not be padded."""
        return np.stack([step.tokens for step in self.steps(prompt, count)], axis=1)

    def steps(self, prompt: dict[str, Any], count: int, forced: Any = None) -> Iterator[DecodeStep]:
        """Yield each decoding step. `forced` has tokens to feed back instead of predictions."""
        wiring, past = self.wiring, 0
        ids, values = self._start(prompt)
        batch, length = len(ids), ids.shape[1] + count - 1
        cache = _InPlace(wiring, batch, length) if wiring["shared"] else _Cache(wiring, batch, 0)
        for step in range(count):
            role = "first" if step == 0 and "first" in self.sessions else "decoder"
            positions = np.arange(past, past := past + ids.shape[1])
            values |= {
                "ids": ids,
                "mask": np.ones((batch, past), np.int64),
                "positions": positions[None].repeat(batch, 0),
                "cache_positions": positions,
                "segments": ids * 0,
                "has_cache": [step > 0],
                "logits_to_keep": 1,
            }
            inputs = wiring["inputs"][role].items()
            feed = {name: np.asarray(values[use], dtype) for name, (use, dtype) in inputs}
            logits = cache.call(self.sessions[role], feed, role == "decoder", step == 0)
            tokens = (logits[:, -1] if logits.ndim == 3 else logits).argmax(-1)
            yield DecodeStep(tokens, logits, feed, cache.values)
            ids = (tokens if forced is None else forced[:, step])[:, None]

    def _start(self, prompt: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        wiring = self.wiring
        if "encoder" not in self.sessions:
            return np.asarray(prompt[wiring["ids"]]), {}
        (states,) = self.sessions["encoder"].run([wiring["states"]], prompt)
        mask = prompt.get(wiring["encoder_mask"], np.ones(states.shape[:2], np.int64))
        return np.full((len(states), 1), wiring["start"]), {"states": states, "encoder_mask": mask}


class _Cache:
    """A key-value cache that each call replaces with a longer one, except the encoder's part."""

    def __init__(self, wiring: dict[str, Any], batch: int, length: int) -> None:
        self._wiring, sizes = wiring, {"batch": batch, "length": length}
        self.values = {
            name: np.zeros([sizes.get(size, size) for size in shape], dtype)
            for name, (_, shape, dtype, _) in wiring["cache"].items()
        }

    def call(self, session: Any, feed: dict[str, Any], takes_cache: bool, first: bool) -> Any:
        cache = self._wiring["cache"].items()
        new = {name: output for name, (output, _, _, grows) in cache if first or grows}
        feed |= self.values if takes_cache else {}
        logits, *results = session.run([self._wiring["logits"], *new.values()], feed)
        self.values = self.values | dict(zip(new, results, strict=True))
        return logits


class _InPlace(_Cache):
    """A key-value cache in one fixed buffer, which the decoder both reads and writes."""

    def call(self, session: Any, feed: dict[str, Any], takes_cache: bool, first: bool) -> Any:
        if first:
            self._binding, device = session.io_binding(), self._wiring["device"]
            # The first output that is bound is the first that comes back.
            self._binding.bind_output(self._wiring["logits"])
            for name, (output, *_) in self._wiring["cache"].items():
                buffer = ort.OrtValue.ortvalue_from_numpy(self.values[name], *device)
                self._binding.bind_ortvalue_input(name, buffer)
                self._binding.bind_ortvalue_output(output, buffer)
        for name, array in feed.items():
            self._binding.bind_cpu_input(name, array)
        self._binding.bind_output(self._wiring["logits"])
        session.run_with_iobinding(self._binding)
        return self._binding.get_outputs()[0].numpy()
