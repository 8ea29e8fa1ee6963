"""Adds the package, which is two folders up in the repository, and beside this file in an sdist."""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Source(BuildHookInterface):
    def initialize(self, version, build_data):
        here = Path(self.root)
        root = here if (here / "PKG-INFO").exists() else here.parents[1]
        build_data["force_include"][str(root / "onnxprof")] = "onnxprof"
