"""Repeated blocks, and the findings on decoding."""

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from onnxprof.profiler.blocks import block_names, by_block
from onnxprof.results.measurement import Kernel
from onnxprof.results.recording import Peak
from tests.running import recorded, text_of, timed


def kernel(name, us=100.0, width=8, weights=0):
    outputs = [("float", [1, width])]
    return Kernel(
        name,
        "MatMul",
        [us],
        "cpu",
        "model",
        [name],
        ["MatMul"],
        outputs=outputs,
        parameter_bytes=weights,
    )


def test_a_block_is_one_row_and_its_odd_member_is_named():
    kernels = [
        kernel(f"layers.{i}.fc{j}", 900 if (i, j) == (7, 2) else 100)
        for i in range(30)
        for j in (1, 2)
    ]
    text = text_of(recorded(replace(timed([7.0]), kernels=[*kernels, kernel("head", 500)])))
    assert "layers.*.fc2 (30 layers) MatMul 3.80" in text
    assert "their row: layers.7.fc2 (9.0×)." in text and "head MatMul 0.500" in text


def test_a_group_that_only_has_a_counter_is_named_in_words():
    kernels = [kernel(f"Conv.{i}", width=i // 3) for i in range(6)]
    text = text_of(recorded(replace(timed([1.0]), kernels=kernels)))
    assert "Conv.0 and 2 like it" in text and "Conv.3 and 2 like it" in text and "*" not in text


def test_a_block_shows_its_usual_shape_and_not_that_of_its_slowest_member():
    kernels = [kernel(f"layers.{i}.fc", 100 if i else 900) for i in range(4)]
    rows = recorded(replace(timed([1.2]), kernels=kernels))._tables.kernels_of[0]
    assert list(by_block(rows.assign(shape=["1×16", *["1×8"] * 3]))["shape"]) == ["e.g. 1×8"]
    assert list(by_block(rows.assign(shape="1×8"))["shape"]) == ["1×8"]


def test_layers_of_different_shapes_are_no_repeats():
    assert block_names([kernel(f"features.{i}.conv", width=i) for i in range(9)]) == [None] * 9
    twice = [kernel(f"/blocks.{i}/blocks.{i}.0/Conv") for i in (1, 10, 11)]
    assert set(block_names(twice)) == {"/blocks.*/blocks.*.0/Conv"}


@settings(max_examples=30)
@given(st.lists(st.text("a._/\\[*12", max_size=5), min_size=1, max_size=30))
def test_the_groups_add_up_to_the_whole(names):
    result = recorded(replace(timed([1.0]), kernels=list(map(kernel, names))))
    groups = by_block(result._tables.kernels_of[0])
    assert groups["repeats"].sum() == len(names)
    assert round(groups["time_ms"].sum() * 10) == len(names)


def test_a_step_is_held_against_the_memory_bandwidth():
    kernels = [
        kernel("mlp", 6000, weights=120_000_000),
        kernel("head", 2000, 5000, 40_000_000),
        kernel("rest", 2000),
    ]
    step = replace(
        timed([10.0], phase="decode", precision="fp32", provider="cpu", threads=1), kernels=kernels
    )
    text = " ".join(recorded(step, peaks=[Peak("", "cpu", 1, {"fp32": 100}, 25)]).findings)
    # With a quarter of the bytes, 8 of the 10 ms would become 2.
    assert (
        "160 MB of weights in 8.00 ms (80%). That is 20.0 GB/s, or 80% of this machine's "
        "measured peak" in text
    )
    assert "2.5× as fast" in text and "The language-model head, head, takes 2.00 ms (20%)" in text
