"""Runs a PyTorch module as a careful user would: in eval mode, under `inference_mode`."""

import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter, perf_counter_ns
from typing import Any

import torch

from .arrays import load_arrays
from .clock_op import stamps

# The cost of a clock is taken from a few loops of this many calls.
COST_CALLS = 200


def check_cuda() -> None:
    """Raise an error with the cause and the fix, unless this PyTorch can use an NVIDIA GPU."""
    if torch.cuda.is_available():
        return
    cause = f"is built for CUDA {torch.version.cuda}, and finds no GPU and driver for that"
    raise RuntimeError(
        f"PyTorch {torch.__version__} {cause if torch.version.cuda else 'is built without CUDA'}. "
        "Install a build for your driver from https://pytorch.org/get-started, or measure PyTorch "
        "on the CPU with --provider-option device=cpu"
    )


class PyTorchBackend:
    """A loaded PyTorch module, with the same interface as `sessions.RuntimeBackend`."""

    def __init__(self, config: dict[str, Any], clocks: bool) -> None:
        sys.path += [folder for folder in config["sys_path"] if folder not in sys.path]
        torch.set_num_threads(config["threads"])
        self._device = torch.device(config["device"])
        self._wait: Callable[[], None] | None = None
        if self._device.type == "cuda":
            check_cuda()
            # These are the defaults of the runtime's CUDA provider.
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
            self._wait = lambda: torch.cuda.synchronize(self._device)
        # The first reading imports the module's code, which is no part of a load.
        torch.load(config["module"], map_location="meta", weights_only=False)
        start = perf_counter()
        saved = torch.load(config["module"], map_location=self._device, weights_only=False)
        self._module, self._flags = saved["module"].eval(), saved["flags"]
        self._keywords, self._inputs = saved["keywords"], saved["inputs"]
        self.output_names: list[str] = saved["outputs"]
        load_ms = (perf_counter() - start) * 1e3
        self._example = config["example"]
        # Whether the module changes its inputs, which the first call finds out.
        self._in_place: bool | None = None
        if config["compile_cache"]:
            load_ms += self._compile(Path(config["compile_cache"]))
        self._entered: list[tuple[str, str] | None] | None = None
        if clocks:
            for name, module in self._module.named_modules():
                # Hooks would cost more, and some modules take a slower path if they have any.
                module.forward = self._clocked(module.forward, (name, type(module).__name__))
        self.facts = {
            "load_ms": load_ms,
            "version": f"PyTorch {torch.__version__}",
            "provider_options": {"device": str(self._device)},
            "partitions": None,
        }

    def prepared(self, feed: dict[str, Any]) -> dict[str, Any]:
        return feed

    def arrays(self, results: list[Any]) -> list[Any]:
        return results

    def call(self, feed: dict[str, Any]) -> list[Any]:
        with torch.inference_mode():
            # A module that works in place would otherwise get other values each time.
            given = [torch.from_numpy(feed[name]) for name in self._inputs]
            copy = self._in_place is not False
            tensors = [tensor.to(self._device, copy=copy) for tensor in given]
            named = dict(zip(self._keywords, tensors, strict=False))
            result = self._module(*tensors[len(named) :], **named, **self._flags)
            if self._in_place is None:
                self._in_place = not all(map(torch.equal, given, map(torch.Tensor.cpu, tensors)))
            leaves = torch.utils._pytree.tree_leaves(result)
            # Reading the outputs back also waits for the device.
            return [leaf.cpu().numpy() for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def _compile(self, cache: Path) -> float:
        """Run `torch.compile` with the cache folder `cache`, and return the compile time in ms.

        If the cache is already filled, return the time saved from the first, uncached compile.
        """
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
        start = perf_counter()
        self._module = torch.compile(self._module)
        self.call(load_arrays(self._example))
        if not (first := cache / "compile_ms").exists():
            cache.mkdir(exist_ok=True)
            first.write_text(str((perf_counter() - start) * 1e3))
        return float(first.read_text())

    def _clocked(self, forward: Any, module: tuple[str, str]) -> Any:
        """Wrap a module's `forward` so that it notes the time as it starts and as it ends."""

        def clock(entered: tuple[str, str] | None) -> None:
            if self._wait:
                self._wait()
            if self._entered is not None:
                self._entered.append(entered)
            stamps.extend((perf_counter_ns(), len(stamps) // 2))

        def clocked(*arguments: Any, **keywords: Any) -> Any:
            clock(module)
            result = forward(*arguments, **keywords)
            clock(None)
            return result

        return clocked

    def trace(self) -> Any:
        """Run the module once, and return its submodules' call order and a timestamp's overhead.

        In the result, `entered` lists (name, class) as each submodule starts and None as it ends,
        and `clock_us` is the overhead.
        """
        self._entered = []
        self.call(load_arrays(self._example))
        entered, self._entered = self._entered, None
        return {"entered": entered, "clock_us": self._clock_us()}

    def _clock_us(self) -> float:
        def loop_ns(function: Any) -> int:
            start = perf_counter_ns()
            for _ in range(COST_CALLS):
                function(None)
            return perf_counter_ns() - start

        clocked = self._clocked(id, ("", ""))
        added_ns = statistics.median(loop_ns(clocked) - loop_ns(id) for _ in range(5))
        return added_ns / COST_CALLS / 2e3
