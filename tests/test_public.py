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
RESULT += " kinds lines shapes graph"
PLOTS = "latency layers load memory op_types roofline samples steps throughput timeline"
PLOTS += " efficiency kinds"
MEASURING = (
    "batch provider threads precision opt dim shape value inputs weights int8_recipe runs warmup "
    "budget timeout provider_option session_option env custom_ops python generate workers rate "
    "metric labels max_drop size"
)
REPLAYING = " ".join(
    set(MEASURING.split())
    - {"dim", "shape", "value", "inputs", "weights", "generate", "workers", "rate"}
    - {"metric", "labels", "max_drop", "size"}
)
NARROWING = "rerun fix only_layers skip_layers resume take check"
OUTPUT = "out format export open verbose"


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_the_functions_and_their_arguments():
    assert public(onnxprof) == set(
        "Profile benchmark_ops compare extract history load profile record tune".split()
    )
    found = {
        name: " ".join(inspect.signature(getattr(onnxprof, name)).parameters)
        for name in public(onnxprof) - {"Profile"}
    }
    assert found == {
        "profile": "model example_inputs cluster each_host resume out options",
        "load": "path model",
        "history": "folder ignore_host",
        "extract": "model layers example_inputs out options",
        "record": "for_tuning",
        "compare": "a b max_error example_inputs out options",
        "tune": "model goal max_p95_ms max_error max_p99_ms max_memory_mb fix only_layers "
        "skip_layers resume take command check rerun example_inputs out options",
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
        ("run", "functions sessions", "sessions"),
        ("tune_program", "best fixes program sessions", "sessions"),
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
    empty |= (
        {"layers", "op_types", "roofline", "kinds", "efficiency"}
        if kind == "tune_program"
        else set()
    )
    for name in public(result.plot) - empty:
        figure = getattr(result.plot, name)()
        assert isinstance(figure, Figure)
        assert figure.axes[0].has_data(), name
        left, right = (own := Figure()).subplots(1, 2)
        assert getattr(result.plot, name)(ax=right) is own
        assert right.has_data() and right.get_title("left") and not left.has_data(), name


def test_a_history():
    assert public(onnxprof.history(FIXTURES)) == {"cases", "findings", "save"}


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("", f"{MEASURING} {OUTPUT} cluster each_host resume help version"),
        ("run", f"{REPLAYING} {OUTPUT}"),
        ("report", f"{OUTPUT} model"),
        ("compare", f"{MEASURING} {OUTPUT} fail_above max_error"),
        ("tune", f"{MEASURING} {OUTPUT} goal max_p95 max_error max_p99 max_memory {NARROWING}"),
        ("ops", f"{REPLAYING} {OUTPUT} dim shape value inputs weights size pass dtype match list"),
        (
            "extract",
            "layers out batch size dim shape value inputs weights threads custom_ops timeout",
        ),
        ("history", "ignore_host out format export open"),
        ("doctor", "provider provider_option env python"),
    ],
)
def test_each_commands_flags(name, flags, capsys):
    main([*name.split(), "--help"])
    shown = re.findall(r"^\W{1,3}--([\w-]+)", capsys.readouterr().out, re.MULTILINE)
    assert {flag.replace("-", "_") for flag in shown} == set(flags.split())
