"""Starts a worker. It loads this folder as a package, whether or not onnxprof is installed."""

import importlib
import sys
import types
from pathlib import Path

if __name__ == "__main__":
    package = types.ModuleType("onnxprof_worker")
    package.__path__ = [str(Path(__file__).parent)]
    sys.modules[package.__name__] = package
    lifetime = importlib.import_module("onnxprof_worker.lifetime")
    lifetime.die_with_parent(int(sys.argv[1]))
    lifetime.import_numpy_without_pool()
    importlib.import_module("onnxprof_worker.serve").serve()
