"""What is promised to keep working. These lists may grow, and never shrink."""

import inspect
import re

import pytest
from matplotlib.figure import Figure

import onnxprof
from onnxprof.cli import main
from onnxprof.results.settings import Options, Settings
from tests.running import FIXTURES

RESULT = "cases findings kernels modules op_types patterns plot samples save scaling steps tensors"
PLOTS = "latency layers load memory op_types roofline samples steps throughput timeline"
MEASURING = (
    "batch provider threads precision opt dim shape value inputs weights int8_recipe runs warmup "
    "budget timeout provider_option session_option env custom_ops python generate workers rate"
)
REPLAYING = " ".join(
    set(MEASURING.split())
    - {"dim", "shape", "value", "inputs", "weights", "generate", "workers", "rate"}
)
OUTPUT = "out format export open verbose"


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_the_functions_and_their_arguments():
    assert public(onnxprof) == set("Profile benchmark_ops compare load profile record tune".split())
    found = {
        name: " ".join(inspect.signature(getattr(onnxprof, name)).parameters)
        for name in public(onnxprof) - {"Profile"}
    }
    assert found == {
        "profile": "model example_inputs cluster each_host resume out options",
        "load": "path model",
        "record": "",
        "compare": "a b example_inputs out options",
        "tune": "model goal max_p95_ms max_error max_p99_ms max_memory_mb example_inputs out "
        "options",
        "benchmark_ops": "target passes dtype match example_inputs out options",
    }
    assert list(Options.__annotations__) == list(Settings.__struct_fields__) == MEASURING.split()


@pytest.mark.parametrize(
    ("kind", "attributes", "plots"),
    [
        ("profile", "", ""),
        ("compare", "comparison changes", "changes"),
        ("tune", "best fixes", "fixes frontier"),
        ("ops", "ops", "rates threads"),
        ("run", "sessions", "sessions"),
    ],
)
def test_each_result_and_its_charts(kind, attributes, plots):
    result = onnxprof.load(min(FIXTURES.glob(f"format-*/{kind}.json")))
    assert isinstance(result, onnxprof.Profile)
    assert public(result) == {*RESULT.split(), *attributes.split()}
    assert public(result.plot) == {*PLOTS.split(), *plots.split()}
    empty = {x for x in ("samples", "steps") if getattr(result, x).empty} | {
        "load",
        "memory",
        "fixes",
    }
    for name in public(result.plot) - empty:
        figure = getattr(result.plot, name)()
        assert isinstance(figure, Figure)
        assert figure.axes[0].has_data(), name


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("", f"{MEASURING} {OUTPUT} cluster each_host resume help version"),
        ("run", f"{REPLAYING} {OUTPUT}"),
        ("report", f"{OUTPUT} model"),
        ("compare", f"{MEASURING} {OUTPUT} fail_above"),
        ("tune", f"{MEASURING} {OUTPUT} goal max_p95 max_error max_p99 max_memory"),
        ("ops", f"{MEASURING} {OUTPUT} pass dtype match list"),
        ("doctor", "provider provider_option env python"),
    ],
)
def test_each_commands_flags(name, flags, capsys):
    main([*name.split(), "--help"])
    shown = re.findall(r"^\W{1,3}--([\w-]+)", capsys.readouterr().out, re.MULTILINE)
    assert {flag.replace("-", "_") for flag in shown} == set(flags.split())
