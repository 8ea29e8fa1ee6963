"""QNN's plugin, which simulates its NPU on x86-64 Linux."""

import platform

import pytest

import onnxprof
from tests import graphs
from tests.running import command, quick, text_of
from tests.systems.test_slim import environment

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64 Linux")


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return str(
        environment(tmp_path_factory.mktemp("qnn") / "env", "onnxruntime-qnn>=2") / "bin/python"
    )


def test_free_sizes_are_fixed_for_it_and_its_times_are_called_simulated(python):
    result = quick(graphs.cnn(), provider="qnn", python=python, batch=[1, 2])
    assert list(result.cases["status"]) == ["ok", "ok"] and set(result.kernels["provider"]) == {
        "qnn"
    }
    assert "qnn found no device and simulated one on the CPU" in text_of(result)
    assert "uninstall" not in text_of(result)
    assert "simulated one" in onnxprof.load(result.save("out").parent).save("again").read_text()


def test_doctor_says_so_and_tune_does_not_try_it_unasked(python, mlp_file):
    said = command("doctor", "--python", python).stdout
    assert "qnn        works as a simulation" in said and "uninstall" not in said
    result = onnxprof.tune(mlp_file, python=python, goal="latency", runs=1, threads=1)
    assert result.best and not any("qnn" in fix for fix in result.fixes["fix"])
