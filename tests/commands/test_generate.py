"""`--generate`, on each kind of decoder and in each command."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import onnxprof
from onnxprof.bench.token_check import TokenChecker
from onnxprof.inputs.sources.file_names import decoders_among
from onnxprof.runtime.workers.script.arrays import save_arrays
from tests import graphs
from tests.decoders import Decoder, translated, translator, without_cache
from tests.running import quick, text_of

pytestmark = pytest.mark.usefixtures("no_report")
PROMPT = [5, 9, 31, 2, 17]
BRIEF = {"provider": "cpu", "threads": 1, "runs": 1, "warmup": 0}


def prompt_file():
    """The prompt is the row of median length, and is padded."""
    ids = [[1, 2, 0, 0, 0, 0], [0, *PROMPT], [4] * 6]
    np.savez("prompts.npz", input_ids=ids, attention_mask=np.array(ids) > 0)
    return "prompts.npz"


@pytest.mark.e2e
@pytest.mark.parametrize("fused", [False, True])
def test_a_decoder_generates_what_it_would_without_its_cache(fused):
    model = graphs.save(Decoder(fused=fused).whole(), Path("tiny/model.onnx"))
    Path("tiny/genai_config.json").write_text(
        json.dumps({"search": {"past_present_share_buffer": True}})
    )
    result = quick("tiny", generate=8, inputs=prompt_file(), batch=2)
    whole, steps = result.cases.iloc[0], result.steps
    assert list(result.cases["variant"]) == ["generate", "prefill", "decode"]
    assert list(steps["token"]) == without_cache(model, PROMPT, 8) and steps["token"].nunique() > 2
    assert list(steps["context"]) == list(range(5, 13))
    # Three layers of keys and values, each of 2 sequences, 2 heads, 12 tokens and 16 floats.
    assert whole["cache_mb"] == 3 * 2 * 2 * 2 * 12 * 16 * 4 / 1e6
    assert result._recording.measurements[0].generation.shared == fused
    later = [turn.steps_ms[1:] for turn in result._recording.measurements[0].turns]
    assert whole["tokens_per_s"] == pytest.approx(np.median(2 * 7e3 / np.sum(later, axis=1)))
    assert whole["first_token_ms"] == steps["latency_ms"][0]
    assert result.kernels["case"].nunique() == 2
    assert (result.kernels["block"] == "layers.*.mlp").sum() == 2 * 3
    assert result.plot.steps().axes[0].has_data()
    assert "tokens/s" in text_of(onnxprof.load(result.save("out").parent))


@pytest.mark.e2e
@pytest.mark.parametrize("merged", [False, True])
def test_an_encoder_with_its_decoder(merged, tmp_path):
    folder = translator(tmp_path / "translator", merged)
    np.savez("prompt.npz", input_ids=PROMPT)
    result = quick(folder, generate=6, inputs="prompt.npz")
    assert list(result.steps["token"]) == translated(folder, PROMPT, 6)
    assert list(result.cases["variant"]) == ["generate", "encode", "prefill", "decode"]
    assert {*result.cases["status"]} == {"ok"} and {*result.cases["model"]} == {"translator"}


@pytest.mark.e2e
def test_it_sweeps_the_prompt_and_the_count():
    result = quick(
        Decoder(layers=1).whole(), generate=[1, 3], dim={"sequence_length": [2, 7]}, runs=1
    )
    whole = result.cases.dropna(subset="cache_mb")
    assert whole[["prompt_tokens", "generate"]].values.tolist() == [[2, 1], [2, 3], [7, 1], [7, 3]]
    assert list(whole["tokens_per_s"].isna()) == [True, False, True, False]


def test_any_other_model_is_told_what_it_lacks(tmp_path):
    folder = translator(tmp_path / "translator", merged=False)
    (folder / "encoder_model.onnx").unlink()
    headless = Decoder(layers=1).whole()
    headless.graph.node[-1].output[0] = headless.graph.output[0].name = "last_hidden_state"
    for model, lack in (
        (graphs.cnn(), "takes no token ids, only x"),
        (graphs.encoder(), "takes no key-value cache"),
        (headless, "returns no logits"),
        (folder, "needs its encoder, encoder_model.onnx"),
    ):
        with pytest.raises(ValueError, match=f"cannot generate: it {lack}"):
            quick(model, generate=2)
    np.savez("odd.npz", input_ids=[[1, 2], [3, 999]])
    with pytest.raises(
        ValueError, match=r"Row 1 of odd\.npz has a token id outside the model's vocabulary of 50"
    ):
        quick(Decoder(layers=1).whole(), generate=2, inputs="odd.npz")
    with pytest.raises(ValueError, match="does not take --generate"):
        onnxprof.benchmark_ops("conv-resnet50", generate=2)


def test_of_an_exports_files_the_decoder_is_chosen():
    files = ["e/encoder_model.onnx", "e/decoder_model.onnx", "e/decoder_with_past_model.onnx"]
    assert decoders_among(files) == files[2:]
    merged = ["e/decoder_model_merged_int8.onnx", "e/decoder_model_merged.onnx"]
    assert decoders_among(files + merged) == merged[1:]


def test_the_error_is_the_worse_of_the_distance_and_the_disagreement():
    def evaluation(actual, expected):
        for name, shares in (("a.npz", actual), ("e.npz", expected)):
            save_arrays(Path(name), {"logits": np.log(shares) + len(actual)})
        return TokenChecker.evaluation(None, [], [(Path("a.npz"), Path("e.npz"))]).agreed

    near = evaluation([[0.7, 0.3], [0.2, 0.8]], [[0.6, 0.4], [0.2, 0.8]])
    assert (near.error, near.top1) == (pytest.approx(0.05), 1)
    assert evaluation([[0.51, 0.49], [0.2, 0.8]], [[0.49, 0.51], [0.2, 0.8]]).error == 0.5
    assert evaluation([[0.5, 0.3, 0.2]], [[0.5, 0.5]]) is None


@pytest.mark.e2e
def test_compare_feeds_both_sides_the_same_tokens():
    model = Decoder(layers=1).whole()
    result = onnxprof.compare(
        model, precision=["fp32", "int8"], generate=30, inputs=prompt_file(), **BRIEF
    )
    b = result.cases.iloc[1]
    assert len(result.comparison) == 3 and b["tokens_per_s"] > 0
    # Left to their own choices, the two would part at the first difference and never meet again.
    assert 0 < b["output_error"] < 0.2 and b["top1_agreement"] >= 1 - b["output_error"]


@pytest.mark.e2e
def test_tune_tries_the_decoders_fixes_and_best_py_generates():
    model = graphs.save(Decoder().whole(), Path("tiny.onnx"))
    # With --runs, the budget only has to be one that never runs out.
    options = BRIEF | {"runs": 2, "budget": 600}
    result = onnxprof.tune(model, generate=8, inputs=prompt_file(), out="out", **options)
    fixes = result.fixes.set_index("fix")
    assert fixes.loc["decoder_attention", "output_error"] < 1e-4
    assert fixes.loc["weights_8bit", "reason"] == "needs --max-error or --max-drop"
    tokens = runpy.run_path("out/best.py")["generator"]().generate({"input_ids": [PROMPT]}, 8)
    assert tokens.tolist() == [without_cache(model, PROMPT, 8)]
    shared = onnxprof.tune(Decoder(layers=1, fused=True).whole(), generate=4, **options).fixes
    assert shared.set_index("fix").loc["shared_cache", "output_error"] < 1e-4


@pytest.mark.e2e
def test_resume_times_a_generation_again_that_was_killed_after_one_round():
    graphs.save(Decoder().whole(), Path("tiny/model.onnx"))
    onnxprof.profile("tiny", generate=3, out="out", **BRIEF | {"runs": 2})
    saved = json.loads(Path("out/profile.json").read_text()) | {"interrupted": True}
    del saved["measurements"][0]["turns"][1:]
    Path("out/profile.json").write_text(json.dumps(saved))
    measurements = onnxprof.profile(resume="out")._recording.measurements
    assert [len(m.turns) for m in measurements if m.case.phase == "generate"] == [2]
