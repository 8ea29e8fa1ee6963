from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxprof
from onnxprof.bench.statistics import Estimate
from onnxprof.errors import NothingToFix
from onnxprof.tuner import verdicts
from tests import graphs
from tests.passes.exactness import assert_exact
from tests.passes.fixing import error, fixed, normal, run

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


def test_positions_past_the_longest_row_are_not_computed():
    model, feed = encoder(TOKENS), batch(0)
    feed["attention_mask"][:, 8:] = 0
    assert run(model, feed)[0][:, 8:].all()
    assert not run(fixed("cut_padding", model), feed)[0][:, 8:].any()


def scorer(query_length, length):
    """Return a model that scores a query against a document. Its mask covers only the latter."""
    net = graphs.Net()
    query = net.input("query", ["rows", query_length, 4])
    words = net.add("Gather", net.weight(9, 4), net.input("ids", ["rows", length], graphs.INT64))
    kept = net.add("Cast", net.input("attention_mask", ["rows", length], graphs.INT64), to=1)
    document = net.add("MatMul", net.add("Unsqueeze", kept, net.constant([1])), words)
    scores = net.add("Mul", net.add("ReduceSum", query, net.constant([1])), document)
    net.dense(net.add("Flatten", scores), 4, 4)
    return net.model()


@pytest.mark.parametrize("names", [("query_length", "length"), ("length", "length"), (None, None)])
@pytest.mark.parametrize("query_length", [12, 20])
def test_an_input_that_the_mask_does_not_cover_is_not_cut(names, query_length):
    model, feed = scorer(*names), batch(0, rows=1) | {"query": normal(1, query_length, 4)}
    feed["attention_mask"][:, 3:] = 0
    assert error(model, fixed("cut_padding", model, [feed]), feed) < 1e-5


def test_the_outputs_agree_at_any_size_and_scale():
    cases = [(encoder(POOLED, TOKENS, opset=opset), batch(0)) for opset in (11, 17)]
    for names in (("query_length", "length"), ("length", "length"), (None, None)):
        cases.append((scorer(*names), batch(0) | {"query": normal(6, 12, 4)}))
    assert_exact("cut_padding", cases)


def test_a_quantized_model_is_cut_though_its_rounding_depends_on_the_batch():
    model, feed = scorer("query_length", "length"), batch(0) | {"query": normal(6, 5, 4)}
    quantized = fixed("int8_dynamic", model)
    assert error(quantized, fixed("cut_padding", quantized), feed) < 0.1


def test_a_model_that_reads_the_padded_positions_is_left_alone():
    net = graphs.Net()
    x, mask = (net.input(name, ["rows", "length"]) for name in ("x", "attention_mask"))
    net.add("ReduceSum", net.add("Add", x, mask), net.constant([1]))
    with pytest.raises(NothingToFix, match="without its padding"):
        fixed("cut_padding", net.model())


@pytest.mark.parametrize("shape", [(0, 12), (6, 0)])
def test_an_empty_batch_gives_empty_outputs(shape):
    model = encoder(POOLED, TOKENS)
    feed = dict.fromkeys(("ids", "attention_mask"), np.ones(shape, int))
    assert error(model, fixed("cut_padding", model), feed) == 0


def test_a_model_without_a_mask_is_left_alone():
    assert fixed("cut_padding", graphs.mlp(rows="rows")) is None


@pytest.mark.e2e
@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    ("output", "asked", "tried"),
    [
        (POOLED, {}, True),
        (TOKENS, {}, False),
        (TOKENS, {"max_drop": 0.01}, False),
        (TOKENS, {"max_error": 1e-3}, False),
        (TOKENS, {"fix": "cut_padding"}, True),
    ],
)
def test_outputs_at_padded_positions_change_only_if_asked_for(output, asked, tried, monkeypatch):
    def cost_ratio(best, candidate, _):
        cuts = "cut_padding" in candidate.case.fixes and "cut_padding" not in best.case.fixes
        return Estimate(0.5, 0.4, 0.6) if cuts else Estimate(2, 1.9, 2.1), ""

    monkeypatch.setattr(verdicts, "cost_ratio", cost_ratio)
    Path("samples").mkdir()
    for seed in range(4):
        np.savez(f"samples/{seed}.npz", **batch(seed))
    model = graphs.save(encoder(output), Path("model.onnx"))
    options = {"inputs": "samples", "runs": 2, "threads": 1, "provider": "cpu", "opt": "all"}
    row = (
        onnxprof.tune(model, goal="latency", **asked, **options)
        .fixes.set_index("fix")
        .loc["cut_padding"]
    )
    assert row["output_error"] < 1e-5 if tried else row["status"] == "not proven"
