from dataclasses import replace
from pathlib import Path

import onnxruntime as ort
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from onnxprof.errors import InputError
from onnxprof.profiler.opbench import graphs, suites
from onnxprof.profiler.opbench.shapes import ADD_DTYPES, DTYPES, PASSES, Addition, Convolution

TABLE = "name,batch,in_channels,out_channels,size,kernel,stride,pad\na,2,3,8,9x7,3x3,2,1\nb,1,4,4,5x5x5,1,1,0\n"  # noqa: E501


def error_of(built):
    session = ort.InferenceSession(built.model.SerializeToString(), None, ["CPUExecutionProvider"])
    return built.error(session.run(None, built.inputs)[0])


@st.composite
def convolutions(draw):
    axes, groups = draw(st.integers(2, 3)), draw(st.integers(1, 3))

    def sizes(least, most, count=axes):
        return tuple(draw(st.integers(least, most)) for _ in range(count))

    batch, inputs, outputs = sizes(1, 3, 3)
    geometry = sizes(3, 9), sizes(1, 3), sizes(1, 3), sizes(0, 1) * 2, sizes(1, 2)
    shape = Convolution(batch, inputs * groups, outputs * groups, *geometry, groups)
    assume(min(shape.slack) >= 0)
    return shape


@settings(max_examples=120)
@given(convolutions(), st.sampled_from(PASSES), st.sampled_from(DTYPES))
def test_every_pass_and_type_matches_the_definition(shape, pass_, dtype):
    assume(not graphs.why_unavailable(shape, pass_, dtype))
    built = graphs.build(shape, pass_, dtype)
    assert error_of(built) <= built.tolerance


@pytest.mark.parametrize("dtype", ADD_DTYPES)
def test_additions_match_the_definition(dtype):
    built = graphs.build(Addition(1, (8, 8)), "forward", dtype)
    assert error_of(built) <= built.tolerance


@pytest.mark.parametrize("dtype", DTYPES)
def test_padding_on_the_wrong_side_is_caught(dtype):
    shape = Convolution(1, 4, 4, (8, 8), (3, 3), (1, 1), (1, 1, 1, 1), (1, 1))
    right = graphs.build(shape, "forward", dtype)
    wrong = graphs.build(replace(shape, pads=(2, 1, 0, 1)), "forward", dtype)
    assert error_of(replace(right, model=wrong.model)) > right.tolerance


def test_the_published_suites_hold_47_shapes():
    counts = {name: len(entries) for name, entries in suites.built_in().items()}
    assert sum(counts[f"conv-{n}"] for n in ("resnet50", "inception", "convnet", "3d")) == 47


def read(text):
    Path("shapes.csv").write_bytes(text.encode())
    return suites.read_table(Path("shapes.csv"))


@pytest.mark.parametrize(
    "text",
    [
        TABLE.replace(",", ";"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", ", "),
        "\ufeff" + TABLE,
        TABLE.replace("\n", "\r\n"),
        TABLE.replace("in_channels", "In Channels").replace("size", "SIZE").replace("9x7", "9X7"),
        TABLE.replace("\n", "\n\n,,,,,,,\n"),
        "My shapes, by size\n" + TABLE,
        TABLE.replace("\n", ",remarks\n"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(text):
    first, second = read(text)
    assert [first, second] == read(TABLE)
    assert (first.shape.output, second.shape.output) == ((2, 8, 5, 4), (1, 4, 5, 5, 5))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("title\n\n" + TABLE.replace("b,1,4", "b,1,four"), "line 5: in_channels is four"),
        (TABLE.replace("3x3", "30"), "line 2: the kernel is larger"),
        (TABLE.replace("b,", "a,"), "line 3: the name a is already used"),
        (TABLE.replace("stride", "strides"), "Did you mean stride"),
        (TABLE + "c,1,2\n", "line 4: it has 3 cells"),
        ("", "has no header"),
    ],
)
def test_a_bad_row_is_named_by_its_line(text, message):
    with pytest.raises(InputError, match=message):
        read(text)
