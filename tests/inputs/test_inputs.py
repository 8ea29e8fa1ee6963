import numpy as np
import onnx
import onnxruntime.datasets
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnxprof.errors import InputError
from onnxprof.inputs.workload import Guess
from onnxprof.report.case_tables import input_line
from tests import graphs
from tests.graphs import INT64, Net
from tests.inputs.shortcuts import planner_of
from tests.running import quick, text_of


def planned(model, batch=2, data=None, **options):
    """The arrays that each point of the sweep would be fed."""
    planner = planner_of(model, data, **options)
    return [planner.workload(point, Guess()).arrays(batch) for point in planner.points()]


def shapes(arrays):
    return {name: array.shape for name, array in arrays.items()}


def taking(shape, name="x", kind=TensorProto.FLOAT):
    net = Net()
    net.add("Identity", net.input(name, shape, kind))
    return net.model(kinds=[kind])


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        (["N", 3, "H", "W"], (2, 3, 224, 224)),
        ([-1, "?", "?", 3], (2, 224, 224, 3)),
        (["d", 3, "d", "d"], (2, 3, 224, 224)),
        (["seq_len", "batch_size", 16], (128, 2, 16)),
        (["batch", "samples"], (2, 16000)),
        (["sequence_length", 576], (128, 576)),
        (["batch", 0], (2, 0)),
        ([], ()),
    ],
)
def test_free_axes_get_realistic_sizes(declared, expected):
    assert shapes(planned(taking(declared))[0]) == {"x": expected}


def test_tokens_stay_inside_their_table_and_masks_are_ones():
    (arrays,) = planned(graphs.encoder())
    assert shapes(arrays) == {"input_ids": (2, 128), "attention_mask": (2, 128)}
    assert (arrays["input_ids"].min(), arrays["input_ids"].max()) == (0, 49)
    assert arrays["attention_mask"].all()


def test_a_recurrent_layer_has_its_batch_second_and_lengths_that_match():
    net = Net()
    x, lengths = net.input("x", [None, None, 4]), net.input("lengths", [None], TensorProto.INT32)
    net.add("RNN", x, net.weight(1, 3, 4), net.weight(1, 3, 3), "", lengths, hidden_size=3)
    (arrays,) = planned(net.model())
    assert (arrays["x"].shape, list(arrays["lengths"])) == ((128, 2, 4), [128, 128])


def test_a_decoder_has_a_prefill_and_a_decode_case():
    prefill, decode = (list(shapes(arrays).values()) for arrays in planned(graphs.decoder()))
    assert prefill == [(2, 128), (2, 0, 8), (2, 128)]
    assert decode == [(2, 1), (2, 128, 8), (2, 129)]


@pytest.mark.e2e
def test_both_phases_of_a_decoder_are_run():
    cases = quick(graphs.decoder()).cases
    assert dict(zip(cases["variant"], cases["macs"], strict=True)) == {
        "prefill": 128 * 128 * 8,
        "decode": 129 * 8,
    }


def test_flags_override_the_guesses():
    options = {"shape": {"input_ids": [1, 3]}, "value": {"input_ids": ["4", "5", "6"]}}
    (arrays,) = planned(graphs.encoder(), **options)
    assert (arrays["input_ids"].tolist(), arrays["attention_mask"].shape) == (
        [[4, 5, 6]] * 2,
        (2, 3),
    )


@pytest.mark.e2e
def test_a_dimension_can_be_swept():
    result = quick(graphs.encoder(), dim={"sequence": [4, 8]})
    for table in (result.cases, result.kernels, result.op_types, result.modules):
        assert list(table["dims"].unique()) == ["sequence=4", "sequence=8"]
    line = input_line(result._tables, 0)
    assert "(sequence=4): " in line and line.endswith("Change them with --dim.")
    assert set(result.scaling["axis"]) == {"sequence"}
    assert result.plot.latency().axes[0].get_xlabel() == "sequence"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": {"seq": 3}}, "choices are sequence, batch"),
        ({"shape": {"ids": [1, 3]}}, "input_ids, attention_mask"),
        ({"shape": {"input_ids": [3]}}, r"needs \[batch, sequence\]"),
        ({"value": {"input_ids": "1.5"}}, "does not fit"),
    ],
)
def test_wrong_flags_list_what_is_right(options, message):
    with pytest.raises(InputError, match=message):
        planned(graphs.encoder(), **options)


def test_the_users_data_is_converted_and_repeated(tmp_path):
    np.savez("data.npz", np.arange(4.0).reshape(2, 2))
    (tmp_path / "set").mkdir()
    onnx.save_tensor(numpy_helper.from_array(np.arange(4.0).reshape(2, 2)), "set/input_0.pb")
    for data in ("data.npz", "set"):
        (arrays,) = planned(taking(["batch", 2]), batch=3, data=data)
        assert (arrays["x"].dtype, arrays["x"].tolist()) == ("float32", [[0, 1], [2, 3], [0, 1]])


def test_data_that_would_be_changed_or_unpickled_is_refused():
    np.savez("fractions.npz", x=[[0.5]])
    np.savez("objects.npz", x=np.array([{}]))
    for data, message in (("fractions.npz", "do not fit"), ("objects.npz", "Python objects")):
        with pytest.raises(InputError, match=message):
            planned(taking(["batch", 1], kind=INT64), data=data)


@pytest.mark.e2e
def test_every_kind_of_input_and_output_runs():
    net = Net()
    tensor = helper.make_tensor_type_proto(TensorProto.FLOAT, [2])
    net.inputs += [
        helper.make_value_info("items", helper.make_sequence_type_proto(tensor)),
        helper.make_value_info("maybe", helper.make_optional_type_proto(tensor)),
    ]
    outputs = [
        net.add("Identity", net.input("text", [2], TensorProto.STRING)),
        net.add("Not", net.input("flag", [], TensorProto.BOOL)),
        net.add("OptionalGetElement", "maybe"),
    ]
    more = net.add("SequenceInsert", "items", outputs[-1])
    model = net.model(*outputs, kinds=[TensorProto.STRING, TensorProto.BOOL])
    model.graph.output.append(helper.make_value_info(more, net.inputs[0].type))
    assert quick(model).cases["status"][0] == "ok"


@pytest.mark.e2e
def test_another_guess_is_tried_when_the_first_fails():
    net = Net()
    net.dense(net.add("Flatten", net.input("x", ["n", 1, "h", "w"])), 28 * 28, 10)
    assert quick(net.model())._recording.measurements[0].inputs[0].shape == [1, 1, 28, 28]


@pytest.mark.e2e
def test_the_branch_that_ran_is_shown_and_a_value_changes_it():
    guessed, given = quick(graphs.branching()), quick(graphs.branching(), value={"sr": 8000})
    assert ["wide"] in list(guessed.kernels["layers"])
    assert ["narrow"] in list(given.kernels["layers"])
    assert "then_branch of choose" in text_of(guessed)
    assert "had to guess: the values of sr" in text_of(guessed)
    assert "had to guess" not in text_of(given)


@pytest.mark.e2e
@pytest.mark.parametrize("name", ["logreg_iris.onnx", "mul_1.onnx", "sigmoid.onnx"])
def test_the_runtimes_own_examples_need_no_flags(name):
    assert quick(onnxruntime.datasets.get_example(name)).cases["status"][0] == "ok"
