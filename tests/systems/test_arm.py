"""An arm64 Python under qemu, which poses as a Raspberry Pi 5."""

import os

import pytest

from tests.systems.readme import ROOT, TOOLS, succeeding, try_readme

pytestmark = pytest.mark.arm


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    succeeding(ROOT / "tests/emulators/arm.sh", folder, ROOT, env=os.environ | TOOLS)
    env = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}
    return lambda line: succeeding("sh", "-c", line, env=env)


def test_the_readmes_commands_work(shell, tmp_path):
    (machine,) = try_readme(tmp_path, shell)["machines"].values()
    assert machine["cpu"] == "Arm Cortex-A76 (Raspberry Pi 5 Model B Rev 1.0)"
    assert "asimddp" in machine["instruction_sets"]


def test_doctor_recommends_nothing_that_is_for_x86(shell):
    said = shell("onnxprof doctor")
    assert "cpu        works" in said and "cuda" not in said and "openvino" not in said
