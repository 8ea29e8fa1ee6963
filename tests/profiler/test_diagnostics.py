"""A profile names each cause first, and never for a model that is cured of it."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest

from onnxprof.cli import main
from onnxprof.profiler.diagnostic import Role
from onnxprof.profiler.findings import DIAGNOSTICS, findings_table
from onnxprof.tuner.fixes import FIXES
from tests import graphs
from tests.passes.fixing import MACHINE, run
from tests.running import need, quick
from tests.slow_models import written

KEYS = {
    "pruned_channels": "unaligned_channels",
    "int4_accuracy_level": "accuracy_level",
    "lstm_as_loop": "recurrent_loop",
}
SAME = "weights_as_inputs einsum weights_dequantised stft signed_activations zipmap training_mode"
KEYS |= {name: name for name in [*SAME.split(), "all_logits"]}


def causes(model, **options):
    return findings_table(quick(model, **options)._tables)


def known(rows):
    return [cause for cause in rows["cause"] if DIAGNOSTICS[cause].role is Role.CAUSE]


@pytest.mark.parametrize("name", KEYS)
def test_the_cause_is_seen_in_the_slow_model_and_not_in_its_twin(name, tmp_path):
    need("avx" in MACHINE.instruction_sets, "an x86 processor")
    for fixed, expected in ((False, [KEYS[name]]), (True, [])):
        result = quick(written(name, tmp_path, fixed)[0], runs=6)
        assert [
            c.key for c in result._recording.measurements[0].causes if c.key != "slow_load"
        ] == expected
        rows = findings_table(result._tables)
        # Noise alone has no time at stake, and comes last.
        assert rows["time_ms"].mask(rows["cause"] == "noise", -np.inf).is_monotonic_decreasing
        if expected and known(rows):
            assert rows["cause"][0] == KEYS[name] and rows["layers"][0]


def test_a_slow_load_is_named_with_both_load_times(tmp_path):
    rows = causes(written("slow_load", tmp_path)[0])
    assert rows["cause"][0] == "slow_load" and "has optimised loads in" in rows["text"][0]


def test_every_case_is_examined_and_a_findings_command_works():
    net = graphs.Net()
    x = net.input("past", ["batch", "length", 256])
    net.add("Einsum", x, net.weight(256, 256), name="it's {mine}", equation="bsi,oi->bso")
    model = graphs.save(net.model(), Path("my model.onnx"))
    brief = ["--runs", "4", "--threads", "1", "--opt", "all", "--provider", "cpu"]
    assert main([str(model), "--dim", "length=1,512", *brief, "--out", "out"]) == 0
    row = pd.read_csv("out/findings.csv").iloc[0]
    assert (row["cause"], row["layers"]) == ("einsum", '["it\'s {mine}"]')
    assert "length=512" in row["case"] and "--dim length=512" in row["command"]
    assert main([*shlex.split(row["command"])[1:], "--runs", "4", "--out", "tuned"]) == 0
    assert "einsum" in pd.read_csv("tuned/fixes.csv")["fix"].tolist()


def test_slicing_before_the_head_gives_the_last_logits(tmp_path):
    path, inputs = written("all_logits", tmp_path)
    from onnxprof.passes.catalogue import all_logits
    from onnxprof.passes.editor import Editor, PassContext

    editor, feed = Editor(onnx.load(path), PassContext()), dict(np.load(inputs))
    all_logits.apply(editor, editor.graph.nodes[-1:])
    last, whole = run(editor.finished(), feed)[0], run(onnx.load(path), feed)[0]
    np.testing.assert_allclose(last, whole[:, -1:], atol=1e-3)


def match(model, **options):
    """Without the one cause that a pause of the machine can give any model."""
    seen = quick(model, **options)._recording.measurements[0].causes
    return [cause.key for cause in seen if cause.key != "slow_load"]


def test_an_unrolled_cell_is_recurrent_and_a_plain_loop_is_not():
    net = graphs.Net()
    x, weight = net.input("x", [1, 8]), net.weight(8, 8)
    for _ in range(20):
        x = net.add("Tanh", net.add("MatMul", x, net.add("Transpose", weight)))
    assert match(net.model()) == ["recurrent_loop"]
    assert match(graphs.looping()) == match(graphs.cnn()) == []


def test_a_head_is_told_from_other_layers():
    net = graphs.Net()
    x = net.add("Gather", net.weight(1200, 1024), net.input("ids", [1, 4], graphs.INT64))
    x = net.add("Dropout", x, net.constant(0, "f"), net.constant(True, bool))
    net.dense(x, 1024, 1024)
    assert match(net.model()) == []
    net = graphs.Net()
    net.dense(net.input("inputs_embeds", [1, 4, 16]), 16, 2000)
    assert match(net.model()) == ["all_logits"]


def test_attention_and_fp16_are_seen():
    from onnxruntime.transformers.float16 import convert_float_to_float16

    assert known(causes(graphs.encoder(), dim={"sequence": 2048})) == ["unfused_attention"]
    assert match(convert_float_to_float16(graphs.cnn())) == ["fp16_in_fp32"]


def test_every_fix_is_documented():
    pages = (Path(__file__).parents[2] / f"docs/{name}.md" for name in ("causes", "experiments"))
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    assert [key for key in (*FIXES, *DIAGNOSTICS) if f"`{key}`" not in text] == []
