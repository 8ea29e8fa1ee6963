"""What every module of passes must provide."""

import importlib
import re
import subprocess
import sys

import pytest

from onnxprof.passes import registry
from onnxprof.passes.layer_rewrites.layer import LayerMatcher


@pytest.mark.parametrize("name", registry._MODULES.split())
def test_a_module_explains_its_passes(name):
    module = importlib.import_module(f"onnxprof.passes.{name}")
    labels = re.findall(r"^(Finds|Why it is slow|Example|Leaves alone):", module.__doc__, re.M)
    assert re.match(r".+\n\nFinds:", module.__doc__) and module.PASSES
    assert labels[:3] == ["Finds", "Why it is slow", "Example"]
    for rewrite in module.PASSES:
        if isinstance(rewrite.find, LayerMatcher):
            assert "->" in rewrite.apply.__doc__, f"give {rewrite.key} an example"
        elif len(module.PASSES) > 1:
            assert f"`{rewrite.key}`" in module.__doc__


def test_the_child_process_does_not_import_scipy():
    code = "import sys, onnxprof.passes.child; sys.exit('scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
