from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxprof
from tests import graphs
from tests.rules.fixing import fixed, normal, run

ENCODER = """
<ir_version: 8, opset_import: ["": {opset}]>
encoder (int64[rows, length] ids, int64[rows, length] attention_mask) => ({outputs}) {{
    x = Gather(table, ids)
    kept = Cast<to = 1>(attention_mask)
    shape = Constant<value = int64[3] {{0, 0, 1}}>()
    weights = Reshape(kept, shape)
    across = Transpose<perm = [0, 2, 1]>(weights)
    sum = MatMul(across, x)
    tokens = Add(x, sum)
    pooled = Flatten(sum)
}}
"""
POOLED, TOKENS = "float[rows, 4] pooled", "float[rows, length, 4] tokens"


def encoder(*outputs, opset=17):
    model = onnx.parser.parse_model(ENCODER.format(opset=opset, outputs=", ".join(outputs)))
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(9, 4), "table"))
    return model


def batch(seed, rows=6, length=12):
    random = np.random.default_rng(seed)
    mask = np.arange(length) < random.integers(1, length + 1, (rows, 1))
    return {"ids": random.integers(0, 9, (rows, length)), "attention_mask": mask.astype(int)}


@settings(max_examples=25)
@given(st.integers(1, 40), st.integers(1, 30), st.sampled_from([11, 17]), st.booleans())
def test_any_mask_gives_the_same_outputs_where_it_is_on(rows, length, opset, holes):
    model, feed = encoder(POOLED, TOKENS, opset=opset), batch(rows, rows, length)
    feed["attention_mask"] *= normal(rows, length) > (0 if holes else -9)
    onnx.checker.check_model(after := fixed("cut_padding", model), full_check=True)
    on = feed["attention_mask"] == 1
    (pooled, tokens), expected = run(after, feed), run(model, feed)
    np.testing.assert_allclose(pooled, expected[0], atol=1e-5)
    np.testing.assert_allclose(tokens[on], expected[1][on], atol=1e-5)


def test_a_model_without_a_mask_is_left_alone():
    assert fixed("cut_padding", graphs.mlp(rows="rows")) is None


@pytest.mark.parametrize(
    ("output", "fix", "tried"),
    [(POOLED, None, True), (TOKENS, None, False), (TOKENS, "cut_padding", True)],
)
def test_outputs_at_padded_positions_only_change_if_that_is_asked_for(output, fix, tried):
    Path("samples").mkdir()
    for seed in range(4):
        np.savez(f"samples/{seed}.npz", **batch(seed))
    model = graphs.save(encoder(output), Path("model.onnx"))
    options = {"inputs": "samples", "runs": 2, "threads": 1, "provider": "cpu", "opt": "all"}
    row = (
        onnxprof.tune(model, goal="latency", fix=fix, **options)
        .fixes.set_index("fix")
        .loc["cut_padding"]
    )
    assert row["output_error"] < 1e-5 if tried else "needs a program's proof" in row["reason"]
