"""Folders of samples as people lay them out. Each is read as it was meant, or refused."""

# ruff: noqa: E501

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image

from onnxprof.errors import InputError
from onnxprof.graph.model import open_model
from onnxprof.inputs.declared import Declared
from onnxprof.inputs.hints import stated_guesses
from onnxprof.inputs.images import Preprocessing, _from_config, classes_of, read_image
from onnxprof.inputs.user_data import Reader
from onnxprof.report.case_tables import input_line
from tests import graphs
from tests.running import quick, text_of

ONE, TWO = ["x"], ["input_ids", "attention_mask"]


def declared(names, dtype="f4"):
    return [Declared(name, np.dtype(dtype), None) for name in names]


def lay_out(files):
    """Each file holds its own place in the list. After a colon is a tensor's own name."""
    for number, text in enumerate(files.split()):
        name, _, own = text.partition(":")
        (path := Path("data", name)).parent.mkdir(parents=True, exist_ok=True)
        array = np.float32([number])
        if name.endswith(".pb"):
            onnx.save_tensor(numpy_helper.from_array(array, own), path)
        else:
            with path.open("wb") as file:
                (np.savez if name.endswith(".npz") else np.save)(file, array)
    return Path("data")


@pytest.mark.parametrize(
    ("inputs", "files", "samples"),
    [
        (TWO, "input_ids.npy attention_mask.npy", [[0, 1]]),
        (TWO, "Input_IDs.NPY attention-mask.npy logits.npy", [[0, 1]]),
        (TWO, "input_ids.npz attention_mask.npz", [[0, 1]]),
        (TWO, (
            "a/input_ids.npy a/attention_mask.npy b/input_ids.npy b/attention_mask.npy"
        ), [[0, 1], [2, 3]]),
        (TWO, (
            "input_ids/2.npy attention_mask/2.npy input_ids/10.npy attention_mask/10.npy"
        ), [[0, 1], [2, 3]]),
        (TWO, (
            "input_ids_0.npy attention_mask_0.npy input_ids_1.npy attention_mask_1.npy"
        ), [[0, 1], [2, 3]]),
        (TWO, "7.input_ids.npy 7.attention_mask.npy", [[0, 1]]),
        (TWO, "input_0.npy input_1.npy output_0.npy", [[0, 1]]),
        (TWO, "input_0.pb:attention_mask input_1.pb:input_ids", [[1, 0]]),
        (TWO, "row1.npy row2.npy", [[0], [1]]),
        (["input_1", "input_2"], "input_0.pb input_1.pb", [[0, 1]]),
        (["input_1", "input_2"], "input_1.npy input_2.npy", [[0, 1]]),
        (ONE, "input_0.npy output_0.npy input_1.npy output_1.npy", [[0], [2]]),
        (ONE, "cat.npy dog.npy expected.npy", [[0], [1]]),
        (ONE, "X_test.npy y_test.npy", [[0]]),
        (TWO, "input_ids/val/0.npy attention_mask/val/0.npy", [[0, 1]]),
        (["input.1"], "input_0.npy input_1.npy input_2.npy", [[0], [1], [2]]),
        (["input_1"], "input_0.pb input_1.pb input_2.pb", [[0], [1], [2]]),
        (["image"], "image_1.npy image_1_mask.npy labels/image_1.npy", [[0]]),
        (ONE, "images/cat/1.npy labels/cat/1.npy", [[0]]),
        (ONE, "mask/1.npy no_mask/1.npy", [[0], [1]]),
        (ONE, "bare/1.npy with_mask/1.npy", [[0], [1]]),
        (ONE, "output_0.npy output_1.npy", [[0], [1]]),
        (ONE, "input_0.pb input_1.pb input_2.pb output_0.pb", [[0], [1], [2]]),
        (ONE, "input_0.pb:x input_1.pb:x", [[0], [1]]),
        (ONE, "input_0.pb:x input_1.pb:other", [[0]]),
        (ONE, "a.pb b.pb output.pb", [[0], [1]]),
    ],
)  # fmt: skip
def test_a_layout_is_read_as_it_was_meant(inputs, files, samples):
    reader = Reader(declared(inputs))
    data = reader.read(lay_out(files))
    assert [[x.arrays[name][0] for name in inputs if name in x.arrays] for x in data] == samples
    assert len({sample.name for sample in data}) == len(data)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("ids.npy mask.npy", "which input ids.npy, mask.npy in data is for"),
        ("input_ids.npy mask.npy", "which input mask.npy"),
        ("input_0.pb input_1.pb input_2.pb input_3.pb", "which input input_2.pb, input_3.pb"),
        ("input_0.pb:input_ids input_1.pb:input_ids", "both hold input_ids"),
        ("a/input_ids.npy a/attention_mask.npy b/input_ids.npy", "every sample the same inputs"),
    ],
)
def test_an_ambiguous_layout_is_named(files, message):
    with pytest.raises(InputError, match=message):
        Reader(declared(TWO)).read(lay_out(files))


@pytest.mark.parametrize("files", ["x.npy mean.npy", "x_0.npy answer_0.npy", "x/1.npy depth/1.npy"])
def test_a_file_beside_a_named_input_is_not_guessed_at(files):
    with pytest.raises(InputError, match="is unknown which input"):
        Reader(declared(ONE)).read(lay_out(files))


@pytest.mark.parametrize(
    "files",
    [
        "images/a.npy images/b.npy labels/a.npy labels/b.npy",
        "a.npy b.npy a_labels.npy b_labels.npy",
        "test_images.npy train_images.npy test_labels.npy train_labels.npy",
    ],
)
def test_labels_are_matched_by_their_words(files):
    data = Reader(declared(ONE), labels="labels").read(lay_out(files))
    assert [sample.extras["labels"][0] for sample in data] == [2, 3]


def test_labels_find_their_samples_and_strays_are_named():
    reader = Reader(declared(ONE), labels="label")
    data = reader.read(lay_out("img_1.npy img_2.npy label_2.npy label_1.npy output_9.npy"))
    assert [sample.extras["label"][0] for sample in data] == [3, 2]
    assert reader.notes == [
        "Skipped 1 file in data that onnxprof does not recognize as model inputs: output_9.npy."
    ]


def test_links_are_followed_once():
    lay_out("a/1.npy").rename("elsewhere")
    lay_out("b/1.npy")
    Path("data/linked").symlink_to(Path("elsewhere").absolute())
    Path("data/b/loop").symlink_to("..")
    names = [sample.name for sample in Reader(declared(ONE)).read(Path("data"))]
    assert names == ["b", "linked/a"]


def damaged(path):
    np.savez_compressed(path, x=np.arange(5000.0))
    content = path.read_bytes()
    path.write_bytes(content[:70] + bytes(range(200)) + content[270:])


def saving(array):
    return lambda path: np.savez(path, x=array)


@pytest.mark.parametrize(
    ("dtype", "write", "message"),
    [
        ("f2", saving([1.0, 1e5]), "up to 100000, too large for the model's float16"),
        ("f4", saving([1e300]), "too large for the model's float32"),
        ("f4", saving([1j]), "is complex128"),
        ("f4", saving(np.zeros(2, [("a", "f4"), ("b", "i4")])), "with the fields a, b"),
        ("f4", saving(np.zeros(2, ml_dtypes.bfloat16)), "how numpy saves bfloat16"),
        ("f4", saving(np.array([[1], [1, 2]], object)), "different shapes in a file each"),
        ("O", saving(np.array(["a"], object)), r"Save text as array\.astype\(str\)"),
        ("O", saving([b"\xff"]), "not UTF-8"),
        ("f4", damaged, "is damaged"),
        ("f4", lambda path: path.write_text(""), "is damaged"),
        ("f4", lambda path: path.write_text("version https://git-lfs.github.com/"), "git lfs pull"),
    ],
)
def test_an_unusable_array_gets_its_own_cause(dtype, write, message):
    write(path := Path("a.npz"))
    with pytest.raises(InputError, match=message):
        Reader(declared(ONE, dtype)).read(path)


def test_utf8_bytes_are_text_and_a_bfloat16_tensor_is_numbers():
    np.savez("a.npz", x=[["né".encode()]])
    assert Reader(declared(ONE, "O")).read(Path("a.npz"))[0].arrays["x"].tolist() == [["né"]]
    onnx.save_tensor(numpy_helper.from_array(np.array([1.5], ml_dtypes.bfloat16)), "a.pb")
    assert Reader(declared(ONE)).read(Path("a.pb"))[0].arrays["x"].tolist() == [1.5]


@pytest.mark.e2e
def test_a_generated_mask_is_not_called_the_users():
    np.save("input_ids.npy", np.ones((1, 5), int))
    tables = quick(graphs.encoder(), inputs="input_ids.npy")._tables
    assert input_line(tables, 0).endswith(", with generated values for attention_mask.")
    assert input_line(tables, 0).startswith("Timed on your inputs: ")


@pytest.mark.parametrize(
    "text",
    [
        '{"image_size": 384.0}',
        '{"Image_Size": "384.0"}',
        '{"image_size": ["384", 3.84e2]}',
        '\ufeff{"size": {"height": 384.0, "width": 384}}',
    ],
)
def test_a_size_in_a_config_counts_however_it_is_written(mlp_file, tmp_path, text):
    Path("config.json").write_text(text, encoding="utf-8")
    roles = {"height": "image", "width": "image"}
    (guess,) = stated_guesses(open_model(mlp_file, "mlp", tmp_path), roles)
    assert dict(guess.stated) == {"height": 384, "width": 384}


@pytest.mark.e2e
def test_a_config_that_cannot_be_read_is_named(mlp_file):
    Path("config.json").write_text('{"image_size": 384,}')
    assert "config.json is not a JSON object" in text_of(quick(mlp_file))


def images(*names):
    for number, name in enumerate(names):
        (path := Path("images", name)).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(256, size=(301, 450, 3), dtype="u1")
        Image.fromarray(pixels).save(path)


CONFIG = {"size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "do_normalize": True}


@pytest.mark.e2e
def test_images_are_prepared_by_the_config_and_labeled_by_their_folders():
    model = graphs.save(graphs.cnn(), Path("net/model.onnx"))
    images("Class_3/a.PNG", "Class_3/b.jpg", "seven/a.webp")
    np.save("images/labels.npy", [1])
    with pytest.raises(InputError, match=r"no preprocessor_config\.json .* onnxprof run"):
        quick(model, inputs="images")
    Path("net/preprocessor_config.json").write_text(json.dumps(CONFIG))
    assert "add --labels subfolders" in text_of(quick(model, inputs="images"))
    names = {str(index): f"class {index}" for index in range(10)} | {"7": "class 7, seven"}
    Path("net/config.json").write_text(json.dumps({"id2label": names}))
    result = quick(model, inputs="images", precision="fp16")
    assert "Class_3 is class 3, seven is class 7" in text_of(result)
    assert result.cases["samples"][0] == 3 and "not inputs of the model" not in text_of(result)


@pytest.mark.extra
def test_images_are_prepared_as_torchvision_does():
    import msgspec
    import torchvision

    from onnxprof.inputs.sources.export_job import ExportJob
    from onnxprof.inputs.sources.torchvision_model import preprocessing

    images("a.png")
    path, declared = Path("images/a.png"), Declared("x", np.dtype("f4"), [1, 3, None, None])
    for name, weights in (("resnet50", "DEFAULT"), ("efficientnet_b1", "IMAGENET1K_V1")):
        how = msgspec.convert(
            preprocessing(ExportJob("torchvision", name, "", weights)), Preprocessing
        )
        steps = torchvision.models.get_model_weights(name)[weights].transforms()
        assert read_image(path, how, declared)[0] == pytest.approx(
            steps(Image.open(path)).numpy(), abs=1e-5
        )


@pytest.mark.parametrize(
    ("more", "outcome"),
    [
        ({}, ((16, 16), ())),
        ({"size": 224, "crop_pct": 0.875}, ((256,), (224, 224))),
        ({"size": {"shortest_edge": 256}, "crop_size": 224}, ((256,), (224, 224))),
        ({"size": 256, "crop_size": 224, "image_processor_type": "DeiTImageProcessor"}, ((256, 256), (224, 224))),
        ({"size": {"shortest_edge": 9}, "image_processor_type": "LevitImageProcessor"}, "way of its own"),
        ({"do_flip_channel_order": True}, "it sets do_flip_channel_order"),
        ({"rescale_factor": np.nan}, "its rescale_factor is NaN, and must be finite"),
        ({"rescale_factor": np.nan, "do_rescale": False}, ((16, 16), ())),
        ({"rescale_factor": 0}, "its rescale_factor is 0, and must be above 0"),
        ({"image_mean": [0.5, np.inf, 0.5]}, "its image_mean is .*, and must be finite"),
        ({"image_mean": [0.5, 0.5]}, "its image_mean has 2 values"),
        ({"image_std": [0.5, 0, 0.5]}, "its image_std is .*, and must be above 0"),
        ({"size": {"height": np.inf, "width": 8}}, "its size is .*, and must be finite"),
        ({"crop_size": -1}, "its crop_size is -1"),
        ({"crop_pct": 0}, "its crop_pct is 0"),
    ],
)  # fmt: skip
def test_a_config_is_followed_or_refused(more, outcome):
    if isinstance(outcome, str):
        with pytest.raises(ValueError, match=outcome):
            _from_config(CONFIG | more, [])
    else:
        how = _from_config(CONFIG | more, [])
        assert (how.resize, how.crop) == outcome


def test_subfolders_are_only_numbered_where_that_is_sure():
    assert classes_of(["2", "0"], [], asked=False) == {}
    assert classes_of(["2", "0"], [], asked=True) == {"2": 2, "0": 0}
    assert classes_of(["n2", "n1"], ["a", "b"], asked=True) == {"n1": 0, "n2": 1}
    with pytest.raises(InputError, match="cat is none of the model's classes"):
        classes_of(["cat", "dog"], ["a", "b", "dog"], asked=True)
