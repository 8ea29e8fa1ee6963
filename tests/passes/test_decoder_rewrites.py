"""The rewrites for decoders, over generated shapes and variants."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxprof.graph.model import open_model
from onnxprof.inputs.decoder_io import can_share, generation_for
from onnxprof.passes.editor import open_session
from onnxprof.runtime.workers.script.generation import Generator
from tests import graphs
from tests.decoders import Decoder
from tests.passes.fixing import error, fixed, in_a_branch, layers, normal

SIZES = st.fixed_dictionaries(
    {
        "heads": st.sampled_from([2, 4]),
        "cache_heads": st.sampled_from([1, 2]),
        "size": st.sampled_from([8, 24]),
        "layers": st.integers(1, 2),
        "rotary": st.booleans(),
        "window": st.sampled_from([None, 3]),
    }
)


def feed_for(net, batch, new, past):
    feed = {
        x.name: normal(batch, net.cache_heads, past, net.size, seed=i)
        for i, x in enumerate(net.inputs)
    }
    ids = np.random.default_rng(0).integers(0, 50, (batch, new))
    return feed | {"input_ids": ids, "attention_mask": np.ones((batch, past + new), int)}


@settings(max_examples=30)
@given(SIZES, st.sampled_from([(2, 5, 0), (3, 1, 6), (1, 4, 5), (1, 1, 0)]), st.booleans())
def test_attention(sizes, call, nested):
    net = Decoder(**sizes)
    model = in_a_branch(net.whole()) if nested else net.whole()
    after, feed = fixed("decoder_attention", model), feed_for(net, *call)
    assert not {"Softmax", "Neg"} & set(layers(after).values())
    assert layers(after)["layers.0.softmax"] == "GroupQueryAttention"
    # A position that is hidden, as padding is.
    feed["attention_mask"][0, 1:-1][:1] = 0
    assert error(model, after, feed) < 1e-4


@pytest.mark.parametrize("nested", [False, True])
def test_a_caller_that_feeds_the_cache_may_add_several_tokens_to_a_batch(nested):
    net = Decoder()
    model = in_a_branch(net.whole()) if nested else net.whole()
    after = fixed("decoder_attention", model, [feed_for(net, 1, 1, 6)])
    assert "GroupQueryAttention" in layers(after).values()
    assert max(error(model, after, feed_for(net, *x)) for x in ((2, 1, 6), (2, 3, 6))) < 1e-4


@pytest.mark.parametrize(
    "variant", [{"causal": False}, {"capped": True}, {"size": 12}, {"fused": True}]
)
def test_attention_that_the_fused_kernel_cannot_compute_is_left_alone(variant):
    assert fixed("decoder_attention", Decoder(**variant).whole()) is None


@settings(max_examples=8)
@given(SIZES)
def test_the_fused_model_can_share_its_cache(sizes):
    before, found = Decoder(**sizes).whole(), []
    for proto, shared in ((before, False), (fixed("decoder_attention", before), True)):
        with tempfile.TemporaryDirectory() as folder:
            model = open_model(graphs.save(proto, Path(folder, "m.onnx")), "m", Path(folder))
            wiring = generation_for(model, Path(folder)).wiring | {"shared": shared, "device": []}
        assert can_share(model) == shared
        steps = Generator({"decoder": open_session(proto)}, wiring).steps(
            {"input_ids": [[3, 4], [9, 1]]}, 6
        )
        found.append([step.logits[:, -1].copy() for step in steps])
    np.testing.assert_allclose(*found, atol=1e-4)


@settings(max_examples=8)
@given(SIZES, st.booleans())
def test_fine_blocks(sizes, calibrated):
    net = Decoder(**sizes | {"heads": 4, "size": 24})
    feed = feed_for(net, 1, 6, 0)
    after = fixed("weights_8bit_fine", net.whole(), [feed] * calibrated)
    assert layers(after)["lm_head"] == "MatMulNBits" and 0 < error(net.whole(), after, feed) < 0.1
    assert fixed("weights_8bit_fine", graphs.mlp()) is None
