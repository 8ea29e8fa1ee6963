"""A profile names each cause first, and never for a model in which it is fixed."""

import importlib
import pkgutil
import re
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from msgspec import structs
from onnxruntime.transformers.float16 import convert_float_to_float16

from onnxprof.cli import main
from onnxprof.passes.catalogue import all_logits
from onnxprof.passes.editor import Editor, PassContext
from onnxprof.profiler import diagnostics, findings
from onnxprof.profiler.diagnostic import Role
from onnxprof.profiler.findings import DIAGNOSTICS, findings_table, load_diagnostics
from onnxprof.report.result import wrap
from onnxprof.results.measurement import Cause, Kernel
from onnxprof.results.settings import Settings, flag_of
from onnxprof.tuner.fixes import FIXES
from tests import graphs
from tests.passes.fixing import MACHINE, normal, run
from tests.profiler.in_process import mapped, measured, ones
from tests.running import need, quick, recorded, text_of, timed
from tests.slow_models import CASES

KEYS = {
    "pruned_channels": "unaligned_channels",
    "int4_accuracy_level": "accuracy_level",
    "lstm_as_loop": "recurrent_loop",
}
SAME = "weights_as_inputs einsum weights_dequantised stft signed_activations zipmap training_mode"
KEYS |= {name: name for name in [*SAME.split(), "all_logits"]}


def matched(model, feed=None):
    return [cause.key for cause in measured(model, feed).causes]


def found(*measurements):
    return findings_table(recorded(*measurements)._tables)


def known(rows):
    return [cause for cause in rows["cause"] if DIAGNOSTICS[cause].role is Role.CAUSE]


@pytest.mark.parametrize("name", KEYS)
def test_the_cause_is_named_first_in_the_slow_model_and_not_in_its_twin(name):
    need("avx" in MACHINE.instruction_sets, "an x86 processor")
    slow, fixed = (measured(*CASES[name](fixed)) for fixed in (False, True))
    assert [cause.key for cause in slow.causes] == [KEYS[name]]
    # The times are made up, so the slow layers must be given theirs.
    layers = set(slow.causes[0].layers)
    kernels = [
        structs.replace(k, turns_us=[5 * k.turns_us[0]]) if layers & {*k.layers} else k
        for k in slow.kernels
    ]
    rows = found(structs.replace(slow, kernels=kernels))
    assert rows["cause"][0] == KEYS[name] and rows["layers"][0]
    assert rows["time_ms"].is_monotonic_decreasing
    assert not fixed.causes and not known(found(fixed))


@pytest.mark.parametrize(("einsum_us", "expected"), [(40, []), (60, ["einsum"])])
def test_a_cause_is_only_named_from_five_percent_of_a_call(einsum_us, expected):
    kernels = [
        Kernel(op, op, [us], "cpu", "model", [op], [op])
        for op, us in [("Einsum", einsum_us), ("Conv", 1000 - einsum_us)]
    ]
    causes = [Cause("einsum", ["Einsum"])]
    assert (
        known(found(structs.replace(timed([1] * 12), kernels=kernels, causes=causes))) == expected
    )


def test_a_slow_load_is_named_with_both_load_times():
    rows = found(measured(graphs.mlp(), load_ms=900, reload_ms=20))
    assert rows["cause"][0] == "slow_load"
    assert re.search("takes 900 ms, .* the model loads in 20 ms", rows["text"][0])
    assert not measured(graphs.mlp(), load_ms=900, reload_ms=600).causes


@pytest.mark.e2e
def test_every_case_is_examined_and_a_findings_command_works(no_report):
    net = graphs.Net()
    x = net.input("past", ["batch", "length", 16])
    net.add("Einsum", x, net.weight(16, 16), name="it's {mine}", equation="bsi,oi->bso")
    model = graphs.save(net.model(), Path("my model.onnx"))
    result = quick(model, dim={"length": [1, 512]}, opt="all")
    recording = result._recording
    for case in recording.measurements:
        assert "einsum" in [cause.key for cause in case.causes]
        assert case.load_ms and case.reload_ms
    recording.measurements = [
        structs.replace(
            timed([ms] * 12),
            case=case.case,
            inputs=case.inputs,
            kernels=[structs.replace(kernel, turns_us=[1e3 * ms]) for kernel in case.kernels],
            causes=[cause for cause in case.causes if cause.key == "einsum"],
        )
        for case, ms in zip(recording.measurements, (1, 9), strict=True)
    ]
    wrap(recording).save("out")
    row = pd.read_csv("out/findings.csv").iloc[0]
    assert (row["cause"], row["layers"]) == ("einsum", '["it\'s {mine}"]')
    assert "length=512" in row["case"] and "--dim length=512" in row["command"]
    assert main([*shlex.split(row["command"])[1:], "--runs", "4", "--out", "tuned"]) == 0
    assert "einsum" in pd.read_csv("tuned/fixes.csv")["fix"].tolist()


def test_slicing_before_the_head_gives_the_last_logits():
    net = graphs.Net()
    net.dense(net.add("Tanh", net.input("x", [1, 4, 16])), 16, 2000)
    editor, feed = Editor(net.model(), PassContext()), {"x": normal(1, 4, 16)}
    all_logits.apply(editor, editor.graph.nodes[-1:])
    last, whole = run(editor.finished(), feed)[0], run(net.model(), feed)[0]
    np.testing.assert_allclose(last, whole[:, -1:], atol=1e-3)


def test_a_cause_that_lies_outside_the_kernels_is_still_named_when_no_call_was_undisturbed():
    kernels = [
        Kernel(op, op, [us], "cpu", "model", [op], [op])
        for op, us in [("ZipMap", 10), ("Conv", 990)]
    ]
    turns = [structs.replace(turn, disturbed=[0]) for turn in timed([3] * 12).turns]
    causes = [Cause("zipmap", ["ZipMap"])]
    busy = structs.replace(timed([]), turns=turns, kernels=kernels, causes=causes)
    assert known(found(busy)) == ["zipmap"]


def test_an_unrolled_cell_is_recurrent_and_a_plain_loop_is_not():
    net = graphs.Net()
    x, weight = net.input("x", [1, 8]), net.weight(8, 8)
    for _ in range(20):
        x = net.add("Tanh", net.add("MatMul", x, net.add("Transpose", weight)))
    assert matched(net.model()) == ["recurrent_loop"]
    assert matched(graphs.looping()) == matched(graphs.cnn()) == []


def test_a_head_is_told_from_other_layers():
    net = graphs.Net()
    x = net.add("Gather", net.weight(1200, 1024), net.input("ids", [1, 4], graphs.INT64))
    x = net.add("Dropout", x, net.constant(0, "f"), net.constant(True, bool))
    net.dense(x, 1024, 1024)
    assert matched(net.model()) == []
    net = graphs.Net()
    net.dense(net.input("inputs_embeds", [1, 4, 16]), 16, 2000)
    assert matched(net.model()) == ["all_logits"]


def test_unfused_attention_is_only_named_if_it_takes_a_third_of_a_call():
    def named(softmax_us):
        model = graphs.encoder()
        times_us = {"Softmax": softmax_us}
        return known(
            found(measured(model, ones(model, 4), call_us=lambda k: times_us.get(k.op_type, 9)))
        )

    assert named(1000) == ["unfused_attention"]
    assert named(0) == []


def test_fp16_that_the_cpu_computes_in_fp32_is_seen():
    assert matched(convert_float_to_float16(graphs.cnn())) == ["fp16_in_fp32"]


def test_a_failing_check_is_named_and_keeps_the_kernel_times_and_other_causes(monkeypatch):
    def failing(context):
        raise IndexError("no such input")

    model = graphs.cnn(channels=22)
    causes = measured(model).causes
    monkeypatch.setitem(DIAGNOSTICS, "einsum", replace(DIAGNOSTICS["einsum"], find=failing))
    result = mapped(model)
    assert result.cases["kernels_ms"][0] > 0
    assert causes and result._recording.measurements[0].causes == causes
    assert text_of(result).count("The check for einsum failed") == 1
    assert "IndexError: no such input" in text_of(result)


def test_every_fix_is_a_flag_or_a_key_that_tune_knows():
    flags = {flag_of(field) for field in Settings.__struct_fields__}
    named = {diagnostic.fix for diagnostic in DIAGNOSTICS.values()}
    assert named & flags and named & FIXES.keys()
    assert named <= {"", *flags, *FIXES}


def test_every_file_explains_its_diagnostics():
    for file in pkgutil.iter_modules(diagnostics.__path__, f"{diagnostics.__name__}."):
        module = importlib.import_module(file.name)
        shape = r"[^\n]+\n\nFinds: .+\nWhy it is slow: .+\nExample: .+"
        assert re.fullmatch(shape, module.__doc__, re.DOTALL), file.name
        if len(module.DIAGNOSTICS) > 1:
            assert [d.key for d in module.DIAGNOSTICS if f"`{d.key}`" not in module.__doc__] == []


NEW_FILE = """
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match

def find(context):
    return Match(context.nodes("Sin"))

DIAGNOSTICS = [GraphDiagnostic("{key}", find, "Sin is slow in {{layers}}", "Avoid it.")]
"""


@pytest.fixture
def add_file(tmp_path, monkeypatch):
    def add(key):
        (tmp_path / "new_file.py").write_text(NEW_FILE.format(key=key))
        monkeypatch.setattr(diagnostics, "__path__", [*diagnostics.__path__, str(tmp_path)])
        monkeypatch.setattr(findings, "DIAGNOSTICS", load_diagnostics())

    yield add
    sys.modules.pop(f"{diagnostics.__name__}.new_file", None)


def test_one_new_file_adds_a_diagnostic(add_file):
    add_file("sine")
    assert mapped(graphs.mlp()).findings[0].startswith("Sin is slow in sin1, sin3. This affects ")


def test_a_key_cannot_be_used_twice(add_file):
    with pytest.raises(ValueError, match="new_file reuses the key einsum"):
        add_file("einsum")
